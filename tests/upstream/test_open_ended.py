"""A chat without `max_tokens` runs until the model ends, the context ends, or it loops."""

import itertools
import json
from contextlib import suppress

import pytest

from blockq.protocol.result import Piece
from tests.engine.driving import one
from tests.support.servers import eventually
from tests.upstream.llama_server import LlamaServer
from tests.upstream.mock_server import PROMPT_TOKENS, words
from tests.upstream.test_llama_chat import CHAT
from tests.upstream.tiny_gguf import write_random_model

REFRAIN = "It goes on, and on and on. "


def counting(count=None, start=0):
    return (words(1, at) for at in itertools.islice(itertools.count(start), count))


def ending(outcome):
    [choice] = outcome.end.choices
    return choice["finish_reason"], choice["completion_tokens"]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "openai"])
def test_chat_runs_to_its_own_end_and_a_raw_prompt_keeps_its_limit(server, connect, kind):
    server.context, server.script = 400, lambda call: call.generate(counting(300))
    engine = connect(server.url, upstream_kind=kind)
    assert ending(one(engine, messages=CHAT)) == ("stop", 300)
    assert ending(one(engine, prompt="p")) == ("length", 256)
    assert len(server.bodies) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("default", [None, 16])
def test_context_ends_a_chat_and_no_default_of_the_server_does(server, connect, default, stream):
    server.owner, server.context, server.default_limit = "vllm", 300 + PROMPT_TOKENS, default
    server.script = lambda call: call.generate(counting())
    outcome = one(connect(server.url), messages=CHAT, stream=stream)
    assert (ending(outcome), outcome.text) == (("length", 300), words(300))
    assert outcome.streamed() == outcome.text * stream


def test_answer_stands_where_the_server_allows_no_longer_one(server, connect):
    server.context, server.default_limit = 1000, 16
    server.script = lambda call: (
        call.reply(400, {}) if "max_tokens" in call.body else call.generate(counting())
    )
    assert ending(one(connect(server.url), messages=CHAT)) == ("length", 16)


@pytest.mark.parametrize("given", [{"prompt": "p"}, {"messages": CHAT, "max_tokens": 5000}])
def test_limit_beyond_the_context_ends_with_the_context(server, connect, given):
    server.owner, server.context = "vllm", 40 + PROMPT_TOKENS
    assert ending(one(connect(server.url), **given)) == ("length", 40)


def test_chat_that_a_dead_worker_began_is_continued_to_its_end(server, connect):
    server.owner, server.context = "vllm", 1000
    server.script = lambda call: call.generate(counting(300))
    outcome = one(connect(server.url), messages=CHAT, stream=True, published={0: Piece("a b")})
    assert (ending(outcome), outcome.text) == (("stop", 302), "a b" + words(300))


@pytest.mark.parametrize("part", ["content", "reasoning"])
def test_loop_ends_a_chat_however_it_is_cut_into_pieces_and_the_call_is_dropped(
    server, connect, part
):
    def script(call):
        if call.is_check:
            return False
        text = REFRAIN * 100
        call.answer([], None)
        with suppress(OSError):  # it may be hung up on before the last piece
            for start, end in itertools.pairwise(itertools.accumulate(range(75))):
                call.event({"choices": [{"delta": {part: text[start:end]}}]})
        return call.hang()

    server.script = script
    end = one(connect(server.url), messages=CHAT).end
    [choice] = end.choices
    assert (choice["finish_reason"], end.prompt_tokens) == ("repetition", PROMPT_TOKENS)
    assert REFRAIN * 30 in choice.get("reasoning", choice["text"])
    eventually(lambda: hasattr(server.exchanges[0], "abandoned"))


@pytest.mark.parametrize("given", [{"max_tokens": 2000}, {"ignore_eos": True}])
def test_loop_is_not_judged_where_a_length_was_asked_for(server, connect, given):
    server.script = lambda call: call.answer([REFRAIN] * 100)
    outcome = one(connect(server.url, upstream_kind="vllm"), messages=CHAT, **given)
    assert ending(outcome) == ("length", 100)


def test_loop_that_a_dead_worker_streamed_is_not_continued(server, connect):
    server.owner, told = "vllm", REFRAIN * 100
    outcome = one(connect(server.url), messages=CHAT, stream=True, published={0: Piece(told)})
    assert (ending(outcome)[0], outcome.text, outcome.pieces) == ("repetition", told, [])


def test_ollama_has_no_limit_and_the_answer_that_it_gives_up_on_is_a_loop(server, connect):
    def script(call):
        lines = [{"message": {"content": piece}, "done": False} for piece in ["So", *[" no"] * 31]]
        call.send_response(200)
        call.send_header("Content-Type", "application/x-ndjson")
        call.end_headers()
        return call.wfile.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    server.script = script
    engine = connect(server.url, upstream_kind="ollama")
    assert ending(one(engine, messages=CHAT))[0] == "repetition"
    assert server.bodies[0]["options"] == {"num_predict": -1}
    assert "repeats one token" in one(engine, messages=CHAT, max_tokens=2000).end.error


def test_llama_server_that_shifts_its_context_and_has_a_small_default(tmp_path, connect):
    write_random_model(model := tmp_path / "tiny.gguf")
    llama = LlamaServer(model, "--ctx-size", "768", "--context-shift", "--n-predict", "16")
    try:
        engine = connect(llama.url)
        outcome = one(engine, messages=CHAT, temperature=3, seed=1, logit_bias={"2": -100})
        assert ending(outcome) == ("length", 768 - outcome.end.prompt_tokens)
        assert ending(one(engine, messages=CHAT, logit_bias={"300": 100}))[0] == "repetition"
    finally:
        llama.kill()


@pytest.mark.parametrize("seed", [None, 7])
def test_variants_sample_unless_a_temperature_is_given(server, connect, seed):
    engine = connect(server.url, upstream_kind="vllm")
    one(engine, prompt="p", n=3, max_tokens=2, seed=seed)
    assert len({body["seed"] for body in server.bodies}) == 3
    assert all(body["temperature"] == 1 and body["top_k"] > 1 for body in server.bodies)
    one(engine, prompt="p", n=2, max_tokens=2, seed=seed, temperature=0)
    assert server.bodies[-1]["temperature"] == 0 and "top_k" not in server.bodies[-1]

"""Against a server that we did not write."""

import json

import httpx
import pytest

from blockq.protocol.result import Piece
from tests.engine.driving import add, finish, one, step
from tests.upstream.llama_server import LlamaServer
from tests.upstream.tiny_gguf import write_random_model

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    write_random_model(model)
    server = LlamaServer(model)
    yield server
    server.kill()


def direct(llama, **body):
    route = "chat/completions" if "messages" in body else "completions"
    answer = httpx.post(f"{llama.url}/v1/{route}", json=body, timeout=120, trust_env=False).json()
    choice = answer["choices"][0]
    return choice["message"]["content"] if "messages" in body else choice["text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given", [{"prompt": "Once"}, {"messages": CHAT}])
def test_text_is_the_servers_own(llama, connect, given, stream):
    fields = {**given, "max_tokens": 12, "temperature": 3, "seed": 5}
    outcome = one(connect(llama.url), **fields, stream=stream, logprobs=2)
    assert outcome.text == direct(llama, **fields) and len(outcome.text) == 12
    entries = outcome.end.choices[0]["logprobs"]
    assert "".join(entry["token"] for entry in entries) == outcome.text
    assert all(entry["token_id"] > 0 and len(entry["top"]) == 2 for entry in entries)


def test_fields_beyond_the_standard_take_effect(llama, connect):
    engine, base = connect(llama.url), {"prompt": "Once", "max_tokens": 60}
    greedy = one(engine, **base, temperature=0).text
    assert one(engine, **base, temperature=50, top_k=1).text == greedy
    assert one(engine, **base, temperature=50, min_p=1).text == greedy
    assert one(engine, **base, temperature=50, top_k=20).text != greedy
    varied = one(engine, **base, temperature=0, repetition_penalty=50).text
    assert len(set(varied)) > len(set(greedy))
    for given in ({"prompt": "Once"}, {"messages": CHAT}):
        text = one(engine, **given, json_schema={"enum": ["yes", "no"]}, temperature=0).text
        assert json.loads(text) in ("yes", "no")


def test_its_refusals_become_errors(llama, connect):
    engine = connect(llama.url)
    assert one(engine, prompt="x" * 5000).end.error_code == "context_length_exceeded"
    assert "HTTP 400" in one(engine, prompt_token_ids=[10**6]).end.error


@pytest.mark.parametrize("given", [{"prompt": "Once"}, {"messages": CHAT}])
def test_it_continues_a_text_that_it_would_not_repeat(llama, connect, given):
    fields = {"max_tokens": 12, "temperature": 0, "stream": True}
    outcome = one(connect(llama.url), **given, **fields, published={0: Piece("told")})
    assert outcome.text == "told" + outcome.streamed() and len(outcome.text) == 12
    assert outcome.end.choices[0]["completion_tokens"] == 12


def test_stream_survives_a_kill(llama, connect):
    engine = connect(llama.url)
    outcomes = add(engine, {"prompt": "Once", "max_tokens": 1500, "stream": True})
    [outcome] = outcomes.values()
    while not outcome.pieces:
        step(engine, outcomes)
    llama.kill()
    while engine.room("normal").requests and not outcome.end:
        step(engine, outcomes)
    llama.start()
    finish(engine, outcomes)
    assert outcome.streamed() == outcome.text and len(outcome.text) == 1500


def test_queue_is_finished_across_a_kill_and_a_restart(llama, roles, client):
    rows = [{"prompt": f"Row {row}", "max_tokens": 200, "temperature": 0} for row in range(40)]
    roles.aggregator()
    roles.worker(model="tiny", upstream=llama.url)
    handles = [client.submit(**row, stream=at % 2 == 1) for at, row in enumerate(rows[:30])]
    handles[0].result(timeout=120)
    llama.kill()
    handles += [client.submit(**row) for row in rows[30:]]
    llama.start()
    results = [handle.result(timeout=120) for handle in handles]
    assert [(result.status, len(result.text)) for result in results] == [("done", 200)] * 40
    for row, result in zip(rows, results, strict=True):
        # Only the start: which requests share a batch moves the server's near-ties.
        assert result.text[:2] == direct(llama, **row | {"max_tokens": 2})
    for handle, result in zip(handles[1:30:2], results[1:30:2], strict=True):
        assert "".join(handle.stream()) == result.text

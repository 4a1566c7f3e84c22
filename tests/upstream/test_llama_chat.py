"""Thoughts, tools and scores against a real llama-server, whose model follows a script."""

import json
import re
from pathlib import Path

import pytest

from blockq.protocol.chat import tool_call
from blockq.protocol.result import Piece
from tests.engine.driving import one, run
from tests.upstream.llama_server import LlamaServer
from tests.upstream.tiny_gguf import ANSWER, THOUGHTS, WANT_A_CALL, write_scripted_model

CHAT = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tmp_path_factory.mktemp("gguf") / "scripted.gguf"
    write_scripted_model(model)
    server = LlamaServer(model)
    yield server
    server.kill()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, llama, connect):
    """Gives the choice, having checked that a stream adds up to it."""
    engine = connect(llama.url)

    def ask(**fields):
        outcome = one(engine, **{"messages": CHAT} | fields, temperature=0, stream=request.param)
        [choice], pieces = outcome.end.choices, outcome.pieces
        if request.param:
            assert outcome.streamed() == choice["text"]
            assert "".join(piece.reasoning for piece in pieces) == choice.get("reasoning", "")
            assert [c for p in pieces for c in p.tool_calls] == choice.get("tool_calls", [])
        return choice

    return ask


def called(choice):
    functions = [call["function"] for call in choice.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize(
    ("fields", "thoughts", "text", "reason"),
    [
        ({}, THOUGHTS, ANSWER, "stop"),
        ({"reasoning_effort": "low"}, THOUGHTS, ANSWER, "stop"),
        ({"reasoning_effort": "none"}, None, ANSWER, "stop"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, ANSWER, "stop"),
        ({"max_reasoning_tokens": 3}, "abc", ANSWER, "stop"),
        ({"max_reasoning_tokens": 0}, None, ANSWER, "stop"),
        ({"max_tokens": 4}, "abc", "", "length"),
        ({"stop": ["cd", "K"]}, THOUGHTS, "O", "stop"),
        ({"json_schema": {"const": "yes"}}, THOUGHTS, '"yes"', "stop"),
    ],
)
def test_thoughts_come_apart_from_the_answer(ask, fields, thoughts, text, reason):
    choice = ask(**fields)
    assert (choice.get("reasoning"), choice["text"]) == (thoughts, text)
    assert choice["finish_reason"] == reason


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": WANT_A_CALL},
        {"logit_bias": WANT_A_CALL, "logprobs": 1},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": NAMED},
    ],
)
def test_calls_come_apart_from_the_text(ask, fields):
    choice = ask(tools=TOOLS, **fields)
    assert called(choice) == [("weather", {"city": "Oslo"})]
    assert choice["finish_reason"] == "tool_calls" and "weather" not in choice["text"]


def test_example_in_the_docs_thinks_and_calls(llama, connect):
    page = (Path(__file__).parents[2] / "docs" / "upstream.md").read_text()
    row = json.loads(re.search(r"```json\n(.*)", page)[1])
    [choice] = one(connect(llama.url), **row, temperature=0).end.choices
    assert (choice["reasoning"], called(choice)) == (THOUGHTS, [("weather", {"city": "Oslo"})])


def test_no_call_is_made_where_none_is_allowed(ask):
    assert not called(ask(tools=TOOLS, tool_choice="none", logit_bias=WANT_A_CALL))


def test_a_tools_answer_reaches_the_model(llama, connect):
    def prompt_tokens(answer):
        call = {"role": "assistant", "tool_calls": [tool_call("a1", "weather", {"city": "Oslo"})]}
        turns = [*CHAT, call, {"role": "tool", "tool_call_id": "a1", "content": answer}]
        return one(connect(llama.url), messages=turns, tools=TOOLS).end.prompt_tokens

    assert prompt_tokens("rain" * 3) - prompt_tokens("rain") == 8


def test_calls_that_a_dead_worker_streamed_stand(llama, connect):
    calls = [tool_call("first", "weather", {"city": "Rome"})]
    published = {0: Piece("So.", tool_calls=calls)}
    outcome = one(connect(llama.url), messages=CHAT, tools=TOOLS, stream=True, published=published)
    [choice] = outcome.end.choices
    assert (choice["text"], choice["tool_calls"], outcome.pieces) == ("So.", calls, [])
    assert choice["finish_reason"] == "tool_calls" and outcome.end.prompt_tokens > 100


def test_thoughts_that_a_dead_worker_streamed_are_not_streamed_again(llama, connect):
    published = {0: Piece("", reasoning="abc")}
    outcome = one(connect(llama.url), messages=CHAT, stream=True, published=published)
    assert "".join(piece.reasoning for piece in outcome.pieces) == THOUGHTS[3:]
    assert (outcome.end.choices[0]["reasoning"], outcome.text) == (THOUGHTS, ANSWER)


def test_a_continued_message_is_not_repeated(ask):
    begun = [*CHAT, {"role": "assistant", "content": ANSWER[0]}]
    assert ask(messages=begun, continue_final_message=True)["text"] == ANSWER[1:]


def test_a_prompt_is_scored_with_the_bytes_of_each_token(llama, connect):
    end = one(connect(llama.url), prompt="OK\u00e9a", prompt_logprobs=1, max_tokens=0).end
    first, *rest = end.prompt_logprobs
    assert first["logprob"] is None and end.choices[0]["text"] == ""
    assert [entry.get("bytes") for entry in rest] == [None, None, [0xC3], [0xA9], None]
    assert [round(entry["logprob"]) for entry in rest[1:]] == [0, 0, 0, -30]
    assert rest[-1]["top"][0]["token"] == "."


@pytest.mark.parametrize(
    ("labels", "whole", "expected"),
    [
        (["OK", "OX"], False, [0, -30]),
        (["OK", "OX"], True, [-30, -30]),
        (["OK", ANSWER, "OX"], False, [-30, 0, -30]),  # one begins another
        ([ANSWER[:-1], "OX"], True, [0, -30]),  # a full stop ends it
        ([ANSWER[:-1], ANSWER], False, [-30, 0]),  # unless it leads on to a label
    ],
)
def test_labels_are_scored_with_or_without_their_end(llama, connect, labels, whole, expected):
    scores = one(connect(llama.url), messages=CHAT, labels=labels, whole_labels=whole).end.scores
    assert list(scores.values()) == pytest.approx(expected, abs=0.5)


def test_last_message_of_the_assistant_is_not_continued_unasked(llama, connect):
    failed = one(connect(llama.url), messages=[*CHAT, {"role": "assistant", "content": "O"}]).end
    assert failed.field == "messages" and "continue_final_message" in failed.error


@pytest.mark.parametrize("field", [{"min_tokens": 5}, {"logit_bias": {"9999": 1}}])
def test_what_it_would_ignore_is_refused_by_name(llama, connect, field):
    assert [one(connect(llama.url), prompt="O", **field).end.field] == [*field]


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_overflow_its_shared_memory_together_all_finish(llama, connect, stream):
    fields = {"max_tokens": 100, "ignore_eos": True, "stream": stream}
    rows = [{"prompt": letter * 200} | fields for letter in "ABCDEFGH"]
    outcomes = run(connect(llama.url), *rows)
    assert [outcome.end.choices[0]["completion_tokens"] for outcome in outcomes] == [100] * 8
    assert all(outcome.streamed() == outcome.text * stream for outcome in outcomes)

"""A server that is full, down, dying or hung."""

import threading
import time

import pytest

from blockq.protocol.result import Piece
from blockq.worker.engine.upstream.retry import TRIES
from tests.engine.driving import add, finish, one, run, step
from tests.support.servers import eventually
from tests.upstream.mock_server import words

CHAT = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "p", "max_tokens": 2}


def step_until(engine, outcomes, condition):
    eventually(lambda: step(engine, outcomes) or condition())


def test_server_is_kept_full_and_no_fuller(server, connect):
    release = threading.Event()
    server.script = lambda call: not release.wait(60)
    engine = connect(server.url, upstream_concurrency=4)
    outcomes = add(engine, *[SHORT] * 12)
    step_until(engine, outcomes, lambda: len(server.bodies) >= 4)
    for _ in range(3):
        step(engine, outcomes)
    assert len(server.bodies) == engine.load().running == 4
    assert engine.room("normal").requests == 0 < engine.room("interactive").requests
    release.set()
    assert [outcome.text for outcome in finish(engine, outcomes)] == [words(2)] * 12


def test_priorities_and_tenants_decide_who_is_sent_next(server, connect):
    engine = connect(server.url, upstream_concurrency=1)
    outcomes = add(engine, SHORT | {"prompt": "bulk", "priority": "bulk"})
    for tenant in "aab":
        outcomes |= add(engine, SHORT | {"prompt": tenant, "tenant": tenant})
    outcomes |= add(engine, SHORT | {"prompt": "chat", "priority": "interactive"})
    finish(engine, outcomes)
    assert [body["prompt"] for body in server.bodies] == ["chat", "a", "b", "a", "bulk"]


def test_wake_ends_a_step_that_waits_for_the_server(server, connect, monkeypatch):
    monkeypatch.setattr("blockq.worker.engine.upstream.engine._WAIT_SECONDS", 3600)
    engine = connect(server.url)
    server.script = lambda call: engine.wake() or call.hang()
    add(engine, SHORT)
    assert engine.step() == []
    engine.wake()  # also one that has yet to start
    assert engine.step() == []


def test_abort_hangs_up_on_the_server(server, connect):
    server.script = lambda call: call.hang()
    engine = connect(server.url, upstream_concurrency=1)
    outcomes = add(engine, SHORT, SHORT)
    step_until(engine, outcomes, lambda: server.bodies)
    for key in outcomes:
        engine.abort(key)
    assert [outcome.end for outcome in finish(engine, outcomes)] == [None, None]
    eventually(lambda: hasattr(server.exchanges[0], "abandoned"), seconds=50)
    assert len(server.bodies) == 1


@pytest.mark.parametrize("status", [401, 404, 429, 500, 502, 503])
def test_server_that_fails_every_call_costs_no_request_its_tries(server, connect, status):
    server.script = lambda call: len(server.exchanges) < 3 * TRIES and call.reply(status, {})
    assert one(connect(server.url), **SHORT).text == words(2)


def test_worker_waits_for_a_server_that_is_not_there_yet(server, connect):
    server.stop()
    engine = connect(server.url)
    assert engine.step() == [] and engine.room("normal").requests == 0
    server.owner = "vllm"
    server.start()
    finish(engine, {})
    assert engine.room("normal").requests > 0
    assert one(engine, **SHORT, top_k=3).text == words(2)


def test_retry_after_is_obeyed(server, connect):
    times = []

    def script(call):
        times.append(time.monotonic())
        return len(times) == 1 and call.reply(429, {}, Retry_After="0.3")

    server.script = script
    assert one(connect(server.url), **SHORT).text == words(2)
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(
    "fail",
    [
        lambda call: call.reply(500, {"error": "boom"}),
        lambda call: call.reply(503, {}),
        lambda call: call.reply(200, "not a completion"),
        lambda call: call.answer([], None) and call.event({"error": {"message": "boom"}}),
        lambda call: True,
    ],
)
def test_request_that_always_fails_on_a_working_server_ends_in_an_error(server, connect, fail):
    server.script = lambda call: call.body["prompt"] == "bad" and fail(call)
    bad, *good = run(connect(server.url), {"prompt": "bad", "stream": True}, *[SHORT] * 5)
    assert bad.end.error_code == "upstream_error"
    assert sum(body["prompt"] == "bad" for body in server.bodies) == TRIES
    assert [outcome.text for outcome in good] == [words(2)] * 5


def test_request_that_crashes_the_server_is_singled_out(server, connect):
    down = threading.Event()

    def script(call):
        if call.is_check:
            crashed = down.is_set()
            down.clear()
            return crashed
        if call.body["prompt"] == "bad":
            down.set()
            return True
        # The neighbour dies with the server, until the two are no longer sent together.
        return sum(body["prompt"] == "p" for body in server.bodies) < 4 and down.wait(60)

    server.script = script
    bad, good = run(connect(server.url), {"prompt": "bad"}, SHORT)
    assert bad.end.error_code == "upstream_error" and good.text == words(2)


def test_call_that_hangs_is_made_again(server, connect):
    server.script = lambda call: len(server.exchanges) == 1 and call.hang()
    assert one(connect(server.url, upstream_timeout=0.3), **SHORT).text == words(2)
    eventually(lambda: hasattr(server.exchanges[0], "abandoned"), seconds=50)


@pytest.mark.parametrize("given", [{"prompt": "p"}, {"messages": CHAT}])
def test_broken_stream_is_repeated_with_no_text_twice(server, connect, given):
    server.script = lambda call: len(server.exchanges) == 1 and call.answer([" w0 ", "w"], None)
    outcome = one(connect(server.url), **given, max_tokens=5, stream=True)
    assert outcome.streamed() == outcome.text == words(5)
    assert server.bodies[0] == server.bodies[1]


def test_stream_of_a_dead_worker_goes_on_after_its_text(server, connect):
    published = {0: Piece(words(2))}
    outcome = one(connect(server.url), prompt="p", max_tokens=5, stream=True, published=published)
    assert (outcome.streamed(), outcome.text) == (words(3, start=2), words(5))


@pytest.mark.parametrize(
    ("given", "continued"),
    [
        ({"prompt": "p"}, {"prompt": "p x y"}),
        ({"prompt_token_ids": [1]}, {"prompt": [1, 7, 7]}),
        (
            {"messages": CHAT},
            {
                "messages": [*CHAT, {"role": "assistant", "content": " x y"}],
                "continue_final_message": True,
            },
        ),
    ],
)
def test_server_that_answers_differently_continues_the_readers_text(
    server, connect, given, continued
):
    server.owner = "vllm"
    server.script = lambda call: len(server.exchanges) == 1 and call.answer([" x", " y"], None)
    outcome = one(connect(server.url), **given, max_tokens=5, stream=True)
    assert outcome.streamed() == outcome.text == " x y" + words(3)
    assert outcome.end.choices[0]["completion_tokens"] == 5
    assert continued.items() <= server.bodies[-1].items()


def test_stream_that_cannot_be_continued_fails_rather_than_garbles(server, connect):
    outcome = one(connect(server.url), messages=CHAT, stream=True, published={0: Piece("other")})
    assert outcome.end.error_code == "upstream_error" and not outcome.pieces

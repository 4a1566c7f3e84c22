"""A refusal is charged to the request or to the server, whichever it is about."""

import threading
import time

import pytest

from blockq.monitor.status import read_status
from blockq.worker.engine.upstream import retry
from blockq.worker.engine.upstream.retry import TRIES
from tests.engine.driving import add, finish, one, run, step
from tests.support.servers import eventually
from tests.upstream.mock_server import words
from tests.upstream.test_faults import CHAT, SHORT, step_until

BAD = SHORT | {"prompt": "bad"}


@pytest.mark.parametrize("status", [402, 429, 503])
@pytest.mark.parametrize("headers", [{}, {"Retry_After": "0.01"}])
def test_request_that_is_always_told_not_now_ends_and_stops_no_other(
    server, connect, status, headers
):
    server.script = lambda call: call.body["prompt"] == "bad" and call.reply(status, {}, **headers)
    bad, *good = run(connect(server.url, upstream_concurrency=1), BAD, *[SHORT] * 5)
    assert bad.end.error_code == "upstream_error" and f"HTTP {status}" in bad.end.error
    assert [outcome.text for outcome in good] == [words(2)] * 5
    assert server.bodies[-1]["prompt"] == "bad"  # the others did not wait for its end


def test_long_retry_after_for_one_request_holds_up_only_that_one(server, connect):
    server.script = lambda call: (
        call.body["prompt"] == "bad" and call.reply(429, {}, Retry_After="300")
    )
    engine = connect(server.url, upstream_concurrency=1)
    outcomes = add(engine, BAD, SHORT, SHORT)
    bad, *good = outcomes.values()
    step_until(engine, outcomes, lambda: all(outcome.end for outcome in good))
    assert bad.end is None and engine.room("normal").requests > 0


def test_lone_request_that_no_rate_limit_would_let_pass_ends(server, connect, monkeypatch):
    monkeypatch.setattr(retry, "_RATE_WINDOW", 0.1)
    server.script = lambda call: not call.is_check and call.reply(429, {"error": "too large"})
    engine = connect(server.url)
    assert "too large" in one(engine, **BAD).end.error and not engine.load().paused


@pytest.mark.parametrize(
    ("status", "said", "shown"),
    [
        (402, "account 17 has no credit", "HTTP 402, payment required"),
        (400, "m is not a valid model ID", "HTTP 400, unknown model"),
        (404, "The model `m` does not exist", "HTTP 404, unknown model"),
        (400, "account 17 is suspended", "HTTP 400"),
        (401, "the key has expired", "HTTP 401"),
    ],
)
def test_refusal_of_every_call_pauses_the_worker_and_fails_no_request(
    server, connect, caplog, status, said, shown
):
    engine = connect(server.url, upstream_concurrency=2)
    server.script = lambda call: call.reply(status, {"error": {"message": said}})
    outcomes = add(engine, *[SHORT] * 5)
    step_until(engine, outcomes, lambda: len(server.exchanges) > 2 * TRIES)
    assert engine.load().paused == f"the upstream server fails ({shown})"
    assert engine.room("normal").requests == 0 and said in caplog.text
    server.script = lambda call: False
    assert [outcome.text for outcome in finish(engine, outcomes)] == [words(2)] * 5
    assert not engine.load().paused


def test_status_says_why_the_worker_is_paused(server, roles, client, link):
    server.script = lambda call: call.reply(402, {"error": "account 17 has no credit"})
    roles.aggregator()
    roles.worker(model="m", upstream=server.url)
    handle = client.submit(**SHORT)

    def problems():
        return {problem.code: problem.message for problem in read_status(link).problems}

    eventually(lambda: "worker_paused" in problems())
    assert "HTTP 402" in problems()["worker_paused"] and "account" not in str(problems())
    server.script = lambda call: False
    assert handle.result(timeout=60).text == words(2)


@pytest.mark.parametrize(("status", "tiny_call_passes"), [(429, False), (402, True)])
def test_quota_that_is_used_up_is_shown_and_waited_out(server, connect, status, tiny_call_passes):
    engine = connect(server.url)
    server.script = lambda call: not (call.is_check and tiny_call_passes) and call.reply(status, {})
    outcomes = add(engine, SHORT, SHORT)
    step_until(engine, outcomes, lambda: f"HTTP {status}" in engine.load().paused)
    server.script = lambda call: False
    assert [outcome.text for outcome in finish(engine, outcomes)] == [words(2)] * 2
    assert not engine.load().paused


def test_request_is_tried_alone_before_it_fails(server, connect):
    """The server fails any call that has a neighbour, and does not say why."""
    engine = connect(server.url, upstream_concurrency=4)

    def script(call):
        tries = sum(body["prompt"] == "bad" for body in server.bodies)
        if call.body["prompt"] != "bad":
            return False
        return (tries < TRIES or engine.load().running > 1) and call.reply(500, {})

    server.script = script
    outcomes = add(engine, BAD)
    [large] = outcomes.values()
    while not large.end:
        outcomes |= add(engine, *[SHORT] * engine.room("normal").requests)
        step(engine, outcomes)
    assert large.text == words(2)


def test_request_that_always_hangs_never_has_the_server_to_itself(server, connect):
    def script(call):
        if call.body["prompt"] != "bad":
            return False
        if sum(body["prompt"] == "bad" for body in server.bodies) == TRIES:
            last_try.set()
        return call.hang()

    server.script, last_try = script, threading.Event()
    engine = connect(server.url, upstream_timeout=0.3)
    outcomes = add(engine, BAD)
    step_until(engine, outcomes, last_try.is_set)
    outcomes |= add(engine, SHORT)
    step(engine, outcomes)
    assert engine.load().waiting == 0
    bad, good = finish(engine, outcomes)
    assert "Timeout" in bad.end.error and good.text == words(2)


@pytest.mark.parametrize("ping", [b":\n\n", b'data: {"choices": [{"text": ""}]}\n\n', b" "])
def test_keep_alive_pings_do_not_put_off_the_timeout(server, connect, ping):
    def script(call):
        if len(server.exchanges) > 1:
            return False
        call.send_response(200)
        call.send_header("Content-Type", "text/event-stream" if ping.strip() else "text/json")
        call.end_headers()
        while True:  # until the client hangs up
            call.wfile.write(ping)
            time.sleep(0.02)

    server.script = script
    assert one(connect(server.url, upstream_timeout=0.3), **SHORT, stream=True).text == words(2)


def test_server_that_wants_the_new_name_of_the_limit_gets_it(server, connect):
    said = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server.script = lambda call: (
        call.reply(400, {"error": said}) if "max_tokens" in call.body else call.answer(["Hi"])
    )
    engine = connect(server.url)
    assert [one(engine, messages=CHAT, max_tokens=9).text for _ in range(2)] == ["Hi", "Hi"]
    assert [body.get("max_completion_tokens") for body in server.bodies] == [None, 9, 9]

"""How many calls are in flight, and which priority they carry."""

import resource
import threading

import pytest

from blockq.worker.engine.upstream import connections
from blockq.worker.engine.upstream.flow import capacity
from blockq.worker.engine.upstream.flow.slots import BatchGuess, ServerLoad, Slots
from tests.engine.driving import add, finish, one, run, step
from tests.support.servers import eventually

SHORT = {"prompt": "p", "max_tokens": 2}
ALL = [SHORT | {"priority": priority} for priority in ("interactive", "normal", "bulk")]


@pytest.mark.parametrize(
    ("batch", "allowed", "free", "limits"),
    [
        (256, None, None, [256, 248, 240]),
        (256, 32, None, [32, 31, 30]),
        (4, None, None, [4, 4, 3]),
        (1, None, None, [3, 3, 3]),
        (256, None, 0, [320, 320, 320]),
        (8, 8, 0, [8, 8, 8]),
        (8, None, 99, [8, 7, 1]),
    ],
)
def test_lower_priorities_leave_slots_free(batch, allowed, free, limits):
    slots = Slots.of(batch, allowed, free)
    assert [slots.limit(row["priority"]) for row in ALL] == limits


def settle(guess, batch, looks, now=0, tokens_each=100):
    """Against a server that runs so many calls at once."""
    for look in range(1, looks):
        flying = Slots.of(guess.size, None, None).limit("bulk")
        running, made = min(flying, batch), 1000 * look
        guess.observe(
            ServerLoad(running, flying - running, made, (made,)), flying, made // tokens_each, now
        )
    return guess.size


@pytest.mark.parametrize("batch", [4, 256, 1024])
def test_size_of_a_batch_is_found_from_the_calls_that_wait(batch):
    guess = BatchGuess()
    assert settle(guess, batch, 20) == batch
    assert settle(guess, 2 * batch, 3, now=1000) > batch


def test_answers_too_short_to_fill_a_batch_do_not_shrink_it():
    assert settle(BatchGuess(), 4, 20, tokens_each=1) == BatchGuess().size


def test_calls_in_flight_grow_while_vllm_shows_that_none_waits(server, connect, monkeypatch):
    async def metrics(self):
        running = min(len(server.bodies), 40)
        waiting = len(server.bodies) - running
        return (
            f'vllm:num_requests_running{{a="b"}} {running}.0\nvllm:num_requests_waiting {waiting}'
        )

    monkeypatch.setattr("blockq.worker.engine.upstream.server.UpstreamServer.metrics", metrics)
    monkeypatch.setattr(capacity, "_LOOK_SECONDS", 0.01)
    release = threading.Event()
    server.owner, server.script = "vllm", lambda call: not release.wait(60)
    engine = connect(server.url)
    outcomes = add(engine, *[ALL[2]] * 130)  # some stay behind even if the guess doubles twice
    eventually(lambda: step(engine, outcomes) or len(server.bodies) >= 60)
    eventually(lambda: step(engine, outcomes) or engine._capacity.slots.most == 40)
    release.set()
    finish(engine, outcomes)


def test_chat_passes_a_backlog_on_a_server_that_knows_no_priorities(server, connect):
    release = threading.Event()
    server.script = lambda call: call.body["prompt"] == "p" and not release.wait(60)
    engine = connect(server.url, upstream_concurrency=4)
    outcomes = add(engine, *[ALL[2]] * 9)
    eventually(lambda: step(engine, outcomes) or len(server.bodies) == 3)
    chat = add(engine, ALL[0] | {"prompt": "chat"})
    eventually(lambda: step(engine, outcomes | chat) or all(each.end for each in chat.values()))
    release.set()
    finish(engine, outcomes)
    assert not any("priority" in body for body in server.bodies)


@pytest.mark.parametrize(
    ("owner", "info", "sent"),
    [
        ("vllm", {}, [-1, None, 1]),
        ("sglang", {}, [None] * 3),
        ("sglang", {"enable_priority_scheduling": True}, [1, 0, -1]),
    ],
)
def test_priorities_go_to_a_server_that_takes_them(server, connect, owner, info, sent):
    server.owner, server.pages["/get_server_info"] = owner, info
    run(connect(server.url, upstream_concurrency=1), *ALL)
    assert [body.get("priority") for body in server.bodies] == sent


def test_vllm_that_refuses_priorities_gets_none(server, connect):
    refusal = {"error": {"message": "Got priority 1 but Priority scheduling is not enabled."}}
    server.owner = "vllm"
    server.script = lambda call: "priority" in call.body and call.reply(400, refusal)
    engine = connect(server.url)
    assert all(one(engine, **ALL[2]).text for _ in range(2))
    assert ["priority" in body for body in server.bodies] == [True, False, False]


def test_limit_of_open_files_is_raised_and_then_obeyed(server, connect, monkeypatch, caplog):
    limits = [1024, 1064]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.__setitem__(0, new[0]))
    assert connections.most_connections() == 1000
    assert connect(server.url, upstream_concurrency=1100)._capacity.slots.most == 1000
    assert "ulimit -n" in caplog.text


def test_answer_that_vllm_takes_for_thoughts_is_asked_for_as_a_stream(server, connect):
    def script(call):
        whole = {"choices": [{"message": {"reasoning": "Four"}, "finish_reason": "stop"}]}
        return call.answer(["Four"], "stop") if call.body.get("stream") else call.reply(200, whole)

    server.owner, server.script = "vllm", script
    server.template = lambda body: "2 + 2? <think></think>\n"
    engine, chat = connect(server.url), [{"role": "user", "content": "2 + 2?"}]
    assert [one(engine, messages=chat, max_tokens=9).text for _ in range(2)] == ["Four"] * 2
    assert len(server.bodies) == 3

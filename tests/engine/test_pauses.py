"""On the fused path, a chat pauses the step that runs."""

import pytest

from blockq.worker.scheduling.pace import Pace
from tests.engine.driving import add, build, finish, run, step

BULK = [
    {"prompt": f"row {number} " * 4, "max_tokens": 6, "ignore_eos": True, "priority": "bulk"}
    for number in range(4)
]
CHAT = BULK[0] | {"priority": "interactive", "max_tokens": 9}


@pytest.fixture
def engine(llama):
    return build(llama, "cpu", threads=2)


def pause(engine, outcomes):
    """As a chat does that has been prepared, and is delivered while a step runs."""
    engine._pacing._pace.saw_interactive(float("inf"))
    engine.wake()
    step(engine, outcomes)
    assert engine._scheduler.paused


def test_chat_overtakes_a_step_that_then_goes_on_and_changes_no_answer(engine, llama, monkeypatch):
    plain = build(llama, "cpu", prefix_reuse=False)
    expected = [outcome.text for outcome in run(plain, *BULK, CHAT)]
    monkeypatch.setattr(Pace, "step_seconds", 0.0)  # the paused step does a task at each turn
    outcomes = add(engine, *BULK)
    pause(engine, outcomes)
    paused = engine._scheduler.paused
    outcomes |= (chats := add(engine, CHAT))
    for _ in range(2 * CHAT["max_tokens"] - 1):
        step(engine, outcomes)
    assert all(chat.end for chat in chats.values()) and engine._scheduler.paused is paused
    computed = engine.load().computed_tokens
    monkeypatch.setattr(engine._runner, "forward", None)  # it does not begin again
    step(engine, outcomes)
    assert engine.load().computed_tokens == computed + paused.tokens
    monkeypatch.undo()
    assert [outcome.text for outcome in finish(engine, outcomes)] == expected


def test_steps_are_full_again_once_the_chat_has_ended(engine):
    run(engine, CHAT)
    outcomes, computed = add(engine, BULK[0] | {"prompt": "x" * 400}), engine.load().computed_tokens
    step(engine, outcomes)
    assert engine.load().computed_tokens - computed >= 400


def test_cancels_in_a_paused_step_leave_the_other_answers_and_no_page(engine):
    expected = [outcome.text for outcome in run(engine, *BULK)]
    outcomes = add(engine, *BULK)
    pause(engine, outcomes)
    engine.abort(next(iter(outcomes)))
    assert [outcome.text for outcome in finish(engine, outcomes)[1:]] == expected[1:]
    outcomes = add(engine, *BULK)
    pause(engine, outcomes)
    for key in outcomes:
        engine.abort(key)
    assert (engine.busy(), engine.load().kv_used) == (False, 0)

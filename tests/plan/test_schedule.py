"""A job's decisions, with no Redis: the test answers in the queue's place."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockq.producer.job.plan import Item, PlannedRows, StreamedRows
from blockq.producer.job.schedule import WINDOW, GoesOn, Schedule
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.result import Result


def schedule(planned=True):
    waiting = PlannedRows() if planned else StreamedRows()
    return Schedule(waiting, lambda note, result: (note, result.text))


def item(note, prompt, **fields):
    return Item(note, Outgoing.of({"prompt": prompt, **fields}))


def answer(each, numbers):
    sent = ((number, each.in_flight[number].outgoing) for number in numbers)
    each.land([(n, Result(id=o.id, status="done", text=o.request.prompt)) for n, o in sent])


@pytest.mark.parametrize("planned", [True, False])
@settings(max_examples=40)
@given(st.lists(st.sampled_from(["a", "b", "c" * 40, "c" * 41, None]), max_size=40), st.randoms())
def test_each_row_comes_back_once_and_in_order_however_results_come(planned, prompts, random):
    with closing(schedule(planned)) as each:
        each.window = 8
        for number, prompt in enumerate(prompts):
            each.add(item(number, prompt, temperature=0) if prompt else (number, None))
        each.end_input()
        sent, outputs = [], []
        while not each.done:
            sent += [row.outgoing.request.prompt for row in each.take(now=0)]
            assert len(each.in_flight) <= 8
            answer(each, random.sample(list(each.in_flight), min(len(each.in_flight), 3)))
            outputs += each.ready(most=random.choice([0, 2, 50]))
    assert outputs == list(enumerate(prompts))
    wanted = list(filter(None, prompts))
    assert sorted(sent) == sorted(set(wanted) if planned else wanted)


@settings(max_examples=40)
@given(st.lists(st.sampled_from("abc"), max_size=20), st.integers(1, 30), st.randoms())
def test_rows_that_go_on_stay_within_their_window_and_equal_requests_run_once(texts, fan, random):
    def ask(prompt):
        return Outgoing.of({"prompt": prompt, "temperature": 0})

    def beside(note):
        opened.add(note[0])
        assert len(opened) <= 3
        return [ask(f"beside {note[0]}")]

    def finish(note, result):
        number, results = note
        results.append(result.text)
        if len(results) < fan + 2:
            return GoesOn([ask(f"{result.text} {n}") for n in range(fan) if len(result.text) == 1])
        opened.remove(number)
        return set(results)

    opened, sent, outputs = set(), [], []
    with closing(Schedule(PlannedRows(), finish, beside)) as each:
        each.window, each.most_open = 8, 3
        for number, text in enumerate(texts):
            each.add(Item((number, []), ask(text)))
        each.end_input()
        while not each.done:
            sent += [row.outgoing.request.prompt for row in each.take(now=0)]
            answer(each, random.sample(list(each.in_flight), min(len(each.in_flight), 3)))
            outputs += each.ready()
    assert outputs == [
        {text, f"beside {number}", *(f"{text} {n}" for n in range(fan))}
        for number, text in enumerate(texts)
    ]
    assert len(sent) == len(set(sent))


def test_stream_is_read_only_a_window_past_its_first_unfinished_row():
    each = schedule(planned=False)
    while each.wants_rows:
        each.add(item(each.rows, "a"))
        each.take(now=0)
    assert WINDOW // 2 < each.rows <= WINDOW
    answer(each, range(1, each.rows))
    assert (each.ready(), each.wants_rows) == ([], False)
    answer(each, [0])
    assert (len(each.ready()), each.wants_rows) == (each.rows, True)


def test_large_requests_fill_the_window_by_their_bytes():
    with closing(schedule()) as each:
        for number in range(80):
            each.add(item(number, f"{number} {'x' * (1 << 20)}"))
        each.end_input()
        while each.take(now=0):
            pass
        assert 16 < len(each.in_flight) <= 64


def test_full_queue_gets_no_more_and_is_asked_again_after_a_pause():
    each = schedule(planned=False)
    each.add(item(0, "a"))
    each.take(now=0)
    each.add(item(1, "b"))
    each.queue_is_full = True
    assert each.take(now=1) == [] and each.pause(now=1) > 0


def test_wait_for_a_model_to_load_does_not_count_as_reading():
    with closing(schedule()) as each:
        for number in range(256):
            each.add(item(number, f"row {number}"))
        assert each.take(now=60) == []
        assert len(each.take(now=63)) == 2

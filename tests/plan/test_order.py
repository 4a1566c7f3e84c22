import random
import resource
import sys
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockq.producer.job.plan import HeadStart
from blockq.producer.job.sorting.likeness import answer_key, shared_bytes
from blockq.producer.job.sorting.order import Entry, Order
from blockq.protocol.request import Request, parse_request

OPENING = "Answer the question from the text below, in a few words and no more. "


def document(number):
    return random.Random(number).randbytes(40).hex()


def planned(rows, taken=()):
    """The rows' numbers in the plan's order, and the copies of each."""
    order = Order()
    for number, fields in enumerate(rows):
        order.add(Entry.of(number, parse_request(fields)), str(number).encode())
    assert [int(order.take(number)) for number in taken] == list(taken)
    order.sort()
    in_order = list(order.rows())
    assert [int(row.content) for row in in_order] == [row.number for row in in_order]
    numbers = [row.number for row in in_order]
    copies = {n: [copy for copy, _ in order.copies(n)] for n in (*numbers, *taken)}
    return numbers, {number: found for number, found in copies.items() if found}


@given(st.binary(max_size=6), st.binary(max_size=6), st.binary(max_size=6))
def test_shared_bytes_is_the_length_of_the_common_start(start, one, other):
    one, other = start + one, start + other
    lengths = range(min(len(one), len(other)) + 1)
    assert shared_bytes(one, other) == max(n for n in lengths if one[:n] == other[:n])


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"prompt": OPENING + text},
        lambda text: {"prompt": text, "prefix": "rules"},
        lambda text: {"prompt_token_ids": list(text.encode())},
        lambda text: {
            "messages": [{"role": "system", "content": OPENING}, {"role": "user", "content": text}]
        },
    ],
)
def test_questions_about_a_document_run_together_at_the_place_of_the_first(form):
    documents = list(range(30)) * 5
    random.Random(0).shuffle(documents)
    rows = [form(f"{document(d)} question {at}") for at, d in enumerate(documents)]
    numbers, _ = planned(rows)
    assert sorted(numbers) == list(range(150))
    assert [d for d, _ in groupby(documents[n] for n in numbers)] == list(dict.fromkeys(documents))


def test_rows_that_share_only_an_opening_keep_their_order():
    assert planned([{"prompt": OPENING + document(n)} for n in range(50)]) == (list(range(50)), {})


@pytest.mark.parametrize("name", ["prefix", "cache_salt"])
def test_rows_of_one_named_prompt_or_salt_run_together(name):
    numbers, _ = planned([{"prompt": f"{n}", name: "ab"[n % 2]} for n in range(6)])
    assert numbers == [0, 2, 4, 1, 3, 5]


def test_higher_priorities_go_first_and_tenants_take_turns():
    rows = [{"prompt": f"{OPENING}{n}", "tenant": "ab"[n >= 1000]} for n in range(1300)]
    rows += [{"prompt": "-", "priority": "bulk"}, {"prompt": "-", "priority": "interactive"}]
    numbers, _ = planned(rows)
    assert (numbers[0], numbers[-1]) == (1301, 1300)
    turns = groupby(rows[number]["tenant"] for number in numbers[1:-1])
    assert [len(list(turn)) for _, turn in turns] == [256, 256, 256, 44, 488]


@pytest.mark.parametrize(
    "fixed", [{"temperature": 0}, {"top_k": 1}, {"labels": ["a", "b"]}, {"seed": 0}]
)
def test_rows_that_must_give_the_same_answer_are_copies(fixed):
    rows = [{"prompt": "aba"[n % 3], "id": str(n), "metadata": n, **fixed} for n in range(4)]
    assert planned(rows) == ([0, 1], {0: [2, 3]})
    assert planned(rows, taken=[2]) == ([1], {2: [0, 3]})


@pytest.mark.parametrize(
    "other",
    [{"seed": 2}, {"max_tokens": 3}, {"tenant": "b"}, {"cache_salt": "s"}, {"priority": "bulk"}],
)
def test_rows_that_differ_in_any_field_are_no_copies(other):
    assert planned([{"prompt": "a", "seed": 1}, {"prompt": "a", "seed": 1, **other}])[1] == {}


@pytest.mark.parametrize(
    "fields", [{"temperature": 0.7}, {}, {"temperature": 0, "webhook": "http://localhost/"}]
)
def test_row_that_may_sample_or_has_a_webhook_always_runs(fields):
    assert answer_key(parse_request({"prompt": "a", **fields})) == ""


def test_head_start_is_a_small_share_of_a_long_reading_from_few_groups():
    head_start, documents = HeadStart(), list(range(400)) * 8
    random.Random(0).shuffle(documents)
    for number, d in enumerate(documents):
        head_start.offer(Entry.of(number, parse_request({"prompt": f"{document(d)}{number}"})))
    assert head_start.pick(64, now=1) == []
    picked = head_start.pick(20, now=9) + head_start.pick(64, now=9)
    assert len(set(picked)) == 25
    assert len({documents[number] for number in picked}) == 4


@pytest.mark.parametrize("copies", [1, 2])
def test_work_of_planning_grows_in_step_with_the_rows(copies):
    def instructions(rows):
        hundreds = []
        with closing(Order()) as order:
            order._scratch._db.set_progress_handler(lambda: hundreds.append(1), 100)
            for number in range(rows):
                request = Request(prompt=f"{number // copies} {'x' * 40}", temperature=0)
                order.add(Entry.of(number, request), b"")
            order.sort()
            for row in order.rows():
                list(order.copies(row.number))
        return len(hundreds)

    assert instructions(1600) < 5 * instructions(400)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_plans_of_many_batches_take_little_memory():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    with ExitStack() as stack:
        before = resident_bytes()
        for _ in range(16):
            order = stack.enter_context(closing(Order()))
            for number in range(1500):
                order.add(Entry("1", b"", "", number), bytes(8 << 10))
            order.sort()
        assert resident_bytes() - before < 16 * (6 << 20)

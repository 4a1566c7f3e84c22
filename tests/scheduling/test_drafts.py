import random
from itertools import islice

from blockq.worker.scheduling.drafts import DraftCost, Drafter


def following(prompt, output):
    tokens = list(prompt)
    drafter = Drafter(tokens)
    tokens += output
    drafter.catch_up()
    return drafter


def draft(drafter, count):
    return [token for token, _ in islice(drafter.draft(), count)]


def test_draft_goes_on_from_the_longest_match():
    assert draft(following([1, 2, 3, 4, 9, 2, 5, 8], [1, 2]), 3) == [3, 4, 9]
    assert draft(following([1, 2, 3], [4]), 3) == []
    assert draft(following([200_000], []), 3) == []


def test_draft_runs_on_through_a_loop():
    assert draft(following([0xD800, 7], [0xD800]), 5) == [7, 0xD800, 7, 0xD800, 7]


def test_copy_goes_on_just_after_an_edit():
    prompt = [7, 20, 1, 2, 3, 4, 5, 7, 8, 9, 7, 30]
    assert draft(following(prompt, [1, 2, 3, 4, 99, 7]), 2) == [8, 9]


def test_chances_follow_how_often_guesses_were_right():
    prompt = random.Random(0).choices(range(3), k=300)
    copying, inventing = (
        next(following(prompt, output).draft())[1]
        for output in (prompt[:200], random.Random(1).choices(range(3), k=200))
    )
    assert copying > 0.95 and inventing < 0.55


def drafted_in(steps, cost, token_seconds, chance=0.8):
    """How many tokens each step gets, where a plain one takes a second."""
    counts = []
    for _ in range(steps):
        most = int(min(cost.most([0]), 16))
        counts.append(cost.worthwhile(1, [chance**ahead for ahead in range(1, most + 1)]))
        cost.record([0], counts[-1], 1 + counts[-1] * token_seconds)
    return counts


def test_drafts_grow_as_they_get_cheaper_and_likelier():
    dear, cheap = (drafted_in(10, DraftCost(), seconds)[-1] for seconds in (0.3, 0.03))
    assert 0 < dear < cheap < drafted_in(10, DraftCost(), 0.03, chance=0.99)[-1]
    assert not any(drafted_in(10, DraftCost(), 0.03, chance=0.05))


def test_drafts_that_do_not_pay_stop_and_are_tried_again_later():
    cost = DraftCost()
    assert sum(drafted_in(2000, cost, 1.0)) < 0.02 * 2000
    assert sum(map(bool, drafted_in(1000, cost, 0.03)[-400:])) > 380


def test_new_batch_is_timed_without_drafts_first():
    cost = DraftCost()
    drafted_in(10, cost, 0.03)
    assert cost.most([0]) and not cost.most([0, 1])

import random

import pytest

from blockq.worker.engine.loops import LoopDetector


def found_after(items, **given):
    detector = LoopDetector(**given)
    return detector.due if detector.found(items) else None


def prose(length, seed=0):
    return random.Random(seed).choices(range(50), k=length)


@pytest.mark.parametrize("period", [1, 2, 7, 100, 200, 201, 600, 601, 2500])
def test_loop_of_any_period_is_found_soon_after_it_is_certain(period):
    certain = 300 + max(400, 4 * period)
    run = [100 + token for token in prose(period, 1)]
    assert certain <= found_after(prose(300) + run * (3 * certain // period)) < certain + 32


def test_paragraph_that_repeats_within_itself_is_found():
    assert found_after(([7] * 350 + prose(20)) * 5)


@pytest.mark.parametrize(
    "items",
    [
        prose(20_000),
        prose(500) + [7] * 390 + prose(500, 1),
        prose(700) * 3,
        [token for row in range(500) for token in (*prose(30), 100 + row)],
    ],
    ids=["prose", "zeros", "three copies", "numbered rows"],
)
def test_text_that_repeats_a_little_is_no_loop(items):
    assert found_after(items) is None


def test_prompt_is_not_judged_and_min_tokens_come_first():
    assert found_after([7] * 1399, start=1000) is None
    assert found_after([7] * 2000, start=1000) == 1400
    assert found_after(["la"] * 2000, least=777) == 777


def test_verdict_does_not_depend_on_how_often_it_is_asked():
    items, detector = prose(333) + prose(45, 1) * 20, LoopDetector()
    first = next(end for end in range(len(items)) if detector.found(items[:end]))
    assert first == found_after(items)

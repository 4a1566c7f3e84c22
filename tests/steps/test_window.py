"""How many rows a recipe keeps open, against a model of each kind of server."""

import random

from blockq import Result
from blockq.producer.job.steps.window import Window
from blockq.store.queue.crowd import Crowd, crowd_in
from tests.support.servers import eventually


def widths(cached, crowd=lambda rows: Crowd(), steps=3000, answer=0):
    """The window at each next step. `cached` gives what a step finds, from the open rows."""
    window, found = Window(), []
    window.note(Result(id="a", status="done", prompt_tokens=500), None)
    for _ in range(steps):
        rows = window.open_rows = max(window.rows, window.open_rows - 1)
        window.see([crowd(rows)], rows)
        counts = {"prompt_tokens": 500, "cached_tokens": cached(rows), "completion_tokens": answer}
        window.note(Result(id="a", status="done", **counts), 0.9)
        found.append(window.rows)
    return found


def known(others=0):
    return lambda rows: Crowd(10_000, rows, rows + others)


def test_open_rows_fit_a_cache_whose_size_is_known():
    assert set(widths(lambda rows: 450, known())) == {10}
    assert set(widths(lambda rows: 0, known())) == {10}  # vLLM seldom tells its hits


def test_two_recipes_share_a_cache():
    assert set(widths(lambda rows: 450, known(others=5))) == {5}


def test_job_behind_a_large_one_in_its_lane_gets_a_fifth_of_the_workers():
    for cached in (0, 3):
        assert set(widths(lambda rows, cached=cached: cached, known(others=4000))) == {1000}


def test_small_window_that_finds_no_kv_is_only_tried_now_and_then():
    found = widths(lambda rows: 3, known(), steps=12_000)
    assert found[100] == 1024 and found[4200] == 10 and found[5200] == 1024


def test_cache_of_unknown_size_is_found_by_its_hits():
    for fitting in (6, 200):
        found = widths(lambda rows, most=fitting: 450 if rows <= most else 3, steps=6000)[3000:]
        assert fitting / 3 < sorted(found)[len(found) // 2] <= fitting


def test_server_that_misses_at_random_is_not_left_idle():
    chance = random.Random(0).random
    assert widths(lambda rows: 450 * (chance() > 0.3))[-1] == 1024


def test_server_that_tells_nothing_is_kept_full():
    assert widths(lambda rows: 0, lambda rows: Crowd(0, min(rows, 64), rows))[-1] == 96


def test_long_answers_get_a_wide_window():
    assert widths(lambda rows: 450, known(), answer=600)[-1] == 1024


def test_crowd_counts_only_its_own_lane(client, link, roles):
    roles.aggregator(window_ms=1)
    for tenant, priority in [("ann", "bulk"), ("ann", "bulk"), ("bob", "bulk"), ("ann", "normal")]:
        client.submit("Hi", tenant=tenant, priority=priority)
    eventually(lambda: crowd_in(link, "", "normal", "ann").in_lane)
    eventually(lambda: crowd_in(link, "", "bulk", "bob").in_lane)
    assert crowd_in(link, "", "bulk", "ann") == Crowd(in_lane=2)

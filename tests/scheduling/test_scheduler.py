import math
import random
from collections import Counter

import pytest

from blockq.protocol.fields import PRIORITIES
from blockq.worker.scheduling.line import PATIENCE
from blockq.worker.scheduling.pace import ARRIVAL_SECONDS, RECENT_SECONDS, STEP_IN_LONE_STEPS, Pace
from tests.scheduling.simulation import PAGE, Simulation


def distinct(name, length):
    return [name * 1000 + at for at in range(length)]


def churn(seed, kind=Simulation):
    """Random arrivals, cancels, pins, pauses and undone steps. Each checks the KV it reads."""
    rng = random.Random(seed)
    simulation = kind(
        pages=rng.choice([9, 12, 20, 200]),
        tokens=rng.choice([1, 7, 30, 200]),
        rows=rng.choice([1, 3, 16]),
        idle_limit=rng.choice([0, 5, 1000]),
        reuse=rng.random() < 0.85,
    )
    stems = [[rng.randrange(2) for _ in range(40)] for _ in range(3)]
    for _ in range(80):
        action = rng.random()
        if action < 0.35:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + [2] * rng.randrange(4)
            fields = {"priority": rng.choice(PRIORITIES), "tenant": rng.choice("ab")}
            simulation.add(prompt, rng.randint(1, 20), rng.choice([1, 1, 4]), **fields)
        elif action < 0.42 and simulation.live:
            simulation.remove(rng.choice(simulation.live))
        elif action < 0.47 and simulation.live:
            sequence = rng.choice(simulation.live)
            simulation.pool.pin(rng.randrange(3), sequence.pages[: sequence.indexed // PAGE])
        else:
            undos = [None, simulation.scheduler.retract, simulation.scheduler.abandon]
            pause = simulation.pauses and seed % 2 and rng.random() < 0.6
            simulation.step(rng.choice([math.inf, 10]), *rng.choices(undos, [17, 1, 2]), pause)
    simulation.finish()
    return simulation.pool


def test_every_sequence_reads_its_own_kv_ends_and_leaks_no_page():
    for seed in range(400):
        pool = churn(seed)
        assert pool.held == pool.pinned <= pool.pin_limit
        while pool.unpin_oldest():
            pass
        assert len({pool.allocate() for _ in range(pool.page_count)}) == pool.page_count


@pytest.mark.parametrize("shared", [5 * PAGE, 5 * PAGE + 5])
def test_requests_admitted_together_compute_their_prefix_once(shared):
    simulation = Simulation(tokens=1000)
    for name in range(1, 7):
        simulation.add(distinct(0, shared) + distinct(name, 10))
    simulation.finish(within=2)
    assert simulation.computed == shared + 6 * 10


def test_next_turn_reuses_the_prompt_and_the_output_to_the_token():
    simulation = Simulation()
    first = simulation.add(distinct(1, 13), 8)
    simulation.finish()
    second = simulation.add(first.tokens + distinct(2, 3))
    simulation.finish()
    assert second.prefilled == 1 + 3


def test_variants_share_one_prefill_even_without_prefix_reuse():
    simulation = Simulation(reuse=False)
    simulation.add(distinct(1, 5 * PAGE + 1), 3, n=4)
    simulation.step()
    simulation.step()
    assert simulation.pool.held == 5 + 4
    simulation.finish()
    assert simulation.computed == 5 * PAGE + 1 + 4 * 2


def test_memory_in_use_stays_flat_over_a_long_run():
    simulation = Simulation(idle_limit=10)
    for name in range(100):
        simulation.add(distinct(name, 3 * PAGE))
        simulation.finish()
    assert len(simulation.kv) <= 10 + 3


def test_pinned_prompt_outlasts_others_but_yields_to_a_request_that_needs_its_pages():
    simulation = Simulation(pages=10)
    named = simulation.add(distinct(0, 3 * PAGE), 2)
    simulation.step()
    simulation.pool.pin("name", named.pages[:3])
    for name in range(1, 20):
        simulation.add(distinct(name, 2 * PAGE), 10)
    simulation.finish()
    again = simulation.add([*distinct(0, 3 * PAGE), 1])
    simulation.add(distinct(50, 9 * PAGE))
    simulation.finish()
    assert (again.prefilled, simulation.pool.pinned) == (1, 0)


@pytest.mark.parametrize("limits", [{"pages": 12}, {"rows": 2}], ids=["pages", "slots"])
def test_interactive_request_takes_what_bulk_holds_and_runs_alone(limits):
    simulation = Simulation(**limits)
    for name in range(20):
        simulation.add(distinct(name, 3 * PAGE), 30, priority="bulk")
    for _ in range(4):
        simulation.step()
    chat = simulation.add(distinct(99, 5 * PAGE), 5, priority="interactive")
    assert simulation.step().sequences == [chat]
    assert chat.made == 1
    simulation.finish()


def test_abandoned_step_is_all_that_is_computed_again():
    simulation = Simulation(tokens=2 * PAGE + 1)
    simulation.add(distinct(1, PAGE), 20)
    for _ in range(10):
        simulation.step()
    long = simulation.add(distinct(2, 5 * PAGE))
    simulation.step()
    simulation.step(undo=simulation.scheduler.abandon)
    simulation.finish()
    assert (simulation.computed, long.prefilled) == (PAGE + 19 + 5 * PAGE, 5 * PAGE)


def test_bulk_advances_under_endless_interactive_load():
    simulation = Simulation()
    bulk = simulation.add(distinct(0, 10), 3, priority="bulk")
    for name in range(1, 3 * (PATIENCE + 1) + 1):
        simulation.add(distinct(name, 100), priority="interactive")
        simulation.step(allowance=48)
    assert bulk.made == 3


@pytest.mark.parametrize(("max_tokens", "prefill"), [(2, 256), (16, 512), (100, 1023)])
def test_prefill_shrinks_only_beside_a_short_answer(max_tokens, prefill):
    simulation = Simulation(tokens=1024)
    simulation.add([1], max_tokens)
    simulation.step()
    simulation.add(distinct(1, 1100))
    assert [len(chunk.tokens) for chunk in simulation.step().chunks] == [1, prefill]


def test_short_prompts_fill_a_step_beside_a_short_answer():
    simulation = Simulation(tokens=512, rows=64)
    simulation.add([1], 8)
    simulation.step()
    for name in range(1, 30):
        simulation.add(distinct(name, 20), 8)
    assert simulation.step().tokens == 512


def test_short_answers_in_bulk_shrink_no_step():
    simulation = Simulation(tokens=512)
    simulation.add([1], 8, priority="bulk")
    simulation.step()
    simulation.add(distinct(1, 900), priority="bulk")
    assert simulation.step().tokens == 512


def test_allowance_bounds_bulk_work_only():
    simulation = Simulation(tokens=500)
    simulation.add(distinct(1, 400), priority="bulk")
    assert 45 < simulation.step(allowance=50).work <= 50
    simulation.add(distinct(2, 400), priority="interactive")
    assert simulation.step(allowance=50).work > 400


@pytest.mark.parametrize("seconds_per_token", [1e-5, 1e-4])
def test_pace_finds_the_step_that_takes_its_share_of_time(seconds_per_token):
    def seconds(work):
        return 0.01 + work * seconds_per_token

    pace = Pace()
    assert pace.allowance(0) == math.inf
    pace.saw_interactive(0)
    pace.record(20, seconds(20), lone=True)
    for _ in range(50):
        pace.record(pace.allowance(1), seconds(pace.allowance(1)), lone=False)
    assert seconds(pace.allowance(1)) == pytest.approx(STEP_IN_LONE_STEPS * seconds(20), rel=0.05)
    assert pace.allowance(RECENT_SECONDS + 1) == math.inf


def test_interactive_request_that_never_ran_stops_pacing_at_once():
    pace = Pace()
    pace.saw_interactive(0)
    assert pace.allowance(0) < math.inf == pace.allowance(2 * ARRIVAL_SECONDS)


@pytest.mark.parametrize("tenant", ["hog", "other"])
@pytest.mark.parametrize("pages", [1000, 17], ids=["slots", "pages"])
def test_many_variants_give_way_to_a_later_request(tenant, pages):
    simulation = Simulation(pages=pages)
    simulation.add(distinct(1, 4), 30, n=16, tenant="hog", priority="interactive")
    for _ in range(6):
        simulation.step()
    chat = simulation.add(distinct(2, 3 * PAGE), 3, tenant=tenant, priority="interactive")
    for _ in range(3):
        simulation.step()
    assert chat.made == 3
    simulation.finish()


def test_tenants_split_the_slots_and_one_alone_has_them_all():
    simulation = Simulation()

    def slots():
        return Counter(sequence.request.tenant for sequence in simulation.step().sequences)

    for name in range(20):
        simulation.add([name], 50, tenant="early")
    assert slots() == {"early": 8}
    for name in range(6):
        simulation.add([100 + name], 2, tenant="late")
    assert slots() == slots() == {"early": 4, "late": 4}
    assert slots() == slots() == {"early": 6, "late": 2}
    assert slots() == {"early": 8}


@pytest.mark.parametrize(("priority", "tenant"), [("bulk", "other"), ("interactive", "default")])
def test_short_prompt_overtakes_long_ones(priority, tenant):
    simulation = Simulation()
    for name in (1, 2):
        simulation.add(distinct(name, 900), priority=priority)
    simulation.step()
    short = simulation.add(distinct(3, 20), priority=priority, tenant=tenant)
    simulation.step()
    assert short.made == 1
    simulation.finish()

"""A step's time is shared too, and not only its slots."""

import math

from blockq.protocol.request import Request
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.pace import TenantPace
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.sequence import Sequence


def scheduler_with(*groups, alone=math.inf):
    """Each group is a tenant, its number of prompts, and their length."""
    pool, work = PagePool(16, 4096, 4096), {True: 30, False: alone}
    scheduler = Scheduler(pool, 64, lambda *_: None, tenant_work=work.get)
    for number, (tenant, count, length) in enumerate(groups):
        for at in range(count):
            tokens = [1000 * number + at] * length
            scheduler.add(Sequence(Request(prompt="a", tenant=tenant), tokens, length - 1))
    return scheduler


def tokens_by_tenant(scheduler):
    step, tokens = scheduler.schedule(512, 64), {}
    for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
        tokens[sequence.request.tenant] = tokens.get(sequence.request.tenant, 0) + len(chunk.tokens)
        if chunk.logits:
            sequence.tokens.append(1)
            sequence.wanted += 1
    return tokens


def test_steps_are_short_beside_a_tenant_with_little_work():
    scheduler = scheduler_with(("ann", 20, 400), ("bob", 1, 10))
    for _ in range(5):
        tokens = tokens_by_tenant(scheduler)
        assert 0 < tokens["ann"] <= 30 and tokens["bob"]


def test_steps_are_full_for_one_tenant_and_for_tenants_who_have_much():
    assert tokens_by_tenant(scheduler_with(("ann", 20, 400))) == {"ann": 512}
    scheduler = scheduler_with(("ann", 30, 4), ("bob", 30, 4))
    assert [tokens_by_tenant(scheduler) for _ in range(20)][-1] == {"ann": 30, "bob": 30}


def test_long_step_is_ended_once_for_another_tenant_and_then_steps_stay_short():
    pace = TenantPace(on_cpu=True)
    pace.record(400, 1.0)
    pace.begin(0, 800, ["ann"])
    assert not pace.arrive(0, "ann") and pace.portion(0, False) == math.inf
    assert pace.arrive(1, "bob") and pace.portion(2, False) == 100
    assert 90 < tokens_by_tenant(scheduler_with(("ann", 20, 400), alone=100))["ann"] <= 100
    pace.begin(20, 100, ["ann"])
    assert not pace.arrive(20, "bob")
    assert (pace.portion(49, False), pace.portion(51, False)) == (100, math.inf)


def test_sequences_with_slow_masks_sit_out_and_the_others_go_on():
    scheduler = scheduler_with(("ann", 30, 4))
    tokens_by_tenant(scheduler)
    for sequence in scheduler.running["normal"][:20]:
        sequence.host_seconds = 0.02
    assert tokens_by_tenant(scheduler) == {"ann": 2 + 10}


def test_sequences_that_sit_out_keep_their_slots():
    scheduler = scheduler_with(("ann", 100, 4))
    tokens_by_tenant(scheduler)
    for sequence in scheduler.running["normal"]:
        sequence.host_seconds = 0.02
    assert tokens_by_tenant(scheduler) == {"ann": 2}
    assert len(scheduler.running["normal"]) == 64

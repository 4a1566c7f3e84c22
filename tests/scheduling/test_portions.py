"""A step's time is shared too, and not only its slots."""

from blockq.protocol.request import Request
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.sequence import Sequence


def scheduler_with(*groups):
    """Each group is a tenant, its number of prompts, and their length."""
    scheduler = Scheduler(PagePool(16, 4096, 4096), 64, lambda *_: None, tenant_work=lambda: 30)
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


def test_sequences_with_slow_masks_sit_out_and_the_others_go_on():
    scheduler = scheduler_with(("ann", 30, 4))
    tokens_by_tenant(scheduler)
    for sequence in scheduler.running["normal"][:20]:
        sequence.host_seconds = 0.02
    assert tokens_by_tenant(scheduler) == {"ann": 2 + 10}

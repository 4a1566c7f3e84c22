"""Calls that carry many requests, whose writes and charges the scripts gather."""

from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.store.queue import inbox, results
from tests.queue.test_transitions import Queue


def charged(link, tenant):
    sums = link.call("HMGET", link.keys["charges"], f"\ts{tenant}", f"\tc{tenant}")
    return sum(int(each or 0) for each in sums)


def test_block_of_more_requests_than_lua_unpacks_leaves_nothing_behind(link):
    q, ids = Queue(link, 1), [f"r{number}" for number in range(4100)]
    q.submit(*ids)
    entries = inbox.collect(link, "a", len(ids), 1 << 20, True, []).entries
    requests = [codec.decode_entry(each.fields) for each in entries]
    sealings = [
        inbox.Sealing("normal", each.entry, request.id, "print", "", 0, 1, 1, b"payload")
        for each, request in zip(entries, requests, strict=True)
    ]
    block = inbox.Block("normal", "default", sealings)
    assert inbox.seal(link, DEFAULT_PARTITION, [block], len(ids), 10_000) == []
    q.renew()
    (claimed,) = q.claim().blocks
    assert claimed.ids == ids
    q.commit(done=ids)
    assert list(results.read_results(link, ids)) == ids
    results.forget(link, ids)
    names = ("arrivals", "records", "requests", "charges", "charge_ends")
    assert not link.call("EXISTS", *(link.keys[name] for name in names), *link.keys.outs(ids))
    assert link.call("XLEN", link.keys["in"]) == 0


def test_result_that_comes_twice_in_one_call_counts_once(link):
    q = Queue(link, 1)
    q.held("a", "b")
    q.commit(done=["a", "a"])
    assert (q.count("done"), link.call("HVALS", link.keys["backlog"])) == (1, [b"1"])


def test_small_requests_of_mixed_tenants_are_each_charged_their_sum(link):
    fields = ({"prompt": "a" * 500 * (1 + n % 2), "tenant": "ab"[n % 2]} for n in range(1000))
    sent = [inbox.Submission.of(each.request, each.packed) for each in map(Outgoing.of, fields)]
    inbox.submit(link, sent)
    for tenant in "ab":
        due = sum(len(each.packed) + each.growth_bytes for each in sent if each.tenant == tenant)
        assert abs(charged(link, tenant) - due) < 66_000

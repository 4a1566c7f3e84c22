"""Each transition by itself, on a real server and on fakeredis.

Every test also runs with each call made twice, as after a dropped reply.
"""

import time

import pytest
from msgspec.structs import replace

from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.fields import PRIORITIES
from blockq.protocol.result import Piece, Result
from blockq.store.batch_api.transaction import transact
from blockq.store.queue import claims, dead, inbox, results, roster, upkeep, view
from blockq.store.queue.models import read_catalog
from blockq.store.queue.named_prompts import NamedPrompts, Versions
from blockq.store.queue.results import Ending
from blockq.store.queue.usage import Count
from blockq.store.responses import Responses, StoredResponse
from tests.support.servers import eventually


@pytest.fixture(params=["real", "fake"])
def redis_url(request, shared_redis, fake_redis_url):
    return shared_redis.url if request.param == "real" else fake_redis_url


@pytest.fixture(params=[1, 2], ids=["once", "twice"])
def q(request, link):
    return Queue(link, request.param)


class Queue:
    """Moves requests as the roles do. A call that is repeated gives its first reply."""

    def __init__(self, link, times):
        self.link, self.times, self.requests = link, times, {}

    def do(self, transition, *args, **options):
        return [transition(self.link, *args, **options) for _ in range(self.times)][0]  # noqa: RUF015

    def in_partition(self, transition, *args):
        return self.do(transition, DEFAULT_PARTITION, *args)

    def submit(self, *ids, **fields):
        sent = [Outgoing.of({"id": each, "prompt": "p", **fields}) for each in ids]
        self.requests = {each.id: each.request for each in sent} | self.requests
        return self.do(inbox.submit, [inbox.Submission.of(o.request, o.packed) for o in sent])

    def collect(self, consumer="a"):
        return self.do(inbox.collect, consumer, 100, 1 << 20, True, [DEFAULT_PARTITION])

    def seal(self, deadline_ms=0, max_backlog=100, starts=""):
        sealings = []
        for raw in self.collect().entries:
            request = codec.decode_entry(raw.fields)
            payload = codec.encode_sealed(codec.Sealed(codec.FORMAT, request, 0))
            place = raw.priority, raw.entry, request.id, codec.fingerprint(request)
            sealings.append(inbox.Sealing(*place, "", deadline_ms, 10, 30, payload))
        block = inbox.Block(request.priority, request.tenant, sealings, starts, starts)
        return self.in_partition(inbox.seal, [block], 16, max_backlog)

    def renew(self, worker="w", held=(), identity="m", counters=()):
        offer = b'{"name":"%s"}' % identity.encode()
        served = claims.Served(identity, identity, False, b"json", "digest", offer)
        return self.in_partition(claims.renew, worker, 60_000, served, b"{}", counters, held)

    def claim(self, claim="w/0", holding="nothing", repeated=True):
        rooms = [claims.Wanted(1, 1000)] * len(PRIORITIES)
        given = DEFAULT_PARTITION, claim, 60_000, "m", holding, rooms
        return self.do(claims.claim, *given) if repeated else claims.claim(self.link, *given)

    def taken(self, claim, holding="work"):
        return [i for block in self.claim(claim, holding, repeated=False).blocks for i in block.ids]

    def waiting(self, request_id, starts="", **fields):
        self.submit(request_id, **fields)
        self.seal(starts=starts)

    def held(self, *ids, **fields):
        self.submit(*ids, **fields)
        self.seal()
        self.renew()
        return claims.Hold(self.claim().blocks[0].name, "w/0")

    def commit(self, pieces=(), done=(), ended=(), claim="w/0", dead=False):
        new = [claims.NewPiece(i, claim, n, codec.encode_piece(Piece("x"))) for i, n in pieces]
        endings = [Ending.of(self.requests[i], Result(id=i, status="done")) for i in done]
        finished = [claims.NewResult(claim, dead, 5, ending) for ending in endings]
        return self.in_partition(claims.commit, new, finished, ended, [Count("made", 7)])

    def cancel(self, request_id, *unsealed):
        ending = Ending.failure(
            Outgoing.of({"id": request_id, "prompt": "p"}).request, "cancelled", ""
        )
        return self.do(results.withdraw, [ending], unsealed)

    def xadd(self, *fields):
        return self.link.call("XADD", self.link.keys["in"], "*", *fields).decode()

    def stage(self, request_id):
        return self.do(results.find, request_id).stage

    def result(self, request_id):
        return results.read_results(self.link, [request_id]).get(request_id)

    def snapshot(self):
        return self.in_partition(view.snapshot, 10)

    def count(self, name):
        return view.counters(self.snapshot().stats)[name]


def test_submit_adds_each_request_once_and_refuses_what_it_must(q):
    assert q.submit("a", "b", priority="bulk") == ["ok", "ok"]
    assert q.submit("a", prompt="other") == ["id_conflict"]
    assert q.submit("c", prefix="none") == ["unknown_prefix"]
    q.do(upkeep.tend, "a", 2, {})
    assert q.submit("d") == ["queue_full"]
    assert [each.unsealed for each in q.snapshot().priorities] == [0, 0, 2]
    assert (q.stage("a"), q.stage("d")) == ("arrived", "unknown")


def test_collect_delivers_by_priority_and_again_once_the_holder_has_left(q):
    q.submit("slow", priority="normal")
    q.submit("fast", priority="interactive")
    q.do(upkeep.tend, "a", 100, {})
    entries = q.collect().entries
    assert [codec.decode_entry(each.fields).id for each in entries] == ["fast", "slow"]
    assert q.collect("b").entries == []
    q.do(upkeep.leave, "a")
    assert q.collect("b").entries == entries


def test_collect_tells_of_each_partition_whether_a_worker_is_idle(q):
    served = claims.Served("m", "m", False, b"json", "digest", b'{"name":"m"}')
    q.do(claims.renew, "m", "w", 60_000, served, b"{}", [], [])
    found = q.do(inbox.collect, "a", 1, 1, True, [DEFAULT_PARTITION, "m"])
    assert found.partitions == [(False, ""), (True, "digest")]


def test_seal_moves_requests_into_one_block(q):
    q.submit("a", "b", tenant="t")
    assert q.seal() == []
    found = q.snapshot()
    assert (found.sealed, found.waiting_blocks, q.count("sealed")) == (2, 1, 2)
    assert found.lanes == [view.LaneView("normal", "t", 2)]
    assert q.in_partition(view.recent, 5) == [view.RecentBlock("normal", "t", 16, [10, 10])]
    assert (q.stage("a"), list(inbox.entries(q.link))) == ("sealed", [])


def test_seal_points_out_a_taken_id_and_a_full_queue(q):
    q.submit("a")
    q.xadd("id", "a", "prompt", "other")
    q.xadd("id", "b", "prompt", "p")
    assert q.seal(max_backlog=1) == [(1, "id_conflict"), (2, "queue_full")]


def test_reject_leaves_the_owner_of_an_id_alone(q):
    q.held("a")
    entries = [q.xadd("id", name, "prompt", "") for name in "ab"]
    q.collect()
    bad = [
        inbox.BadEntry("normal", entry, "print", Ending.of(q.requests["a"], result))
        for entry, result in zip(entries, (Result(id=i, status="error") for i in "ab"), strict=True)
    ]
    q.do(inbox.reject, bad)
    assert (q.result("a"), q.result("b").status, q.result(entries[0]).id) == (None, "error", "a")
    assert (q.count("error"), list(inbox.entries(q.link))) == (2, [])


def test_claim_gives_a_block_to_one_worker_of_the_queues_model(q):
    q.submit("a", "b")
    q.seal()
    assert q.claim().blocks == []
    q.renew()
    (block,) = q.claim().blocks
    assert (block.ids, block.standing, block.tokens) == (["a", "b"], "ordinary", 20)
    assert [codec.decode_sealed(each).request.id for each in block.payloads] == block.ids
    assert q.claim("v/0").blocks == []


def test_commit_publishes_once_and_only_for_the_holder(q):
    hold = q.held("a", webhook="http://host/")
    assert q.commit([("a", 1)], ["a"], claim="v/0") == [0]
    assert q.commit([("a", 1), ("a", 2)]) == []
    q.commit(done=["a"], ended=[hold])
    entries = results.read_entries(q.link, {"a": (0, 0)}, 10)["a"]
    assert [entry for entry, _ in entries] == [(1, 1), (1, 2), (1000, 0)]
    assert (q.count("done"), q.count("made"), q.snapshot().held_blocks) == (1, 7, 0)
    (due,) = results.due_webhooks(q.link, 1)
    assert (due.request_id, due.url) == ("a", "http://host/")
    q.do(results.webhook_is_taken, due)
    assert results.due_webhooks(q.link, 1) == []


def test_renew_sets_right_what_a_worker_believes(q):
    hold, imagined = q.held("a"), claims.Hold("00000000000099", "w/7")
    assert q.renew(held=[hold, imagined]).lost == [1]
    assert read_catalog(q.link).default_name == "m"
    assert roster.published_tokenizer(q.link, DEFAULT_PARTITION) == b"json"
    assert q.renew("v", identity="other")[1:3] == ("workers", "m")
    q.renew(held=[])
    assert (q.snapshot().held_blocks, q.snapshot().waiting_blocks) == (0, 1)


def test_renew_counts_a_workers_tokens_once(q):
    for worker, total in (("w", 0), ("v", 0), ("w", 5), ("w", 8), ("v", 1)):
        q.renew(worker, counters=[Count("generated_tokens", total)])
    assert q.count("generated_tokens") == 9


def test_block_of_dying_workers_goes_step_by_step_to_the_dead_letters(q):
    q.held("a")
    standings = []
    for died in (False, True, True, True, True):
        q.in_partition(claims.retire, "w", died)
        standings += [block.standing for block in q.claim().blocks]
    assert standings == ["ordinary", "ordinary", "suspect", "alone", "dead"]
    q.commit(done=["a"], dead=True)
    assert [letter.request.id for letter in dead.dead_letters(q.link)] == ["a"]
    assert not q.do(dead.retry, "a", "another tenant")
    assert q.do(dead.retry, "a")
    assert (q.stage("a"), len(list(inbox.entries(q.link)))) == ("arrived", 1)
    assert not q.do(dead.drop, "a")


def test_withdraw_ends_a_request_wherever_it_is(q):
    q.held("held")
    q.submit("arrived")
    plain = results.Unsealed("print", "normal", q.xadd("id", "plain", "prompt", "p"))
    assert q.cancel("held") + q.cancel("arrived") + q.cancel("plain", plain) == [
        "held",
        "arrived",
        "plain",
    ]
    assert q.cancel("unknown") == []
    assert (q.count("cancelled"), q.snapshot().sealed, list(inbox.entries(q.link))) == (3, 0, [])
    assert claims.read_signals(q.link, DEFAULT_PARTITION, claims.Signals(), 0).dropped == {"held"}


def test_forget_deletes_only_results_and_locate_then_misses_them(q):
    q.held("a", "b")
    q.commit([("b", 1)], ["a"])
    q.do(results.forget, ["a", "b"])
    found = q.do(results.locate, ["a", "b"])
    assert (found.missing, found.absent_roles, found.all_taken) == (["a"], ["aggregator"], True)
    assert list(results.read_entries(q.link, {"a": (0, 0), "b": (0, 0)}, 1)) == ["b"]


def test_tend_ends_what_is_overdue_damaged_or_trimmed_away(q):
    q.submit("late", "damaged", timeout=1)
    q.seal(deadline_ms=1)
    q.link.call("HSET", q.link.keys["requests"], "damaged", b"\xc1")
    q.submit("trimmed")
    q.link.call("XTRIM", q.link.keys["in"], "MAXLEN", 0)
    assert q.do(upkeep.tend, "a", 100, {}) == ([DEFAULT_PARTITION], True)
    codes = [q.result(each).error_code for each in ("late", "damaged", "trimmed")]
    assert codes == ["expired", "malformed", "lost"]
    assert upkeep.tend(q.link, "a", 100, {}) == ([DEFAULT_PARTITION], False)
    assert roster.live_aggregators(q.link) == ["a"]
    assert len(view.history(q.link, DEFAULT_PARTITION, 0, round(time.time() * 1000) + 1000)) == 1


def test_flush_tells_workers_when(q):
    q.in_partition(claims.flush)
    assert claims.read_signals(q.link, DEFAULT_PARTITION, claims.Signals(), 0).new_blocks
    found = q.claim()
    assert 0 < found.flushed_ms <= found.now_us // 1000


def test_replaced_prompt_stays_until_earlier_entries_are_sealed(q):
    named, old = NamedPrompts(q.link), codec.digest(b"old")
    q.do(lambda _: named.add("name", "old"))
    before = q.xadd("id", "a", "prompt", "p")
    q.do(lambda _: named.add("name", "new"))
    versions = q.do(Versions, ["name"])
    assert versions.digest("name", "normal", before) == old
    assert versions.digest("name", "normal", "99999999999999-0") == codec.digest(b"new")
    q.seal()
    q.do(upkeep.tend, "a", 100, {})
    assert named.all() == {"name": "new"}
    assert q.do(lambda _: named.remove("name"))
    assert q.link.call("HLEN", q.link.keys["prompt_texts"]) == 0


def test_transact_runs_only_after_the_expected_reply(q):
    key = q.link.keys["counter"]
    assert not q.do(transact, "ann", ("GET", key), 0, [("INCR", key)])
    assert q.do(transact, "ann", ("EXISTS", key), 0, [("INCRBY", key, 2)])
    assert q.link.call("GET", key) == b"2"


def last_try(q):
    q.held("suspect")
    for holder in ("w/1", "w/2", None):
        q.in_partition(claims.retire, "w", True)
        assert not holder or q.taken(holder, "nothing") == ["suspect"]
    q.renew("w")
    q.renew("v")


def test_suspect_waits_for_an_idle_worker_and_holds_up_nobody(q):
    last_try(q)
    q.waiting("a")
    assert q.taken("w/3") == ["a"]
    q.waiting("b")
    q.waiting("chat", priority="interactive")
    assert q.taken("v/0", "nothing") == ["suspect", "chat"]
    assert q.taken("v/1", "alone") == []
    assert q.taken("w/4") == ["b"]


def test_one_worker_makes_way_for_a_suspect_that_has_waited_long(q):
    last_try(q)
    q.waiting("a")
    assert q.taken("w/3") == ["a"]
    q.link.call("HSET", q.link.keys["meta"], "last_try_since", 1)
    q.waiting("b")
    q.waiting("chat", priority="interactive")
    assert (q.taken("w/4"), q.taken("v/0")) == (["chat"], ["b"])
    q.renew("w", held=[])
    q.cancel("a")
    assert q.taken("w/5") == ["suspect", "chat"]


def test_block_is_left_to_the_worker_that_has_its_start_unless_nothing_else_waits(q):
    q.renew("w")
    q.renew("v")
    for name, starts in (("a1", "64:0 128:a"), ("a2", "64:0 128:a"), ("b", "64:1 128:b")):
        q.waiting(name, starts)
    assert [q.taken(claim) for claim in ("w/0", "v/0", "w/1")] == [["a1"], ["b"], ["a2"]]
    q.waiting("a3", "64:0 128:a")
    assert eventually(lambda: q.taken("v/1")) == ["a3"]
    assert not q.link.call("EXISTS", q.link.keys["starts"])


def test_stored_fingerprint_with_no_order_matches_any_order_of_its_schema(q):
    old = Outgoing.of({"id": "old", "prompt": "p", "json_schema": {"a": 1, "b": 2}})
    sent = inbox.Submission.of(old.request, old.packed)
    q.do(inbox.submit, [replace(sent, fingerprint=sent.fingerprint.partition(".")[0])])
    assert q.submit("old", "new", json_schema={"a": 1, "b": 2}) == ["ok", "ok"]
    assert q.submit("old", "new", json_schema={"b": 2, "a": 1}) == ["ok", "id_conflict"]


def test_recall_takes_back_what_waits_and_leaves_no_result(q):
    q.held("running", "done")
    q.commit(done=["done"])
    q.waiting("sealed")
    q.submit("arrived")
    q.submit("slow", priority="bulk")
    ids = ["running", "done", "sealed", "arrived", "slow"]
    assert q.do(results.recall, ids, ["normal"], False) == {"sealed", "arrived"}
    assert list(map(q.stage, ids)) == ["sealed", "finished", "unknown", "unknown", "arrived"]
    assert q.do(results.recall, ids, PRIORITIES, True) == set(ids) - {"done"}
    q.commit(done=["running"])
    assert (q.stage("running"), q.snapshot().lanes, q.count("cancelled")) == ("unknown", [], 0)
    assert q.submit("sealed", priority="bulk") == ["ok"]


def test_progress_follows_a_request(q):
    q.renew()
    seen = [q.do(results.progress, "a")]
    for move in (lambda: q.submit("a"), q.seal, q.claim, lambda: q.commit(done=["a"])):
        move()
        seen.append(q.do(results.progress, "a"))
    assert seen == ["unknown", "waiting", "waiting", "running", "finished"]


def test_responses_stay_within_their_room(q):
    def keep(name, background=False, expires_at=9_000_000_000):
        times = {"created_at": 0, "expires_at": expires_at}
        content = {"settings": {"background": background}, "items": [{"text": "x" * 1000}]}
        response = StoredResponse(id=name, request_id=name, model="", **times, **content)
        return q.do(lambda link: store.keep(response, 2500))

    store = Responses(q.link, "ann")
    assert all(map(keep, "abc"))
    assert [keep("d", True), keep("e", True, 1), keep("f", True), keep("g", True)][2:] == [1, 0]
    assert [name for name in "abcdefg" if store.get(name)] == list("bcdf")
    for response in list(map(store.get, "bcdf")):
        q.do(lambda link, response=response: store.delete(response))
    assert q.link.call("KEYS", q.link.keys["responses:*"]) == []

"""Writes what the aggregator has decided: blocks, and error results for bad entries."""

import logging
import math
import time
from collections.abc import Sequence
from itertools import groupby

from blockq.aggregator.inbox import Arrival
from blockq.aggregator.packing import WARM_TOKENS, pack, shared_tokens, split, starts, within_bytes
from blockq.protocol.errors import Code, InvalidRequest, id_conflict
from blockq.protocol.fields import PRIORITIES
from blockq.settings.queue import AggregatorSettings
from blockq.store.link import Link
from blockq.store.queue import inbox
from blockq.store.queue.results import Ending
from blockq.store.queue.roster import workers_of

log = logging.getLogger(__name__)

_CALL_REQUESTS = 256  # workers can start on the first blocks while the rest are written
_LIVE_REQUESTS = 256  # a larger buffer has a job's first steps, of which no worker has the KV
_ROSTER_SECONDS = 1.0


class Sealer:
    def __init__(self, link: Link, settings: AggregatorSettings) -> None:
        self._link, self._settings = link, settings
        self._has_choice: dict[str, tuple[bool, float]] = {}  # by partition, with when to ask again

    def seal(self, arrivals: Sequence[Arrival]) -> None:
        """`arrivals` are in the order in which they came."""
        by_partition: dict[str, list[Arrival]] = {}
        seen, repeats = set(), []
        for arrival in arrivals:
            if arrival.request_id in seen:  # sorting must not let it take the first one's id
                repeats.append([arrival])
            else:
                seen.add(arrival.request_id)
                by_partition.setdefault(arrival.partition, []).append(arrival)
        for partition, own in by_partition.items():
            self._write(partition, self._blocks(partition, own))
        for partition, blocks in groupby(repeats, lambda block: block[0].partition):
            self._write(partition, list(blocks))

    def reject(self, arrivals: Sequence[Arrival]) -> None:
        """Those of them that have an error."""
        bad = []
        for each in arrivals:
            if error := each.error:
                code, extra = error.error_code, {"request_id": each.request_id}
                log.info("refused a request: %s", code, extra=extra)
                ending = Ending.failure(each.request, code, str(error), error.field)
                bad.append(inbox.BadEntry(each.inbox, each.entry, each.fingerprint, ending))
        if bad:
            inbox.reject(self._link, bad)

    def _blocks(self, partition: str, arrivals: Sequence[Arrival]) -> list[Sequence[Arrival]]:
        lanes: dict[tuple[int, str], list[Arrival]] = {}
        for arrival in arrivals:
            request = arrival.request
            lane = PRIORITIES.index(request.priority), request.tenant
            lanes.setdefault(lane, []).append(arrival)
        size, sort = self._settings.block_size, self._settings.sort == "length"
        blocks = [block for name in sorted(lanes) for block in pack(lanes[name], size, sort)]
        blocks = [part for block in blocks for part in within_bytes(block, _payload_bytes)]
        live = 1 < len(arrivals) <= _LIVE_REQUESTS
        warm = live and any(arrival.length >= WARM_TOKENS for arrival in arrivals)
        if warm and self._can_choose_worker(partition):
            return [part for block in blocks for part in split(block, _same_history)]
        return blocks

    def _can_choose_worker(self, partition: str) -> bool:
        """Whether there are several, and none of them needs full blocks for its batches."""
        choice, ask_at = self._has_choice.get(partition, (False, 0.0))
        if (now := time.monotonic()) >= ask_at:
            kinds = [worker.batching for worker in workers_of(self._link, partition)]
            choice = len(kinds) > 1 and set(kinds) == {"continuous"}
            self._has_choice[partition] = choice, now + _ROSTER_SECONDS
        return choice

    def _write(self, partition: str, blocks: Sequence[Sequence[Arrival]]) -> None:
        size, most = self._settings.block_size, self._settings.max_backlog
        step = math.ceil(_CALL_REQUESTS / size)
        for start in range(0, len(blocks), step):
            numbers = range(len(blocks))[start : start + step]
            arrivals = [arrival for at in numbers for arrival in blocks[at]]
            planned = [_block(blocks, at) for at in numbers]
            for position, code in inbox.seal(self._link, partition, planned, size, most):
                refused = arrivals[position]
                if code == "id_conflict":
                    refused.error = id_conflict(refused.request_id)
                elif code == "over_share":
                    message = inbox.over_share(refused.request.tenant)
                    refused.error = InvalidRequest(message, Code.QUEUE_FULL)
                else:
                    message = f"the queue is at its --max-backlog of {most}"
                    refused.error = InvalidRequest(message, code)
            self.reject(arrivals)


def _payload_bytes(arrival: Arrival) -> int:
    return len(arrival.payload)


def _same_history(one: Arrival, other: Arrival) -> bool:
    """Whether a worker that has the KV of one's conversation, document or named prompt has both."""
    if min(one.length, other.length) < WARM_TOKENS or not (one.head and other.head):
        return max(one.length, other.length) < WARM_TOKENS or not (one.head or other.head)
    if one.request.messages or other.request.messages:
        return False
    if one.prefix_digest or other.prefix_digest:
        return one.prefix_digest == other.prefix_digest
    return 4 * shared_tokens(one.head, other.head) >= 3 * min(one.length, other.length)


def _block(blocks: Sequence[Sequence[Arrival]], at: int) -> inbox.Block:
    arrivals, first = blocks[at], blocks[at][0].request
    before = blocks[at - 1][-1].head if at else b""
    after = blocks[at + 1][0].head if at + 1 < len(blocks) else b""
    # Only the ends can belong with another block's requests.
    ends = (arrivals[0], before), (arrivals[-1], after)
    begins = (starts(end.head, end.request.cache_salt or "", near) for end, near in ends)
    return inbox.Block(first.priority, first.tenant, list(map(_sealing, arrivals)), *begins)


def _sealing(arrival: Arrival) -> inbox.Sealing:
    timeout = arrival.request.timeout
    return inbox.Sealing(
        arrival.inbox,
        arrival.entry,
        arrival.request_id,
        arrival.fingerprint,
        prefix=arrival.prefix_digest,
        deadline_ms=0 if timeout is None else arrival.accepted_ms + math.ceil(timeout * 1000),
        tokens=arrival.length,
        cost=arrival.length + arrival.request.charged_output + arrival.check_ms,
        payload=arrival.payload,
    )

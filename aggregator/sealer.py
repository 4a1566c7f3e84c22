"""Writes what the aggregator has decided: blocks, and error results for bad entries."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from blockq.aggregator.inbox import Arrival, Rejection
from blockq.aggregator.packing import pack
from blockq.errors import Code, id_conflict
from blockq.settings.queue import AggregatorSettings
from blockq.store.endings import ending, failure
from blockq.store.keys import lane
from blockq.store.link import Link
from blockq.store.script import Script
from blockq.store.usage import guessed_output

log = logging.getLogger(__name__)

_SEAL, _REJECT = Script("seal"), Script("reject")

_CALL_REQUESTS = 256  # workers can start on the first blocks while the rest are written


class Sealer:
    def __init__(self, link: Link, settings: AggregatorSettings) -> None:
        self._link, self._settings = link, settings

    def seal(self, arrivals: Sequence[Arrival]) -> None:
        """`arrivals` are in the order in which they came."""
        lanes: dict[str, list[Arrival]] = {}
        seen, repeats = set(), []
        for arrival in arrivals:
            request = arrival.entry.request
            if request.id in seen:  # sorting must not let it take the id from the first
                repeats.append([arrival])
            else:
                seen.add(request.id)
                lanes.setdefault(lane(request.priority, request.tenant), []).append(arrival)
        size, sort = self._settings.block_size, self._settings.sort == "length"
        blocks = [block for name in sorted(lanes) for block in pack(lanes[name], size, sort)]
        blocks += repeats
        step = math.ceil(_CALL_REQUESTS / size)
        for start in range(0, len(blocks), step):
            self._write(blocks[start : start + step])

    def reject(self, rejections: Sequence[Rejection]) -> None:
        args: list[Any] = [len(rejections)]
        keys: list[str] = []
        for entry, error_code, error in rejections:
            log.info("refused a request: %s", error_code, extra={"request_id": entry.request_id})
            args += entry.inbox, entry.id, entry.request_id, entry.fingerprint
            args += ending(entry.request, failure(entry.request, error_code, error))
            keys += self._link.keys.out(entry.request_id), self._link.keys.out(entry.id.decode())
        if rejections:
            self._link.run(_REJECT, args, keys)

    def _write(self, blocks: Sequence[Sequence[Arrival]]) -> None:
        args: list[Any] = [self._settings.max_backlog, self._settings.block_size, len(blocks)]
        entries = []
        for block in blocks:
            first = block[0].entry.request
            args += lane(first.priority, first.tenant), len(block)
            for arrival in block:
                entry, request = arrival.entry, arrival.entry.request
                timeout = request.timeout
                deadline = (
                    "" if timeout is None else arrival.accepted_ms + math.ceil(timeout * 1000)
                )
                args += entry.inbox, entry.id, entry.request_id, entry.fingerprint
                args += arrival.prefix_digest or "-", deadline, arrival.length
                args += arrival.length + guessed_output(request), arrival.payload
                entries.append(entry)
        keys = [self._link.keys.out(entry.request_id) for entry in entries]
        rejections = []
        for position, code in self._link.run(_SEAL, args, keys):
            entry = entries[position]
            if code.decode() == Code.ID_CONFLICT:
                error = str(id_conflict(entry.request_id))
            else:
                error = f"the queue is at its --max-backlog of {self._settings.max_backlog}"
            rejections.append(Rejection(entry, code.decode(), error))
        self.reject(rejections)

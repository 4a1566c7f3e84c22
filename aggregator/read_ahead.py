"""Entries that were read ahead of their turn, so that one tenant's do not hide another's."""

from collections import deque

from blockq.protocol.fields import Priority
from blockq.store.queue.delivered import tenant_of
from blockq.store.queue.inbox import Delivered

LARGE_BYTES = 64 << 10  # an entry of more may take seconds to check
_KEPT_BYTES = 32 << 20  # past this, a large entry waits without its fields
_SMALL_BYTES = 1024
_MOST_ENTRIES = 1 << 16


class ReadAhead:
    """Each priority and tenant has a lane, which keeps its order. The lanes take turns."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[Priority, str], deque[Delivered]] = {}  # the next is the last
        self._entries = self._kept = 0
        self._last_large: tuple[Priority, str] | None = None

    def __bool__(self) -> bool:
        return bool(self._lanes)

    @property
    def is_full(self) -> bool:
        return self._entries >= _MOST_ENTRIES

    def add(self, entries: list[Delivered]) -> None:
        for each in entries:
            lane = self._lanes.setdefault((each.priority, tenant_of(each)), deque())
            if not each.cut and each.size > max(_KEPT_BYTES - self._kept, _SMALL_BYTES):
                each.fields = []
            lane.append(each)
            self._count(each, 1)

    def take(self, most: int, most_bytes: int, by_priority: bool, busy: bool) -> list[Delivered]:
        """One lane's turn, which a new lane has first. Empty if none can have one.

        A large entry comes alone. While the caller is `busy` with it, its lane waits, and so does
        each other large one.
        """
        names = [
            name
            for name, lane in self._lanes.items()
            if not (busy and (name == self._last_large or lane[0].size > LARGE_BYTES))
        ]
        if not names:
            return []
        name = ([each for each in names if by_priority and each[0] == "interactive"] or names)[-1]
        lane, taken = self._lanes.pop(name), list[Delivered]()
        if lane[0].size > LARGE_BYTES:
            self._last_large, most = name, 1
        while lane and len(taken) < most:
            if taken and lane[0].size > min(most_bytes, LARGE_BYTES):
                break
            taken.append(each := lane.popleft())
            most_bytes -= each.size
            self._count(each, -1)
        if lane:
            self._lanes = {name: lane} | self._lanes
        return taken

    def _count(self, entry: Delivered, sign: int) -> None:
        self._entries += sign
        self._kept += sign * entry.size * bool(entry.fields and not entry.cut)

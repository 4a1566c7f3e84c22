"""Turns by time: whoever has had the least goes next."""

import threading
import time
from collections.abc import Hashable, Iterable
from typing import Generic, Protocol, TypeVar

Party = TypeVar("Party", bound=Hashable)

TURN_SECONDS = 0.05  # after which a holder gives way, at its next chance
_MOST_OWED = 0.25  # for one turn. A holder that overran is not made to wait as long again


class TimeShares(Generic[Party]):
    """The seconds that each party has had. One that was away starts level with the others."""

    def __init__(self) -> None:
        self._had: dict[Party, float] = {}
        self._level = 0.0

    def next_of(self, parties: Iterable[Party]) -> Party:
        """Of those that have had the same, the first."""
        return min(parties, key=self._of)

    def charge(self, party: Party, seconds: float) -> None:
        """For a turn that it has had."""
        self._level = self._of(party)
        self._had = {other: had for other, had in self._had.items() if had > self._level}
        self._had[party] = self._level + min(seconds, _MOST_OWED)

    def _of(self, party: Party) -> float:
        return self._had.get(party, self._level)


class Taker(Protocol):
    @property
    def party(self) -> Hashable: ...

    @property
    def number(self) -> int:
        """Within a party, the lowest goes first."""

    @property
    def cancelled(self) -> bool: ...


class Turns:
    """A lock for something that one taker has at a time, such as all the cores."""

    def __init__(self) -> None:
        self.holder: Taker | None = None
        self._changed = threading.Condition()
        self._shares = TimeShares[Hashable]()
        self._waiting: list[Taker] = []
        self._since = 0.0

    def keep(self, taker: Taker) -> None:
        """Take a turn, or go on with it. Once it is over, those who wait have theirs first.

        A taker that is cancelled meanwhile returns without one.
        """
        if self.holder is taker and (
            not self._waiting or time.monotonic() - self._since < TURN_SECONDS
        ):
            return
        with self._changed:
            self._waiting.append(taker)
            self.give(taker)
            while self.holder is not taker and not taker.cancelled:
                if self.holder is None:
                    self._pass_on()
                else:
                    self._changed.wait(TURN_SECONDS)
            if self.holder is not taker:
                self._waiting.remove(taker)

    def give(self, taker: Taker) -> None:
        """Nothing happens unless it is the holder."""
        if self.holder is taker:
            with self._changed:
                self._shares.charge(taker.party, time.monotonic() - self._since)
                self._pass_on()

    def _pass_on(self) -> None:
        self.holder = None
        if self._waiting:
            party = self._shares.next_of(each.party for each in self._waiting)
            own = (each for each in self._waiting if each.party == party)
            self.holder, self._since = min(own, key=lambda each: each.number), time.monotonic()
            self._waiting.remove(self.holder)
            self._changed.notify_all()

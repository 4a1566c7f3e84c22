"""Keeps one tenant, or one request, from taking a whole step while others of its priority wait."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from blockq.protocol.request import Request
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.step import Step

Key = TypeVar("Key")

_REQUEST_SHARE = 0.25  # of the slots, for the variants or labels of one request


class RunningCounts:
    """How many of a priority's running sequences each tenant and each request has."""

    def __init__(self) -> None:
        self.tenants: dict[str, int] = {}
        self.requests: dict[int, int] = {}

    def count(self, request: Request, change: int) -> None:
        _count(self.tenants, request.tenant, change)
        _count(self.requests, id(request), change)


def _count(counts: dict[Key, int], key: Key, change: int) -> None:
    if total := counts.pop(key, 0) + change:
        counts[key] = total


class Shares(Generic[S]):
    """For one priority and one step. What exceeds a share is surplus, and gets what others leave.

    Tenants have equal shares of the slots. A sequence that is left out keeps its pages until
    another needs them.
    """

    def __init__(
        self,
        running: list[S],
        counts: RunningCounts,
        waiting: Iterable[str],
        slots: int,
        tokens: int,
    ) -> None:
        """Moves the surplus to the end of `running`. `waiting` names the tenants in line."""
        in_line = set(waiting)
        tenants = len(in_line.union(counts.tenants))
        requests = len(counts.requests)
        self.entitled = len(running)  # how many come before the surplus
        self.full: set[str] = set()  # tenants who have their share
        self.prefilling: set[str] = set()  # tenants whose long prompt has its part of the step
        self._slots, self._tokens = slots, tokens
        self._several_tenants = tenants > 1
        self._several_requests = requests > 1 or bool(in_line)
        self._tenant_share = slots / max(tenants, 1)
        self._used = defaultdict[str | int, int](int)  # slots, by tenant and by request
        if tenants > 1 or requests < len(running):
            entitled: list[S] = []
            surplus: list[S] = []
            for sequence in running:
                (entitled if self._take(sequence) else surplus).append(sequence)
            running[:], self.entitled = entitled + surplus, len(entitled)

    def admit(self, sequence: S) -> None:
        """A newcomer has been put just before the surplus."""
        self._take(sequence)
        self.entitled += 1

    def portion(self, sequence: S, count: int) -> int:
        """Of the `count` tokens that a prefill could take, those that it may.

        One that needs several steps takes half, and its tenant's other long ones wait for it.
        """
        request, end = sequence.request, len(sequence.tokens)
        long = end - sequence.computed > self._tokens or end - sequence.wanted > self._slots
        hurried = self._several_requests and request.priority == "interactive"
        if not (long and (self._several_tenants or hurried)):
            return count
        if request.tenant in self.prefilling:
            return 0
        self.prefilling.add(request.tenant)
        return max(count // 2, 1)

    def barred(self, *, before_surplus: bool) -> set[str]:
        """The tenants whose waiting requests do not start at this place in the step."""
        barred = self.prefilling if self._several_tenants else set()
        return barred | self.full if before_surplus else barred

    def _take(self, sequence: S) -> bool:
        used, tenant, request = self._used, sequence.request.tenant, id(sequence.request)
        if tenant in self.full or used[request] >= self._slots * _REQUEST_SHARE:
            return False
        slots = min(len(sequence.tokens) - sequence.wanted, max(self._slots // 2, 1))
        used[request] += slots
        used[tenant] += slots
        if self._several_tenants and used[tenant] >= self._tenant_share:
            self.full.add(tenant)
        return True


class WorkPortions:
    """Bounds each tenant's work in a step, unless it is the only one that is `light`.

    Slots and tokens do not bound its time: on a CPU, a full step can take seconds.
    """

    def __init__(self, work: float, light: set[str]) -> None:
        self.spent: set[str] = set()  # the tenants who have had theirs
        self._work, self._light = work, light
        self._used = defaultdict[str, float](float)
        self._before = self._limit = self._own_limit = 0.0

    def open(self, sequence: S, step: Step[S]) -> bool:
        """Lower the step's limit for this sequence, until `close`. False if it is left out."""
        if (tenant := sequence.request.tenant) in self.spent:
            return False
        self._before, self._limit = step.work, step.work_limit
        if self._binds(tenant):
            step.work_limit = min(step.work_limit, step.work + self._work - self._used[tenant])
        self._own_limit = step.work_limit
        return True

    def close(self, sequence: S, step: Step[S]) -> None:
        tenant = sequence.request.tenant
        self._used[tenant] += step.work - self._before
        was_cut = step.work_limit < self._own_limit  # a prefill has taken all that was left
        if self._binds(tenant) and (was_cut or self._used[tenant] >= self._work):
            self.spent.add(tenant)
        if self._own_limit < self._limit:
            step.work_limit = self._limit

    def _binds(self, tenant: str) -> bool:
        return len(self._light) > 1 or tenant not in self._light

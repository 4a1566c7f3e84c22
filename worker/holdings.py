"""The blocks and requests that a worker believes it holds. Redis has the last word."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request
from blockq.store.queue.claims import Hold, Standing
from blockq.worker import footprint
from blockq.worker.engine.turns import Turns
from blockq.worker.engine.work import Work

_TOKENS_A_SECOND = 1000  # for which a tenant is charged, of work beside its tokens


class Held(msgspec.Struct, eq=False):
    key: int
    id: str
    request: Request
    hold: Hold
    accepted_at: float  # on this process's monotonic clock
    cost: int = 1  # its prompt's tokens, and a guess at its output
    size: int = 0  # the bytes that it takes as it was claimed,
    expanded: int = 0  # and those that it may take once it is prepared
    pieces: int = 0  # published so far, by any worker
    streamed: int = 0  # the bytes of those that this worker has published
    dropped: bool = False  # known to be no longer this worker's, though not yet let go
    identity: str | None = None  # of the model or the adapter that answers it, once prepared


@dataclass(slots=True)
class _Account:
    """The sums over a tenant's requests of one priority."""

    cost: int = 0
    size: int = 0
    expanded: int = 0


class Holdings:
    """With what each tenant has in the worker, and owes. Shared by the worker's threads."""

    def __init__(self) -> None:
        self.cores, self._memory = Turns(), Turns()
        # Held over a claim or a renewal, which must not see each other half done.
        self.exchange = threading.Lock()
        self._lock = threading.Lock()
        self._standings: dict[Hold, Standing] = {}
        self._unfinished: dict[Hold, int] = {}
        self._requests: dict[int, Held] = {}
        self._works: dict[int, Work] = {}  # of those that are being prepared, or have been
        self._accounts = {each: defaultdict[str, _Account](_Account) for each in PRIORITIES}
        self._owed = {each: defaultdict[str, float](float) for each in PRIORITIES}  # seconds

    def add(self, hold: Hold, standing: Standing, requests: Sequence[Held]) -> None:
        with self._lock:
            self._standings[hold], self._unfinished[hold] = standing, len(requests)
            for held in requests:
                self._requests[held.key] = held
                account = self._accounts[held.request.priority][held.request.tenant]
                account.cost += held.cost
                account.size += held.size

    def get(self, key: int) -> Held | None:
        return self._requests.get(key)

    def begin(self, held: Held, prompt_tokens: int) -> Work | None:
        """For a request that is about to be prepared. None if it is no longer wanted."""
        request = held.request
        expanded = footprint.expanded_bytes(request, prompt_tokens, held.size)
        with self._lock:
            if held.dropped or held.key not in self._requests:
                return None
            held.expanded = expanded
            self._accounts[request.priority][request.tenant].expanded += expanded
            party = request.priority, request.tenant
            work = self._works[held.key] = Work(party, held.key, self.cores, self._memory)
            return work

    def cancel(self, key: int) -> None:
        """Its work stops at its next checkpoint."""
        with self._lock:
            if held := self._requests.get(key):
                held.dropped = True
            if work := self._works.get(key):
                work.cancelled = True

    def charge(self, held: Held, work: Work) -> None:
        """For the time that it has taken so far."""
        with self._lock:
            self._charge(held, work)

    def take_charges(self, priority: Priority) -> Counter[str]:
        """By tenant, in tokens, since the last call."""
        with self._lock:
            owed, self._owed[priority] = self._owed[priority], defaultdict(float)
        return Counter({tenant: round(each * _TOKENS_A_SECOND) for tenant, each in owed.items()})

    def has_expanded(self, priority: Priority, tenant: str) -> bool:
        """Whether its prepared requests take all the memory that a tenant's may."""
        account = self._accounts[priority].get(tenant)
        return account is not None and account.expanded >= footprint.EXPANDED_BYTES

    def full_tenants(self, priority: Priority) -> set[str]:
        """Those whose claimed requests do."""
        with self._lock:
            accounts = self._accounts[priority].items()
            return {tenant for tenant, own in accounts if own.size >= footprint.CLAIMED_BYTES}

    def let_go(self, held: Held) -> bool:
        """Returns whether it was the last of its block."""
        with self._lock:
            del self._requests[held.key]
            if work := self._works.pop(held.key, None):
                self._charge(held, work)
            accounts, tenant = self._accounts[held.request.priority], held.request.tenant
            account = accounts[tenant]
            account.cost -= held.cost
            account.size -= held.size
            account.expanded -= held.expanded
            if not account.cost:
                del accounts[tenant]
            left = self._unfinished[held.hold] = self._unfinished[held.hold] - 1
            return not left

    def end(self, hold: Hold) -> None:
        """Only once Redis knows: a renewal hands back whatever is not listed here."""
        with self._lock:
            del self._standings[hold], self._unfinished[hold]

    def standings(self) -> dict[Hold, Standing]:
        with self._lock:
            return dict(self._standings)

    def costs(self, priority: Priority) -> dict[str, int]:
        """Of the requests, by tenant."""
        with self._lock:
            return {tenant: own.cost for tenant, own in self._accounts[priority].items()}

    def keys(self, wanted: Callable[[Held], bool]) -> list[int]:
        with self._lock:
            return [key for key, held in self._requests.items() if wanted(held)]

    def _charge(self, held: Held, work: Work) -> None:
        seconds, work.seconds = work.seconds, 0.0
        self._owed[held.request.priority][held.request.tenant] += seconds

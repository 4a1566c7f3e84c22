"""A tenant's jobs run by earliest deadline, in whichever processes they are driven.

A job with a deadline says so while it has rows to send. The tenant's later jobs then take their
rows out of the queue, and send them again behind its last. The queue shares the workers among
tenants as ever, so nobody else loses anything.
"""

import math
from collections.abc import Collection
from contextlib import suppress

from blockq.protocol.errors import QueueFull
from blockq.protocol.fields import PRIORITIES
from blockq.store.jobs import urgency
from blockq.store.jobs.record import Controls, Heading
from blockq.store.jobs.urgency import Urgency
from blockq.store.link import Link


def goes_before(other: Urgency, own: Urgency) -> bool:
    """A higher priority counts for more than a deadline, and other models are no rivals."""
    unknown = not (other.partitions and own.partitions)
    same_model = unknown or not other.partitions.isdisjoint(own.partitions)
    outranked = PRIORITIES.index(own.priority) < PRIORITIES.index(other.priority)
    return other.deadline < own.deadline and same_model and not outranked and other.id != own.id


class Precedence:
    """Of one job."""

    def __init__(self, link: Link, heading: Heading) -> None:
        self.waits_for = ""  # in words, while another job goes first
        self._link, self._heading = link, heading
        self._partitions = frozenset[str]()
        self._declared: Urgency | None = None

    def look(self, controls: Controls, unsent: Collection[str], is_planning: bool) -> None:
        """Call it a few times a second. `unsent` has the partitions that it has yet to send to."""
        heading, self._partitions = self._heading, frozenset(unsent) or self._partitions
        own = Urgency(
            id=heading.id,
            name=heading.name,
            deadline=math.inf if controls.deadline is None else controls.deadline,
            priority=controls.priority or heading.priority,
            partitions=self._partitions,
        )
        if controls.paused or controls.cancelled or is_planning or controls.deadline is None:
            self.leave()
        # Once at the least, so that a small job passes the rows that were in the queue before it.
        elif unsent or own != self._declared:
            with suppress(QueueFull):
                urgency.declare(self._link, heading.tenant, own)
                self._declared = own
        others = urgency.declared(self._link, heading.tenant)
        earlier = [other for other in others if goes_before(other, own)]
        first = min(earlier, key=lambda other: other.deadline, default=None)
        self.waits_for = f"job {first.name!r} goes first, for its deadline" if first else ""

    def leave(self) -> None:
        if self._declared:
            urgency.retract(self._link, self._heading.tenant, self._heading.id)
            self._declared = None

"""Decides whether a failed call is the server's fault or its request's, and what follows.

Nothing here waits, calls the server or reads the clock: the engine does that, as it is told.
"""

import logging
import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from blockq.worker.engine.upstream.errors import UpstreamError

logger = logging.getLogger(__name__)

TRIES = 8  # failures of one call while the server works
# Outages that a call is in flight for, before it is taken for their possible cause:
_OUTAGES_TO_SUSPECT = 2  # it runs beside only a few other suspects
_OUTAGES = 3  # it runs alone
_OWN_CRASHES = 2  # under a call that runs alone; each start of our own server takes minutes
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_SHORT_PAUSE = 1.0  # a Retry-After that stops all calls with no proof that it is meant for all
_WARY_SECONDS = 60.0  # for which even that needs proof, once one was meant for a single request
_RATE_WINDOW = 65.0  # seconds; rate limits count by the minute
_GROWTH = 0.25  # calls in flight gained by each success
_SLOWEST_GROWTH = 1 / 64


def backoff(failures: int, retry_after: float = 0.0) -> float:
    """Seconds to wait after so many failures in a row."""
    return max(min(_FIRST_DELAY * 2.0 ** min(failures - 1, 16), _LONGEST_DELAY), retry_after)


class Action(Enum):
    RETRY = auto()
    GIVE_UP = auto()
    PROBE = auto()  # make a tiny call, and report to `RetryPolicy.probed`
    AWAIT_SERVER = auto()  # send nothing until it works, and report to `RetryPolicy.server_works`


class Decision(NamedTuple):
    action: Action
    delay: float = 0.0  # seconds before the retry, or before the first look at the server


@dataclass(eq=False, slots=True)
class RetryState:
    """Of one call, over all its tries."""

    failures: int = 0  # that count against it
    outages: int = 0
    crashes: int = 0  # of the server, while it ran alone
    excused: bool = False  # whether a "busy" to it has been taken as meant for every call
    crowded: bool = False  # whether its last failure is one that its neighbours may have caused
    over_quota_since: float | None = None

    @property
    def suspect(self) -> bool:
        return self.outages >= _OUTAGES_TO_SUSPECT

    @property
    def alone(self) -> bool:
        """Whether its next try is without neighbours, so that they can't be why it fails."""
        return self.outages >= _OUTAGES or (self.failures >= TRIES - 1 and self.crowded)


class Throttle:
    """Halves the calls in flight when the server says "too many", and wins them back slowly."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._limit = float(most)
        self._growth = _GROWTH
        self.refusals = 0  # in a row
        self._paused_until = 0.0

    def resize(self, most: int) -> None:
        if self._limit >= self.most:
            self._limit = most
        self.most = most

    def allowed(self, now: float) -> int:
        return 0 if now < self._paused_until else min(int(self._limit), self.most)

    def succeeded(self) -> None:
        self.refusals = 0
        self._limit = min(self._limit + self._growth, self.most)
        if self._limit == self.most:
            self._growth = _GROWTH

    def refused(self, now: float, retry_after: float, costly: bool = False) -> None:
        """It is `costly` if the calls in flight lost their work, and then is risked less soon."""
        if now >= self._paused_until:  # calls that went out together are one refusal
            self.refusals += 1
            self._limit = max(min(self._limit, self.most) / 2, 1)
            self._paused_until = now + backoff(self.refusals)
            if costly:
                self._growth = max(self._growth / 2, _SLOWEST_GROWTH)
        self._paused_until = max(self._paused_until, now + retry_after)


class RetryPolicy:
    """For all calls to one server. Each failure goes to `failed`, and ends in RETRY or GIVE_UP."""

    def __init__(self, concurrency: int, own_server: bool = False) -> None:
        self.throttle = Throttle(concurrency)
        self._own_server = own_server  # with no proxy in between, and down only if it has died
        self.starved = ""  # the "busy" that calls have met for long, with none passing
        # The latest time at which:
        self._succeeded_at = -math.inf
        self._failed_at = -math.inf
        self._newly_over_quota_at = -math.inf  # a call was sent that met the quota for its first
        self._short_of_quota_at = -math.inf  # the server proved busy for more than one request
        self._singled_out_at = -math.inf  # it was busy for one call, and took another just then

    def succeeded(self, call: RetryState, now: float) -> None:
        self.throttle.succeeded()
        self.starved, self._succeeded_at = "", now
        if call.over_quota_since is not None:
            self._short_of_quota_at = now

    def failed(
        self, call: RetryState, error: UpstreamError, sent_at: float, now: float
    ) -> Decision:
        if error.is_refusal:
            return Decision(Action.GIVE_UP if error.exceeds_context else Action.PROBE)
        overflow = error.status >= 500 and error.exceeds_context  # of KV memory that calls share
        if error.status and (overflow or self._failed_at > sent_at):  # it did not fail alone
            self.throttle.refused(now, 0, costly=overflow)
        self._failed_at = now
        if not error.is_busy:
            return Decision(Action.AWAIT_SERVER)
        if error.is_over_quota and call.over_quota_since is None:
            call.over_quota_since = sent_at
            self._newly_over_quota_at = max(self._newly_over_quota_at, sent_at)
        first = not (call.failures or call.excused)
        wary = now < self._singled_out_at + _WARY_SECONDS
        if first and not wary and 0 < error.retry_after <= _SHORT_PAUSE:
            return self._slow_down(call, error, now)
        return Decision(Action.PROBE)

    def probed(
        self, call: RetryState, error: UpstreamError, met: list[UpstreamError], now: float
    ) -> Decision:
        """`met` is what the tiny call met: nothing, if it passed."""
        if error.is_refusal:  # the request's, unless a call with nothing wrong is refused alike
            refusals = [each for each in met if each.is_refusal]
            if not met or (refusals and not any(map(error.is_like, refusals))):
                return Decision(Action.GIVE_UP)
            self.throttle.refused(now, met[0].retry_after)
            return Decision(Action.AWAIT_SERVER)
        if met:
            self._short_of_quota_at = now
            return self._slow_down(call, error, now)
        self._singled_out_at = now
        return self._count_failure(call, error, now)

    def server_works(
        self, call: RetryState, error: UpstreamError, was_down: bool, now: float
    ) -> Decision:
        """Unless it `was_down`, it worked at the first look."""
        if error.is_refusal or error.is_busy:  # already found to be meant for every call
            return Decision(Action.RETRY)
        cut_off = error.is_cut_off or self._own_server
        if was_down and not (call.alone and cut_off):
            call.outages += cut_off
            return Decision(Action.RETRY)
        if was_down and self._own_server:
            call.crashes += 1
            if call.crashes >= _OWN_CRASHES:
                return Decision(Action.GIVE_UP)
        return self._count_failure(call, error, now)

    def _slow_down(self, call: RetryState, error: UpstreamError, now: float) -> Decision:
        """The server is busy for every call, so all of them wait and none loses a try."""
        call.excused = True
        self.throttle.refused(now, error.retry_after)
        if self.throttle.refusals >= TRIES:
            self._starve(error)
        if error.status == 429:
            return Decision(Action.RETRY)
        return Decision(Action.AWAIT_SERVER, error.retry_after)

    def _count_failure(self, call: RetryState, error: UpstreamError, now: float) -> Decision:
        """The server works, and fails this call."""
        if error.is_over_quota:
            certain = self._never_fits_quota(call, now, renews=error.status == 429)
        else:
            certain = call.alone or error.is_timeout
        call.failures += 1
        # A call that hangs is not tried alone: all others would wait for its timeout.
        call.crowded = not (error.is_over_quota or error.is_timeout)
        no_route = error.lacks_route and not error.lacks_model
        if no_route or (certain and call.failures >= TRIES):
            self.starved = ""
            return Decision(Action.GIVE_UP)
        if error.is_over_quota and call.failures >= TRIES and self._none_fits_quota:
            self._starve(error)
        return Decision(Action.RETRY, backoff(call.failures, error.retry_after))

    def _never_fits_quota(self, call: RetryState, now: float, renews: bool) -> bool:
        """A tiny call that passes proves little: the quota may suffice for it and for no other.

        A rate limit `renews` by itself. Credit does not, so time tells nothing about that.
        """
        since = call.over_quota_since or 0.0
        others_pass = not self._none_fits_quota and self._short_of_quota_at < since
        return others_pass or (renews and now - since > _RATE_WINDOW)

    @property
    def _none_fits_quota(self) -> bool:
        return self._succeeded_at <= self._newly_over_quota_at

    def _starve(self, error: UpstreamError) -> None:
        if not self.starved:
            logger.warning("the upstream server keeps answering %s; check its quota", error)
        self.starved = str(error)

"""When a buffer of waiting requests is cut into blocks."""

from dataclasses import dataclass

BUFFER_BYTES = 64 << 20  # a buffer of huge requests is full early
QUIET_SECONDS = 0.0003  # a burst that pauses for this long is taken to be over


@dataclass(frozen=True, slots=True)
class Fill:
    requests: int
    bytes: int
    opened_at: float
    last_arrival_at: float


@dataclass(frozen=True, slots=True)
class SealPolicy:
    window: float
    buffer_size: int

    def is_due(self, fill: Fill, now: float, worker_is_idle: bool, more_wait: bool = False) -> bool:
        if fill.requests >= self.buffer_size or fill.bytes >= BUFFER_BYTES:
            return True
        if more_wait:  # the window bounds waiting for requests, not reading those that are there
            return False
        lull = fill.requests == 1 or now - fill.last_arrival_at >= QUIET_SECONDS
        return now - fill.opened_at >= self.window or (worker_is_idle and lull)

    def pause(self, fill: Fill, now: float) -> float:
        """How long to sleep before looking again. Redis's own timeouts are too coarse for this."""
        quiet = now - fill.last_arrival_at
        pause = QUIET_SECONDS - quiet if quiet < QUIET_SECONDS else min(quiet, 0.005)
        return max(0.0, min(pause, fill.opened_at + self.window - now))

"""A job's record. Each of its parts has one kind of writer, so none overwrites another."""

from typing import Any, Literal

import msgspec

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.fields import FIELDS, Priority
from blockq.protocol.values import mended

FORMAT = 1
DEFAULT_TENANT: str = FIELDS["tenant"].default
MOST_FAILURES = 5
SILENT_SECONDS = 10  # after which an attached job's process counts as gone

Kind = Literal["kept", "batch", "run", "table", "map"]
Outcome = Literal["done", "failed", "cancelled"]
State = Literal["running", "paused", "done", "failed", "cancelled"]

ATTACHED: tuple[Kind, ...] = ("run", "table", "map")  # their caller drives them, and no runner

_TEXT_LENGTH = 300


class Heading(msgspec.Struct, frozen=True, kw_only=True):
    """What a job is. It is written once."""

    format: int = FORMAT
    id: str  # ids of one kind rise with time
    kind: Kind
    tenant: str
    name: str
    priority: Priority = "bulk"  # of its rows, until the controls have one
    process: str = ""  # HOST:PID, if it is attached


class Controls(msgspec.Struct, frozen=True, kw_only=True):
    """What has been asked of a job, by anyone. Its driver obeys within a turn or two."""

    paused: bool = False
    why_paused: str = ""  # empty if a person did it
    cancelled: bool = False
    priority: Priority | None = None
    deadline: float | None = None  # in seconds since 1970


class RowFailure(msgspec.Struct, frozen=True):
    row: str  # such as "line 7"
    error_code: str
    error: str

    @classmethod
    def of(cls, row: str, error_code: str | None, error: str | None) -> "RowFailure":
        return cls(clipped(row), error_code or "", clipped(error or ""))


class StepCount(msgspec.Struct, frozen=True, kw_only=True):
    column: str
    done: int = 0
    failed: int = 0
    skipped: int = 0
    answers: dict[str, Any] = {}  # their counts, and how they compare with the right ones


class Progress(msgspec.Struct, kw_only=True):
    """What a job's driver says of it. A row that a cancel has cost is neither done nor failed."""

    rows: int = 0  # 0 while they are not counted
    done: int = 0
    failed: int = 0
    resumed: int = 0  # of those two, the rows that this driver asked no model about
    steps: list[StepCount] = []
    failures: list[RowFailure] = []  # the first MOST_FAILURES
    prompt_tokens: int = 0
    completion_tokens: int = 0
    note: str = ""  # what it waits for, or is busy with, or why it has ended
    stuck: bool = False  # whether somebody must mend what the note names

    # A `Listing` fills these in.
    unsent: dict[str, int] | None = None  # requests by partition; None if no row is on its way
    rate: float = 0.0  # rows a second, lately
    rows_ahead: int = 0  # of the jobs that go first. The rate is then theirs

    @property
    def rows_left(self) -> int:
        return max(self.rows - self.done - self.failed, 0)

    @property
    def outcome(self) -> Outcome:
        """Of a job that has run to its end."""
        return "failed" if self.failed and not self.done else "done"


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Times are in seconds since 1970, by Redis's clock."""

    heading: Heading
    controls: Controls
    progress: Progress
    outcome: Outcome | None  # None until its driver has ended it
    created_at: float
    seen_at: float  # when its driver last reported, or else when it was made
    read_at: float

    @property
    def id(self) -> str:
        return self.heading.id

    @property
    def is_attached(self) -> bool:
        return self.heading.kind in ATTACHED

    @property
    def is_orphaned(self) -> bool:
        """Whether its process has died or is frozen."""
        silent = self.read_at - self.seen_at > SILENT_SECONDS
        return self.is_attached and not self.outcome and silent

    @property
    def ended(self) -> bool:
        """A job that is cancelled ends once its driver has taken its rows out of the queue."""
        return bool(self.outcome) or self.is_orphaned

    @property
    def priority(self) -> Priority:
        return self.controls.priority or self.heading.priority

    @property
    def unsent(self) -> dict[str, int]:
        """The requests that it is going to send, by partition."""
        if self.state != "running":
            return {}
        unsent = self.progress.unsent
        return {DEFAULT_PARTITION: self.progress.rows_left} if unsent is None else unsent

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome
        if self.controls.cancelled:
            return "cancelled"
        if self.is_orphaned:
            return "failed"
        return "paused" if self.controls.paused else "running"


def clipped(text: str) -> str:
    """Short, and with no half of a surrogate pair, which JSON's encoder would refuse."""
    short = text if len(text) <= _TEXT_LENGTH else f"{text[:_TEXT_LENGTH]}..."
    return mended(short)

"""A batch's record. It holds all that is needed to go on with the batch."""

import time
from typing import Any, Literal, NamedTuple

import msgspec

from blockq.store import leases
from blockq.store.batch_api import catalog
from blockq.store.batch_api.files import ID_PREFIX, File
from blockq.store.batch_api.migrations import BATCH_FORMAT
from blockq.store.batch_api.transaction import LEAST_BYTES, LONGEST_SECONDS, Charge, Quota
from blockq.store.jobs.record import RowFailure

BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]

BATCH, BATCH_PREFIX = "batch", "batch_"  # its kind of job, and the start of its id

# What a line takes, of an answer of a few words or of an error. So a row always has room to fail.
_LINE_BYTES = 512
_VALIDATING_BYTES = 4 << 20  # a job of this size needs the memory that any validation does
_USUAL_DIMENSIONS = 384  # of a small model, until a first vector has shown this one's
_ENDED_BYTES = 1024  # that the list of jobs and the indexes take for a batch


class Output(msgspec.Struct):
    """A file that the batch writes. It is published when the batch ends."""

    file_id: str = msgspec.field(default_factory=lambda: catalog.new_id(ID_PREFIX))
    rows: int = 0
    size: int = 0
    chunks: int = 0


class Expansion(NamedTuple):
    """The bytes that rows will write at the least, beyond those of an ordinary line."""

    fixed: int = 0
    per_dimension: int = 0  # of the model, for the vectors whose rows do not say their length

    def size(self, dimensions: int) -> int:
        return self.fixed + self.per_dimension * (dimensions or _USUAL_DIMENSIONS)


class Batch(msgspec.Struct, kw_only=True):
    format: int = BATCH_FORMAT
    revision: int = 0
    id: str
    tenant: str
    endpoint: str
    input: File
    completion_window: str
    created_at: int
    expires_at: int
    output_seconds: int = catalog.KEEP_SECONDS
    metadata: dict[str, str] | None = None
    defaults: dict[str, Any] = {}  # request fields that a row may override
    forced: dict[str, Any] = {}  # and those that it may not
    quota: Quota | None = None  # its tenant's

    status: BatchStatus = "validating"
    times: dict[str, int] = {}  # when each status was reached
    errors: list[dict[str, Any]] = []
    provenance: dict[str, Any] = {}  # what was run, once it is validated
    model: str | None = None
    total: int = 0
    completed: int = 0  # these two count the rows that have a line, in a file or held back
    failed: int = 0
    cancelled: int = 0  # of the failed ones
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    in_flight: int = 0  # requests, when it was last saved
    failures: list[RowFailure] = []  # the first few
    cut_short: bool = False  # whether a cancel, the window's end or the quota has cost it a row
    has_lists: bool = False  # whether a row embeds several texts
    longest: int = 0  # the bytes of its longest row, or of what one expands to
    expansion: Expansion = Expansion()
    dimensions: int = 0  # of its model's vectors, once one has come
    line_bytes: int = 0  # in its files or held back
    reserved: int = 0  # for those and the lines to come
    output: Output = msgspec.field(default_factory=Output)
    error_output: Output = msgspec.field(default_factory=Output)

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def finished(self) -> int:
        return self.completed + self.failed

    @property
    def rows_in_files(self) -> int:
        return self.output.rows + self.error_output.rows

    def needed_bytes(self, next_line: int | None = None) -> int:
        """What its files will take at the least. A line to come counts as no less than its row."""
        each = max(_LINE_BYTES, self.input.size // max(self.total, 1))
        lines = self.line_bytes + (self.total - self.finished) * each
        lines += 0 if next_line is None else next_line - each
        return max(lines, self.expansion.size(self.dimensions))

    @property
    def charge(self) -> Charge:
        if self.ended:
            size = len(msgspec.json.encode(self)) + _ENDED_BYTES
            return Charge(self.id, size, catalog.KEEP_SECONDS)
        size = max(self.reserved, self.line_bytes, self.input.size, LEAST_BYTES)
        return Charge(self.id, size, LONGEST_SECONDS)

    @property
    def offer(self) -> leases.Offer:
        """Until it is validated it takes a small place, and so does not wait for large jobs."""
        whole = max(self.input.size, self.reserved)
        size = whole if self.total else min(whole, _VALIDATING_BYTES)
        return leases.Offer(BATCH, self.id, self.tenant, size, self.longest)

    def enter(self, status: BatchStatus) -> None:
        self.status = status
        self.times[status] = int(time.time())

    def request_id(self, row: int) -> str:
        return f"{self.id}-{row + 1}"

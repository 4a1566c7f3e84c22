"""What was run: the record that each job and each output keeps."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self

import msgspec

from blockq.producer.tables.cells import json_value, to_json
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.records import Reader, Record
from blockq.producer.tables.read.source import Source
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import with_role
from blockq.protocol.result import Result
from blockq.protocol.values import mended

FORMAT = 1
PARQUET_KEY = b"blockq"

_TRIAL_BYTES = 256 << 20
# They change no answer, and a webhook's URL or a salt may be a secret.
_LEFT_OUT = frozenset({*with_role("delivery"), *with_role("address"), *with_role("storage")})
_OF_THE_COLUMNS = ("column", "spread", "details", "gold")


class InputUsed(msgspec.Struct, frozen=True, omit_defaults=True):
    """`sha256` is that of the files' bytes. Where rows stand in for them, it is `rows_sha256`."""

    name: str
    rows: int
    sha256: str = ""
    rows_sha256: str = ""

    @classmethod
    def of(cls, source: Input, rows: Rows) -> Self:
        """A trial of a few rows does not wait for the hash of a huge input."""
        if rows.recipe.limit and rows.count >= rows.recipe.limit:
            size = sum(file.path.stat().st_size for file in source.files if file.path)
            if size > _TRIAL_BYTES:
                return cls.of_records(source.name, rows.count, rows.records())
        return cls.of_files(source.name, rows.count, source.files)

    @classmethod
    def of_files(cls, name: str, rows: int, files: Sequence[Source]) -> Self:
        """Several files have the hash of their hashes, a line each."""
        each = [file.content_digest().hex() for file in files]
        lines = "".join(f"{one}\n" for one in each).encode()
        return cls(mended(name), rows, hashlib.sha256(lines).hexdigest() if each[1:] else each[0])

    @classmethod
    def of_records(cls, name: str, rows: int, records: Iterable[Record]) -> Self:
        hashed = HashedRecords(lambda: records)
        deque(hashed(), maxlen=0)
        return cls(mended(name), rows, rows_sha256=hashed.sha256)


class HashedRecords:
    """A reader that hashes the records which are taken from it the first time."""

    def __init__(self, read: Reader) -> None:
        self._read, self._content, self._begun = read, hashlib.sha256(), False

    def __call__(self) -> Iterator[Record]:
        begun, self._begun = self._begun, True
        return iter(self._read()) if begun else map(self._add, self._read())

    @property
    def sha256(self) -> str:
        return self._content.hexdigest()

    def _add(self, record: Record) -> Record:
        try:
            self._content.update(_encode_cells(record.values))
        except (UnicodeError, TypeError, RecursionError):  # such a row fails
            self._content.update(record.place.encode(errors="replace"))
        return record


class ModelUsed(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    identity: str  # a hash of its files, and of the adapter's
    revision: str = ""
    adapter: str = ""
    precision: str = ""

    @classmethod
    def served(cls, catalog: Catalog, identity: str) -> Self | None:
        for model in catalog.models.values():
            for name in model.names:
                if model.identities.get(name) == identity:
                    adapter = "" if name == model.name else name
                    return cls(model.name, identity, model.revision, adapter, model.precision)
        return None


class Provenance(msgspec.Struct, kw_only=True):
    """Tokens are those of all answers, also of the ones that an earlier run has made."""

    format: int = FORMAT
    blockq: str
    input: InputUsed
    steps: list[dict[str, Any]]
    models: list[ModelUsed] = []
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    started_at: str = ""
    finished_at: str = ""  # empty until every row has its result

    @classmethod
    def of(cls, source: InputUsed, steps: Iterable[Mapping[str, Any]]) -> Self:
        """Each step is its options and its request fields, by name."""
        described = [_described(step) for step in steps]
        return cls(blockq=_version(), input=source, steps=described, started_at=_now())

    @classmethod
    def read(cls, stored: bytes | Mapping[str, Any]) -> Self:
        """From `to_json` or `to_dict`."""
        try:
            plain = msgspec.json.decode(stored) if isinstance(stored, bytes) else stored
            if (version := plain["format"]) > FORMAT:
                raise SetupError(
                    f"the record of what was run has format {version}, newer than {FORMAT}: "
                    "upgrade blockq"
                )
            return msgspec.convert(plain, cls)
        except (msgspec.DecodeError, LookupError, TypeError) as error:
            raise SetupError(f"the record of what was run is damaged: {error}") from None

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(self.to_json(), type=dict[str, Any])

    def count(self, results: Iterable[Result], catalog: Catalog) -> None:
        """Add these results' tokens, and the models that made them."""
        identities = set()
        for result in results:
            self.prompt_tokens += result.prompt_tokens
            self.cached_tokens += result.cached_tokens
            self.completion_tokens += result.completion_tokens
            identities.add(result.identity)
        for identity in filter(None, identities - {model.identity for model in self.models}):
            self.models += filter(None, [ModelUsed.served(catalog, identity)])
        self.models.sort(key=lambda model: (model.name, model.adapter))

    def finish(self) -> None:
        self.finished_at = _now()

    def asks_the_same(self, other: Self) -> bool:
        """Whatever the columns are called, or compared with."""
        one, another = ([_asked(step) for step in each.steps] for each in (self, other))
        return one == another


def _asked(step: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in step.items() if name not in _OF_THE_COLUMNS}


def _described(step: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in step.items() if value is not None}
    return {name: _plain(value) for name, value in kept.items() if name not in _LEFT_OUT}


def _plain(value: Any) -> Any:
    """As it comes back from JSON. A class or a function is known by its name."""
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    return mended(value) if isinstance(value, str) else msgspec.json.decode(to_json(value))


def _cell(value: Any) -> Any:
    """A picture's text would hold its address in memory."""
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return json_value(value)


_encode_cells = msgspec.json.Encoder(enc_hook=_cell).encode


@cache
def _version() -> str:
    try:
        return version("blockq")
    except PackageNotFoundError:  # only its sources are here, as Ray's `py_modules` sends them
        return "unknown"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

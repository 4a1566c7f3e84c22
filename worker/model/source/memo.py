"""What a start found out at some cost, kept on disk for the next one.

Nothing depends on it: a memo that is absent, damaged or cannot be written only costs that time.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from blockq.protocol.codec import digest
from blockq.settings.folders import state_dir

FORMAT = 1


class _Stored(msgspec.Struct):
    format: int
    value: str
    seal: str  # the digest of the stamp and the value


class Memo:
    """One text about a `subject`. The `stamp` holds all else on which that text depends."""

    def __init__(self, kind: str, subject: str, stamp: str) -> None:
        self._path = Path(state_dir(), kind, digest(os.fsencode(subject)))
        self._stamp = stamp

    def read(self) -> str | None:
        with suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            if stored.format == FORMAT and stored.seal == self._seal(stored.value):
                return stored.value
        return None

    def write(self, value: str) -> None:
        """In place: what is torn, or mixed by two writers, does not match its seal."""
        with suppress(OSError):
            state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(_Stored(FORMAT, value, self._seal(value))))

    def _seal(self, value: str) -> str:
        return digest(os.fsencode(f"{self._stamp}\0{value}"))

"""Limits on what a file may expand to. docs/files.md lists them for users."""

from blockq.protocol.errors import SetupError

DECODING_BYTES = 256 << 20  # that a library may take for a small file
VALUE_BYTES = 16  # what a value counts as beside its text: in memory even a null takes room
COLUMNS = 65_536  # four times as many as a sheet has
_ROW_BYTES = 64 << 20
_FREE_BYTES = 1 << 30
_RATIO = 5000  # gzip reaches 1,000, and a long document in each of its hundred questions' rows 500


class Expansion:
    """Counts what a file's rows hold, where its format can store one value for many cells."""

    def __init__(self, name: str, saved_bytes: int) -> None:
        self._name, self._saved_bytes = name, saved_bytes
        self.row_bytes = max(_ROW_BYTES, saved_bytes)  # the most that one row may hold
        self._left = self.most = max(_FREE_BYTES, _RATIO * saved_bytes)

    @property
    def refusal(self) -> str:
        """It goes on from the name of the file, or of a sheet."""
        return (
            f"repeats its values so often that {self._saved_bytes:,} bytes expand past the limit "
            f"of {mebibytes(self.most)} for a file of that size. Put a text that all rows share "
            "into --template, or take fewer rows with --limit"
        )

    def add(self, size: float) -> None:
        self._left -= int(size)
        if self._left < 0:
            raise SetupError(f"{self._name} {self.refusal}")


def check_width(name: str, columns: int) -> None:
    if columns > COLUMNS:
        raise SetupError(f"{name} has {columns:,} columns, over the limit of {COLUMNS:,}")


def mebibytes(size: float) -> str:
    return f"{size / (1 << 20):,.0f} MiB"

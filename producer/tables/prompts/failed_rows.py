"""An earlier run's output as the next one's input, in formats that cannot tell null from empty."""

from collections.abc import Mapping
from typing import Any

from blockq.protocol.errors import Code

_CODES = tuple(Code)
_FAILURES = ("error", "cancelled", "expired")


def without_failed_answers(cells: Mapping[str, Any]) -> dict[str, Any]:
    """With null in the empty cells that stand for the answer of a row that has failed.

    Those lie between a status and its `error_code`, as `run` writes them, or between a column
    and its `COLUMN_error`, as `table` does.
    """
    found = dict(cells)
    if "" not in found.values():
        return found
    names = list(cells)
    for end, name in enumerate(names):
        if name.endswith("error_code") and cells[name] in _CODES:
            starts = [n for n in names[:end] if n.endswith("status") and cells[n] in _FAILURES]
        elif name.endswith("_error") and cells[name] != "":
            starts = [n for n in names[:end] if n == name.removesuffix("_error") and cells[n] == ""]
        else:
            continue
        for answer in names[names.index(starts[-1]) : end] if starts else ():
            if cells[answer] == "":
                found[answer] = None
    return found

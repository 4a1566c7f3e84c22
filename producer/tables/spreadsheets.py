"""What blockq does so that a spreadsheet takes an output safely and whole, and how to undo it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from blockq.protocol.errors import Code

_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"  # also as wide characters
# With an apostrophe before it too, or that one could not be told from ours.
_LIKE_FORMULA = re.compile(rf"'*+(?:[\t\r]|\s*+{_SIGN})")
_NEGATIVE = re.compile(r"-\d+([.,]\d+)?")
_RUNNABLE = re.compile(
    rf"""
    ^\s*+(?:[=\uff1d] | [+\-\uff0b\uff0d]++[^\W\d])  # a formula, or a name after a sign
    | [^\W\d][\d.]*+[(\uff08]  # a function
    | (?:{_SIGN}|[*/^&<>(,;])\s*+[^\W\d][\w.]*+\s++[(\uff08]  # one with a space after its name
    | \| | ![\w$'] | '\#  # another program, sheet or file
    | [-+*/^&(]\s*+\$?[A-Za-z]{{1,3}}\$?\d++\b  # a cell
    | [\d)"]\s*+[+*^&]\s*+[\d("]  # a sum; the minus and the slash of a phone number are none
    """,
    re.VERBOSE,
)
_CONTINUED = re.compile(r"(.+) \(continued \d+\)", re.DOTALL)
_CODES = tuple(Code)
_FAILURES = ("error", "cancelled", "expired")


def guard(text: str) -> str:
    """For a model's text in a CSV file: an apostrophe before all that starts like a formula."""
    return "'" + text if _LIKE_FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def guard_if_runnable(text: str) -> str:
    """For a cell of the input, which may be a phone number, a handle or `-5 kg`."""
    runnable = _LIKE_FORMULA.match(text) and (text[0] == "'" or _RUNNABLE.search(text))
    return "'" + text if runnable else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _LIKE_FORMULA.match(text) else text


def is_output(names: Collection[str]) -> bool:
    """Whether a table with these columns is one that blockq has written."""
    return all(any(name.endswith(end) for name in names) for end in ("status", "error_code"))


def continuation(name: str, number: int) -> str:
    """The name of a column that takes what is too long for a workbook's cell."""
    return f"{name} (continued {number})"


def continued(name: str) -> str | None:
    """The column that one of this name continues, if any."""
    found = _CONTINUED.fullmatch(name)
    return found[1] if found else None


def without_failed_answers(cells: Mapping[str, Any]) -> dict[str, Any]:
    """With null in the empty cells that stand for the answer of a row that has failed.

    A spreadsheet cannot tell null from empty. Those cells lie between a status and its
    `error_code`, as `run` writes them, or between a column and its `COLUMN_error`, as `table` does.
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

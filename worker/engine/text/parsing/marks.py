"""Finds marks, such as `</think>`, in text that arrives in pieces."""

from collections.abc import Iterable


def first_mark(text: str, marks: Iterable[str], start: int = 0) -> tuple[int, str] | None:
    """The place of the earliest, and which it is."""
    found = None
    end = len(text)
    for mark in marks:
        if (at := text.find(mark, start, end + len(mark))) >= 0:
            found, end = (at, mark), at - 1
    return found


def undecided_from(text: str, marks: Iterable[str]) -> int:
    """Where the end of `text` starts to look like the start of a mark; else its length."""
    end = len(text)
    for mark in marks:
        at = text.find(mark[0], max(len(text) - len(mark) + 1, 0), end)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, end)
        if at >= 0:
            end = at
    return end

"""Learns a format from the calls that a template writes, if their arguments are JSON."""

import json
import re
from collections.abc import Sequence
from functools import partial

from blockq.protocol.chat import Tool
from blockq.worker.engine.text.parsing.formats import Call, CallFormat, CallHead
from blockq.worker.engine.text.parsing.values import JSON, refuse

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNIT = re.compile(rf"{TAG}|\w+|\s+|.", re.DOTALL)
_NAME = r"(?P<name>[\w.:/-]+)"


def units(text: str) -> list[str]:
    """Its tags, words and signs. Two texts are compared by these, so that no tag is cut."""
    return _UNIT.findall(text)


def learned_format(written: str, calls: Sequence[Call]) -> CallFormat | None:
    """From the text of one or two `calls`, which has nothing around it."""
    gaps, at = [], 0
    try:
        for name, arguments in calls:
            named = written.index(name, at)
            key = written.index(json.dumps(next(iter(arguments))), named)
            start = written.rindex("{", named, key)
            gaps += [written[at:named], written[named + len(name) : start]]
            at = JSON.raw_decode(written, start)[1]
    except ValueError:
        return None
    before, after, end = gaps[0].lstrip(), gaps[1], written[at:].rstrip()
    if not (opening := re.match(rf'{TAG}|[^\s\d"{{\[]+', before)):
        return None
    closings = tuple(unit for unit in units(end)[-1:] if re.fullmatch(TAG, unit))
    first, later = (_pattern(gap) for gap in (before, gaps[-2]))
    start_of_call = rf"(?:^{first}|{later})\s*"
    heads = (CallHead(f"{start_of_call}NAME{_pattern(after)}"),)
    parse = partial(_parse, f"{start_of_call}{_NAME}{_pattern(after)}\\s*", _pattern(end))
    return CallFormat((opening[0],), closings, parse, heads, inner=(*gaps, end))


def _pattern(gap: str) -> str:
    """White space is free, and so are the numbers and ids of calls."""
    kept = (r"[\w-]+" if each.isdigit() else re.escape(each) for each in units(gap) if each.strip())
    pattern = "".join(rf"\s*{each}" for each in kept) or r"\s*"
    return pattern.replace("NAME", "NAM[E]")  # in a head, that word stands for the tool


def _parse(head: str, end: str, span: str, _: Sequence[Tool]) -> list[Call]:
    calls, at = [], 0
    while found := re.compile(head).match(span, at):
        arguments, at = JSON.raw_decode(span, found.end())
        calls.append((found["name"], arguments))
    rest = span[at:].rstrip()
    return calls if calls and (not rest or re.fullmatch(end, rest)) else refuse(rest)

"""From a field's declaration to its costliest values: at each of its limits, and just past it."""

from typing import NamedTuple

import msgspec

from blockq.protocol import limits
from blockq.protocol.fields import FIELDS, INPUTS

TURN = {"role": "user", "content": "a"}
_ROOM = 1024  # for the rest of a request, beside a text that may fill it


def tool(number, **more):
    return {"type": "function", "function": {"name": f"f{number}", **more}}


# A declaration does not say what a valid item is. Others are texts, and a map's values are 1.
_ITEMS = {
    "messages": lambda _: TURN,
    "prompt_token_ids": lambda number: number,
    "embed": lambda number: number,
    "tools": tool,
}
# Nor where a value has room for filling.
_AROUND = {
    "tools": lambda filling: [tool(0, parameters=filling)],
    "tool_choice": lambda filling: tool(0) | filling,
    "labels": lambda filling: [filling["a"]],
    "webhook": lambda text: "http://localhost/" + text[len("http://localhost/") :],
}
_NEEDED = {"tools": [tool(0)], "labels": ["a"]}


class Edge(NamedTuple):
    field: str
    measure: str
    limit: int

    def __str__(self):
        return f"{self.field}-{self.measure}"

    def request(self, past=False):
        """Its fields."""
        field, size = FIELDS[self.field], self.limit + past
        if self.limit == limits.REQUEST_BYTES and not past:
            size -= _ROOM
        inputs = dict.fromkeys(INPUTS[field.kinds[0]], "a")
        if "generate" in field.kinds:
            inputs = {} if field.role == "input" else {"messages": [TURN]}
        needed = {field.needs: _NEEDED[field.needs]} if field.needs else {}
        return inputs | needed | {field.name: _MAKERS[self.measure](field, size)}


def edges(field):
    """Empty for a field that has no bound, and for one that only has a few values."""
    found = {
        "value": field.bounds.le,
        "length": field.bounds.max_length,
        "items": field.most_items,
        "bytes": limits.NAME_BYTES if field.is_name else field.most_bytes,
    }
    return [Edge(field.name, measure, limit) for measure, limit in found.items() if limit]


def unbounded(fields):
    return [one.name for one in fields if not (edges(one) or one.choices or one.type is bool)]


def _of_items(field, count):
    if field.type is dict:
        return dict.fromkeys(map(str, range(count)), 1)
    return list(map(_ITEMS.get(field.name, str), range(count)))


def _of_length(field, length):
    if field.type is not str:
        return _of_items(field, length)
    return _AROUND.get(field.name, str)("😀" * length)


def _of_bytes(field, size):
    """One wide character makes all of a text wide, and an empty list is the dearest of values."""
    if field.type is str and not field.json_if:
        return "😀".ljust(size - 3, "a")
    around = _AROUND.get(field.name, dict)
    lists = [[]] * min(size // 4, limits.VALUES // 10)
    missing = size - len(msgspec.json.encode(around({"a": "", "b": lists})))
    return around({"a": "a" * missing, "b": lists})


_MAKERS = {"value": lambda _, n: n, "length": _of_length, "items": _of_items, "bytes": _of_bytes}

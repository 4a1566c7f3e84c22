"""Turns a function's declaration into a call of the Lua script that has its name.

So neither side counts positions. In Lua each parameter is a variable of the same name, a
NamedTuple is a table with the same fields, and a list is a list. In the script's reply, a field
that is left out is empty, zero or false.

A parameter `partition`, right after the Link, chooses whose keys the script gets, and is PARTITION
in Lua. Without one it gets the default partition's, to which all that is in an inbox counts.
"""

import hashlib
import inspect
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.resources import files
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from redis.exceptions import NoScriptError

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.keys import FIXED, Keys
from blockq.store.link import Link

F = TypeVar("F", bound=Callable[..., Any])

Id = Annotated[str, "a request's id; the script may use its result key"]
Key = Annotated[str, "a key that the script uses"]

_LUA = files(__package__) / "lua"
_NAMES = ", ".join(f'["{name}"] = KEYS[{index}]' for index, name in enumerate(FIXED, 1))
_CONSTANTS = f"local K, FIXED, DEFAULT = {{{_NAMES}}}, {len(FIXED)}, {DEFAULT_PARTITION!r}\n"
_SHARED = _CONSTANTS + "".join(
    (_LUA / "shared" / f"{name}.lua").read_text()
    for name in ("calls", "records", "charges", "moves")
)


def script(declared: F) -> F:
    """The first parameter is the Link."""
    signature = inspect.signature(declared)
    partitioned = "partition" in signature.parameters
    parameters = list(signature.parameters.values())[2 if partitioned else 1 :]
    given, reply = (
        {p.name: _wire(p.annotation) for p in parameters},
        _wire(signature.return_annotation),
    )
    body = (_LUA / f"{declared.__name__.lstrip('_')}.lua").read_text()
    source = (
        f"{_SHARED}\nlocal function main({', '.join(given)})\n{body}\nend\n"
        f"local value = main({', '.join(wire.read for wire in given.values())})\n"
        f"write_counters()\nreturn {reply.write.replace('$', 'value')}"
    )
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()

    @wraps(declared)
    def run(link: Link, *values: Any, **named: Any) -> Any:
        partition, values = (values[0], values[1:]) if partitioned else (DEFAULT_PARTITION, values)
        rest = (named.get(each.name, each.default) for each in parameters[len(values) :])
        call = _ScriptCall(link.keys, [*link.keys.fixed(partition)], [partition])
        for wire, value in zip(given.values(), (*values, *rest), strict=True):
            wire.pack(value, call)
        tail = (len(call.keys), *call.keys, *call.arguments)
        try:
            return reply.unpack(link.call("EVALSHA", sha, *tail))
        except NoScriptError:
            return reply.unpack(link.call("EVAL", source, *tail))

    return cast(F, run)


class _ScriptCall(NamedTuple):
    names: Keys
    keys: list[Any]
    arguments: list[Any]


class _Wire(NamedTuple):
    """How values of one type travel: from Python to Lua, and back. `$` stands for the value."""

    pack: Callable[[Any, _ScriptCall], object]
    read: str
    write: str
    unpack: Callable[[Any], Any]


def _pack_id(value: str, call: _ScriptCall) -> None:
    call.arguments.append(value)
    call.keys.append(call.names.out(value))


_TEXT = _Wire(
    lambda value, call: call.arguments.append(value), "read_text()", "($ or '')", bytes.decode
)
_NUMBER = _Wire(_TEXT.pack, "read_number()", "whole($ or 0)", int)
_WIRES: dict[Any, _Wire] = {
    None: _Wire(lambda *_: None, "", "0", lambda _: None),
    str: _TEXT,
    bytes: _TEXT._replace(unpack=bytes),
    Id: _TEXT._replace(pack=_pack_id, read="read_id()"),
    Key: _TEXT._replace(pack=lambda value, call: call.keys.append(value), read="read_key()"),
    int: _NUMBER,
    bool: _Wire(
        lambda value, call: call.arguments.append(int(value)),
        "(read_number() == 1)",
        "($ and 1 or 0)",
        bool,
    ),
    Priority: _NUMBER._replace(
        pack=lambda value, call: call.arguments.append(PRIORITIES.index(value) + 1),
        unpack=lambda raw: PRIORITIES[int(raw) - 1],
    ),
    # The fields of a stream entry, or a command's arguments: a few, passed through as they are.
    list[Any]: _Wire(
        lambda values, call: call.arguments.extend((len(values), *values)),
        "read_texts()",
        "($ or {})",
        list,
    ),
}


def _wire(kind: Any) -> _Wire:
    if kind in _WIRES:
        return _WIRES[kind]
    if get_origin(kind) in (list, Sequence):
        return _list_wire(_wire(get_args(kind)[0]))
    return _record_wire(kind) if hasattr(kind, "_fields") else _TEXT  # a Literal of words


def _list_wire(item: _Wire) -> _Wire:
    def pack(values: list[Any], call: _ScriptCall) -> None:
        call.arguments.append(len(values))
        for value in values:
            item.pack(value, call)

    return _Wire(
        pack,
        f"read_list(function() return {item.read} end)",
        f"write_list($, function(item) return {item.write.replace('$', 'item')} end)",
        lambda raw: list(map(item.unpack, raw)),
    )


def _record_wire(kind: Any) -> _Wire:
    fields = {name: _wire(each) for name, each in kind.__annotations__.items()}
    packers, unpackers = [w.pack for w in fields.values()], [w.unpack for w in fields.values()]

    def pack(record: tuple[Any, ...], call: _ScriptCall) -> None:
        for pack_field, value in zip(packers, record):  # noqa: B905
            if pack_field is _TEXT.pack:  # most are, and a call costs more than the rest
                call.arguments.append(value)
            else:
                pack_field(value, call)

    return _Wire(
        pack,
        "{" + ", ".join(f"{name} = {wire.read}" for name, wire in fields.items()) + "}",
        "{"
        + ", ".join(wire.write.replace("$", f"$.{name}") for name, wire in fields.items())
        + "}",
        lambda raw: kind._make(map(operator.call, unpackers, raw)),
    )

"""Turns a function's declaration into a call of the Lua script that has its name.

So neither side counts positions. In Lua each parameter is a variable of the same name, a
NamedTuple or a Struct is a table with the same fields, and a list is a list. In the script's reply,
a field that is left out is empty, zero or false.

A parameter `partition`, right after the Link, chooses whose keys the script gets, and is PARTITION
in Lua. Without one it gets the default partition's, to which all that is in an inbox counts.
"""

import hashlib
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from importlib.resources import files
from itertools import chain
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from redis.exceptions import NoScriptError

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.keys import FIXED, Keys
from blockq.store.link import Link

F = TypeVar("F", bound=Callable[..., Any])

Id = Annotated[str, "a request's id; the script may use its result key"]
Key = Annotated[str, "a key that the script uses"]
EntryFields = Annotated[list[Any], "of a new stream entry: name, value, name, value, ..."]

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
        f"local value = main({', '.join(f'{wire.read}(1)[1]' for wire in given.values())})\n"
        f"write_gathered()\nreturn {reply.write.replace('$', 'value')}"
    )
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()

    @wraps(declared)
    def run(link: Link, *values: Any, **named: Any) -> Any:
        partition, values = (values[0], values[1:]) if partitioned else (DEFAULT_PARTITION, values)
        rest = (named.get(each.name, each.default) for each in parameters[len(values) :])
        call = _ScriptCall(link.keys, [*link.keys.fixed(partition)], [partition])
        for wire, value in zip(given.values(), (*values, *rest), strict=True):
            wire.pack((value,), call)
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
    """How values of one type travel: from Python to Lua, and back.

    They go to Lua a column at a time, so that Python does nothing for each item of a list.
    """

    pack: Callable[[Iterable[Any], _ScriptCall], object]
    read: str  # a Lua function that reads so many of them
    write: str  # a Lua expression, in which `$` stands for the value
    unpack: Callable[[Any], Any]


def _pack_texts(values: Iterable[Any], call: _ScriptCall) -> None:
    call.arguments.extend(values)


def _pack_ids(values: Iterable[str], call: _ScriptCall) -> None:
    call.arguments.extend(ids := list(values))
    call.keys.extend(call.names.outs(ids))


def _pack_entries(values: Iterable[list[Any]], call: _ScriptCall) -> None:
    """The names of each go as one argument, since every argument costs both sides."""
    entries = list(values)
    call.arguments.extend([" ".join(flat[::2]) for flat in entries])
    call.arguments.extend(chain.from_iterable([flat[1::2] for flat in entries]))


def _coded(codes: dict[Any, bytes]) -> Callable[[Iterable[Any], _ScriptCall], None]:
    return lambda values, call: call.arguments.extend(map(codes.__getitem__, values))


_TEXT = _Wire(_pack_texts, "read_texts", "($ or '')", bytes.decode)
_NUMBER = _Wire(_pack_texts, "read_numbers", "whole($ or 0)", int)
_WIRES: dict[Any, _Wire] = {
    None: _Wire(lambda *_: None, "", "0", lambda _: None),
    Any: _TEXT._replace(unpack=lambda raw: raw),  # as Redis has it: a stream entry's field, say
    str: _TEXT,
    bytes: _TEXT._replace(unpack=bytes),
    Id: _TEXT._replace(pack=_pack_ids, read="read_ids"),
    Key: _TEXT._replace(pack=lambda values, call: call.keys.extend(values), read="read_keys"),
    EntryFields: _TEXT._replace(pack=_pack_entries, read="read_entries"),
    int: _NUMBER,
    bool: _Wire(_coded({False: b"0", True: b"1"}), "read_flags", "($ and 1 or 0)", bool),
    Priority: _NUMBER._replace(
        pack=_coded({name: b"%d" % at for at, name in enumerate(PRIORITIES, 1)}),
        unpack=lambda raw: PRIORITIES[int(raw) - 1],
    ),
}


def _wire(kind: Any) -> _Wire:
    if kind in _WIRES:
        return _WIRES[kind]
    if get_origin(kind) in (list, Sequence):
        return _list_wire(get_args(kind)[0])
    return _record_wire(kind) if isinstance(kind, type) else _TEXT  # a Literal of words


def _list_wire(kind: Any) -> _Wire:
    item = _wire(kind)

    def pack(values: Iterable[Sequence[Any]], call: _ScriptCall) -> None:
        call.arguments.extend(map(len, lists := list(values)))
        if any(lists):
            item.pack(chain.from_iterable(lists), call)

    each = f"write_list($, function(item) return {item.write.replace('$', 'item')} end)"
    return _Wire(
        pack,
        f"(function(count) return read_lists(count, {item.read}) end)",
        "($ or {})" if item.write == _TEXT.write else each,
        list if kind in (Any, bytes) else lambda raw: list(map(item.unpack, raw)),
    )


def _record_wire(kind: Any) -> _Wire:
    fields = {name: _wire(each) for name, each in kind.__annotations__.items()}
    packers = [(operator.attrgetter(name), wire.pack) for name, wire in fields.items()]
    unpackers = [wire.unpack for wire in fields.values()]

    def pack(values: Iterable[Any], call: _ScriptCall) -> None:
        records = list(values)
        for field, pack_column in packers:
            pack_column(map(field, records), call)

    columns = " ".join(f"local {name}_ = {wire.read}(count)" for name, wire in fields.items())
    record = ", ".join(f"{name} = {name}_[at]" for name in fields)
    written = ", ".join(wire.write.replace("$", f"$.{name}") for name, wire in fields.items())
    return _Wire(
        pack,
        f"(function(count) {columns} local records = {{}} "
        f"for at = 1, count do records[at] = {{{record}}} end return records end)",
        f"{{{written}}}",
        lambda raw: kind(*map(operator.call, unpackers, raw)),
    )

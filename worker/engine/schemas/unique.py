"""No grammar can forbid a repeat, so the finished value is checked where one breaks its schema."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from blockq.protocol.chat import ToolCall
from blockq.protocol.errors import Code, bad_field
from blockq.protocol.request import Request
from blockq.worker.engine.schemas.tree import Schema, applying, as_list, as_map


def schemas_of(request: Request) -> dict[str | None, tuple[str, Schema]]:
    """Each with the name of its field: a tool's by the tool's name, and the answer's by None."""
    offered = {tool["function"]["name"] for tool in request.callable_tools}
    schemas: dict[str | None, tuple[str, Schema]] = {
        function["name"]: (f"tools[{at}].function.parameters", function.get("parameters", {}))
        for at, tool in enumerate(request.tools or ())
        if (function := tool["function"])["name"] in offered
    }
    if request.json_schema is not None and not request.must_call:
        schemas[None] = "json_schema", request.json_schema
    return schemas


def check_unique_items(request: Request, text: str, calls: list[ToolCall]) -> None:
    """For a reply that has gone through its grammar to the end."""
    schemas = schemas_of(request)
    values: list[tuple[str | None, str]] = [
        (call["function"]["name"], call["function"]["arguments"]) for call in calls
    ]
    for name, value in values or [(None, text)]:
        field, schema = schemas.get(name, ("", {}))
        written = msgspec.json.encode(schema)
        if b'"uniqueItems":true' in written or b'"minProperties":' in written:
            with suppress(json.JSONDecodeError):  # a stop string may have cut it
                if keyword := _broken_keyword(schema, json.loads(value, object_pairs_hook=_Object)):
                    problem = f": the model repeated itself, and {keyword!r} can only be checked"
                    raise bad_field(field, f"{problem} afterwards", Code.INVALID_SCHEMA)


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.written = len(pairs)  # a key that came twice counts twice, as it does to the grammar


def _broken_keyword(root: Schema, whole: Any) -> str | None:
    waiting: list[tuple[Any, list[Any]]] = [(whole, [root])]
    while waiting:
        value, given = waiting.pop()
        if not isinstance(value, list | _Object):
            continue
        nodes = list(applying(root, given))
        if isinstance(value, _Object):
            least = (node.get("minProperties") for node in nodes)
            if any(isinstance(n, int) and len(value) < n <= value.written for n in least):
                return "minProperties"
            waiting += [(item, _of_property(nodes, name)) for name, item in value.items()]
            continue
        unique = any(node.get("uniqueItems") is True for node in nodes)
        if unique and len({json.dumps(item, sort_keys=True) for item in value}) < len(value):
            return "uniqueItems"
        waiting += [(item, _of_item(nodes, at)) for at, item in enumerate(value)]
    return None


def _of_property(nodes: list[Schema], name: str) -> list[Any]:
    found = []
    for node in nodes:
        if name in as_map(node.get("properties")):
            found.append(node["properties"][name])
        else:
            found += [node.get("additionalProperties")]
            found += as_map(node.get("patternProperties")).values()
    return found


def _of_item(nodes: list[Schema], at: int) -> list[Any]:
    found = []
    for node in nodes:
        first = as_list(node.get("prefixItems")) or as_list(node.get("items"))
        found += [first[at]] if at < len(first) else [node.get("items")]
    return found

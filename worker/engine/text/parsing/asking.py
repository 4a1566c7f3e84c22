"""Gets calls from any model: it is told of the tools, and its reply is held to a schema."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from blockq.protocol import limits
from blockq.protocol.chat import Json, Tool, ToolCall, earlier_calls
from blockq.protocol.errors import Code, bad_field
from blockq.protocol.references import inlined
from blockq.protocol.request import Request
from blockq.worker.engine.text.turns import joined
from blockq.worker.engine.work import checkpoint

_INLINED_BYTES = 2 * limits.TOOLS_BYTES
_DEFINITIONS = ("$defs", "definitions")
_OPEN_ENDED = frozenset({"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"})


def describe_tools(tools: Sequence[Tool]) -> str:
    """It asks for Hermes' format."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\n"
        "To call one, write its name and its arguments as JSON, like this:\n"
        '<tool_call>{"name": "the_name", "arguments": {"parameter": "value"}}</tool_call>'
    )


def with_description(messages: Sequence[Json], tools: Sequence[Tool]) -> list[Json]:
    """With the tools described at the end of the system message."""
    if not tools:
        return list(messages)
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": describe_tools(tools)}, *messages]
    return [first | {"content": f"{first['content']}\n\n{describe_tools(tools)}"}, *rest]


def with_definitions(tools: Sequence[Tool]) -> list[Tool]:
    """For a template that drops a `$ref`: each is written out. Raises InvalidRequest."""
    written, room = [], _INLINED_BYTES
    for tool in tools:
        checkpoint()
        if "parameters" in (function := tool["function"]):
            tool = {**tool, "function": function | {"parameters": inlined(function["parameters"])}}
        if (room := room - len(msgspec.json.encode(tool))) < 0:
            problem = f"is over the limit of {_INLINED_BYTES} bytes once each '$ref' is written out"
            raise bad_field("tools", problem, Code.TOO_LARGE)
        written.append(tool)
    return written


def as_plain_turns(messages: Sequence[Json], padding: str = "") -> list[Json]:
    """For a template that knows no tools: earlier calls and their answers become ordinary text.

    The `padding` goes between an answer and its tags.
    """
    before, after = f"<tool_response>{padding}", f"{padding}</tool_response>"
    turns = []
    for answers, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if answers:  # in one turn, since many templates insist that the roles alternate
            tagged = (joined(before, message["content"], after, between="") for message in group)
            turns.append({"role": "user", "content": joined(*tagged, between="\n")})
            continue
        for message in group:
            if isinstance(message["content"], list):  # the user's, with images
                turns.append(message)
                continue
            parts = [message["content"], *map(_written, earlier_calls(message))]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(rest | {"content": "\n".join(filter(None, parts))})
    return turns


def arguments_schema(tool: Tool) -> Json:
    """What a call to it is held to."""
    schema = {"type": "object"} | tool["function"].get("parameters", {})
    if _OPEN_ENDED.isdisjoint(schema):  # a small model would go on inventing arguments
        return {"properties": {}} | schema | {"additionalProperties": False}
    return schema


def call_schema(request: Request) -> Json:
    """Of a reply that is a valid call, which `PLAIN_JSON` reads.

    Unless the request demands a call, the reply may also be an answer in its `json_schema`.
    """
    definitions: Json = {}
    options: list[Json] = []
    for at, tool in enumerate(request.callable_tools):
        properties = {
            "name": {"type": "string", "enum": [tool["function"]["name"]]},
            "arguments": _embedded(arguments_schema(tool), f"tool{at}", definitions),
        }
        closed = {"required": list(properties), "additionalProperties": False}
        options.append({"type": "object", "properties": properties} | closed)
    if request.parallel_tool_calls and not isinstance(request.tool_choice, dict):
        definitions["call"] = _any_of(options)
        one = {"$ref": "#/$defs/call"}
        options = [one, {"type": "array", "items": one, "minItems": 1}]
    if request.json_schema is not None and not request.must_call:
        options.append(_embedded(request.json_schema, "answer", definitions))
    return _any_of(options) | ({"$defs": definitions} if definitions else {})


def _written(call: ToolCall) -> str:
    name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
    return f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>'


def _any_of(options: list[Json]) -> Json:
    return options[0] if len(options) == 1 else {"anyOf": options}


def _embedded(schema: Json, name: str, definitions: Json) -> Json:
    """`schema` as a part of another, whose `definitions` get all that it refers to."""
    refers = False

    def moved(value: Any) -> Any:
        nonlocal refers
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        value = {key: moved(item) for key, item in value.items()}
        if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
            path = re.sub(r"^#/(\$defs|definitions)/", "#-", target)[1:]
            refers, value["$ref"] = True, f"#/$defs/{name}{path}"
        return value

    root: Json = moved({key: schema[key] for key in schema if key not in ("$id", "$schema")})
    for holder in _DEFINITIONS:
        if isinstance(root.get(holder), dict):
            definitions |= {f"{name}-{key}": value for key, value in root.pop(holder).items()}
    if not refers:
        return root
    definitions[name] = root
    return {"$ref": f"#/$defs/{name}"}

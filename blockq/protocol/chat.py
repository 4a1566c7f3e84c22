"""Messages, tools and calls, in the shapes of OpenAI's chat API, and the checks of those shapes."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from blockq.protocol.errors import a_text, an_object, bad_field, shown, unsupported

Json = dict[str, Any]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Json]  # a JSON schema
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class FunctionCall(TypedDict):
    name: str
    arguments: str  # a JSON object, as text


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


TOOL_CHOICES = ("auto", "none", "required")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)  # every family's call format can hold these
_FUNCTION_KINDS = {"description": (str, "text"), "strict": (bool, "true or false")}
# Variables that blockq sets itself, and arguments of transformers that are no variables at all.
_NOT_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "self"}
    | {"conversation", "conversations", "chat_template", "tokenize", "tokenizer_kwargs", "padding"}
    | {"truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}
)


def plain_tool(path: str, given: object) -> Tool:
    """Checked, and with no key that is null or unknown."""
    tool = an_object(path, given)
    if (kind := tool.get("type", "function")) != "function":
        raise unsupported(f"{path}.type", f" as {shown(kind)}; only 'function' is")
    path = f"{path}.function"
    function: Any = {
        k: v for k, v in an_object(path, tool.get("function")).items() if v is not None
    }
    for key in [key for key in function if key not in Function.__annotations__]:
        if isinstance(function.pop(key), dict) and key != "return" and "parameters" not in function:
            raise bad_field(f"{path}.{key}", "is unknown; did you mean 'parameters'?")
    name = function.get("name")
    if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        problem = f"must be 1 to 128 letters, digits or any of _-.:/, not {shown(name)}"
        raise bad_field(f"{path}.name", problem)
    for key, (wanted, words) in _FUNCTION_KINDS.items():
        if key in function and not isinstance(function[key], wanted):
            raise bad_field(f"{path}.{key}", f"must be {words}, not {shown(function[key])}")
    schema = an_object(f"{path}.parameters", function.get("parameters", {}))
    if schema.get("type", "object") != "object":
        problem = f"must be 'object', since arguments have names, not {shown(schema['type'])}"
        raise bad_field(f"{path}.parameters.type", problem)
    an_object(f"{path}.parameters.properties", schema.get("properties", {}))
    return {"type": "function", "function": function}


def with_allowed_tools(tools: Sequence[Tool] | None, choice: Json) -> Json:
    """The fields that a choice of `allowed_tools` stands for. Empty for any other choice.

    The model is told only of the allowed tools, since it would call any that it knows.
    """
    if choice.get("type") != "allowed_tools" or not isinstance(tools, list):
        return {}
    path = "tool_choice.allowed_tools"
    given = an_object(path, choice.get("allowed_tools"))
    if (mode := given.get("mode")) not in ("auto", "required"):
        raise bad_field(f"{path}.mode", f"must be 'auto' or 'required', not {shown(mode)}")
    if not isinstance(listed := given.get("tools"), list):
        raise bad_field(f"{path}.tools", f"must be a list, not {shown(listed)}")
    if not listed and mode == "required":
        raise bad_field(f"{path}.tools", "is empty, though a call is required")
    offered, allowed = {tool["function"]["name"] for tool in tools}, set()
    for at, entry in enumerate(listed):
        field = f"{path}.tools[{at}]"
        if (name := plain_tool(field, entry)["function"]["name"]) not in offered:
            raise bad_field(field, f"names {shown(name)}, which is not in 'tools'")
        allowed.add(name)
    return {"tools": [t for t in tools if t["function"]["name"] in allowed], "tool_choice": mode}


def check_tools(tools: Sequence[Tool], choice: str | Json | None) -> None:
    names: set[str] = set()
    for at, tool in enumerate(tools):
        if (name := tool["function"]["name"]) in names:
            raise bad_field(f"tools[{at}].function.name", f"is {shown(name)}, like an earlier one")
        names.add(name)
    match choice:
        case None | "none" | "required":
            pass
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in names:
                raise bad_field("tool_choice", f"names {shown(name)}, which is not in 'tools'")
        case _:
            named = '{"type": "function", "function": {"name": ...}}'
            kinds = f"{', '.join(TOOL_CHOICES)}, {named} or of the type 'allowed_tools'"
            problem = f"must be {kinds}, not {shown(choice)}"
            raise bad_field("tool_choice", problem)


def plain_message(path: str, message: Json) -> Json:
    """With a role that chat templates know, and its content as one text unless it has images."""
    if message.get("role") == "developer":
        message = message | {"role": "system"}
    for name in ("function_call", "audio"):
        if message.get(name):
            raise unsupported(f"{path}.{name}")
    if message.get("content") is None and (message.get("tool_calls") or message.get("refusal")):
        message = message | {"content": ""}
    if isinstance(content := message.get("content"), list):
        role = message.get("role")
        parts = [_part(f"{path}.content[{at}]", part, role) for at, part in enumerate(content)]
        texts = [part["text"] for part in parts if "text" in part]
        message = message | {"content": "\n".join(texts) if len(texts) == len(parts) else parts}
    return _with_refusal(path, message) if message.get("refusal") else message


def check_message(path: str, message: Json) -> None:
    """Of one that `plain_message` has been through, and has left parts in only for images."""
    a_text(f"{path}.role", message.get("role"))
    if not isinstance(content := message.get("content"), list):
        a_text(f"{path}.content", content)
    if (answered := message.get("tool_call_id")) is not None:
        a_text(f"{path}.tool_call_id", answered)
    earlier_calls(message, path)


def earlier_calls(message: Json, path: str = "messages") -> list[ToolCall]:
    """A message's calls in OpenAI's shape. They may be given as transformers takes them, too."""
    given = message.get("tool_calls") or []
    if not isinstance(given, list):
        raise bad_field(f"{path}.tool_calls", f"must be a list, not {shown(given)}")
    return [_call(f"{path}.tool_calls[{at}]", call) for at, call in enumerate(given)]


def earlier_thoughts(message: Json) -> str:
    """Clients send a model's thoughts back under the name that their usual server gives them."""
    found = (message.get(key) for key in ("reasoning", "reasoning_content", "thinking"))
    return next((text for text in found if text and isinstance(text, str)), "")


def check_template_variables(variables: Json) -> None:
    for name in variables:
        if name in _NOT_VARIABLES:
            raise bad_field(f"chat_template_kwargs.{name}", "is not a variable that may be set")


def tool_call(id: str, name: str, arguments: str | Json) -> ToolCall:
    if not isinstance(arguments, str):
        arguments = msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call(path: str, given: object) -> ToolCall:
    function = call = an_object(path, given)
    id = "" if call.get("id") is None else a_text(f"{path}.id", call["id"])
    if "name" not in call:
        path = f"{path}.function"
        function = an_object(path, call.get("function"))
    name = a_text(f"{path}.name", function.get("name"))
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str | dict):
        problem = f"must be an object, or one as JSON text, not {shown(arguments)}"
        raise bad_field(f"{path}.arguments", problem)
    return tool_call(id, name, arguments)


def _with_refusal(path: str, message: Json) -> Json:
    """Chat templates know no refusal. To the model it is what it said earlier."""
    rest = dict(message)
    refusal = _refusal(path, rest.pop("refusal"), rest.get("role"))
    if isinstance(content := rest["content"], str):  # else `check_message` refuses it
        rest["content"] = f"{content}\n{refusal}" if content not in ("", refusal) else refusal
    return rest


def _refusal(path: str, text: object, role: object) -> str:
    if role != "assistant":
        raise unsupported(f"{path}.refusal", " but in a message from the assistant")
    return a_text(f"{path}.refusal", text)


def _part(path: str, part: object, role: object) -> Json:
    given = an_object(path, part)
    if (kind := given.get("type")) == "image_url":
        if role not in ("user", "tool"):
            problem = " as 'image_url' but in a message from the user or a tool"
            raise unsupported(f"{path}.type", problem)
        return {"type": kind, kind: _image(f"{path}.image_url", given.get(kind))}
    if kind == "refusal":
        return {"type": "text", "text": _refusal(path, given.get(kind), role)}
    if kind != "text":
        raise unsupported(f"{path}.type", f" as {shown(kind)}; only 'text' and 'image_url' are")
    return {"type": "text", "text": a_text(f"{path}.text", given.get("text"))}


def _image(path: str, given: object) -> Json:
    image = {"url": given} if isinstance(given, str) else an_object(path, given)
    url, detail = a_text(f"{path}.url", image.get("url")), image.get("detail")
    return {"url": url} if detail in (None, "auto") else {"url": url, "detail": detail}

"""The items of the Responses API: those of an input as chat messages, and those of an output."""

from collections.abc import Callable, Collection, Sequence

import msgspec

from blockq.producer.openai.calls import CHAT, Json, of_type
from blockq.producer.openai.replies import finish_reason, logprobs
from blockq.protocol import limits
from blockq.protocol.chat import ToolCall, tool_call
from blockq.protocol.errors import Code, an_object, bad_field, shown, unsupported
from blockq.protocol.images import Image
from blockq.protocol.result import Result, TokenLogprob

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")

# Of the stored response of that id, if there is one, the items that have these ids.
StoredItems = Callable[[str, Collection[str]], Sequence[Json]]


def input_items(given: object, response_id: str, stored: StoredItems | None) -> list[Json]:
    """Checked, each with an id, and in the one form in which they are stored and listed."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise bad_field("input", f"must be text or a list, not {shown(given)}")
    entries = [an_object(f"input[{at}]", entry) for at, entry in enumerate(given)]
    referenced = _referenced(entries, stored)
    return [
        (referenced.get(at) or _input_item(f"input[{at}]", entry))
        | {"id": _item_id("in", response_id, at)}
        for at, entry in enumerate(entries)
    ]


def check_conversation(field: str, count: int) -> None:
    if count > limits.MESSAGES:
        problem = f"makes a conversation of {count} items; the limit is {limits.MESSAGES}"
        raise bad_field(field, problem, Code.TOO_LARGE)


def messages_of(items: Sequence[Json]) -> list[Json]:
    """Thoughts, text and calls are separate items, but one turn of the assistant."""
    messages: list[Json] = []
    for item in items:
        kind, role = item["type"], item.get("role", "assistant")
        if kind == "function_call_output":
            output = item["output"]
            content = output if isinstance(output, str) else list(map(_chat_part, output))
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
            continue
        if _has_images(item.get("content")):
            messages.append({"role": role, "content": list(map(_chat_part, item["content"]))})
            continue
        text = "\n".join(part["text"] for part in item.get("content", ()))
        last: Json = messages[-1] if messages else {"role": None}
        fits = kind == "function_call" or (kind == "message" and not last.get("content"))
        if not (fits and role == last["role"] == "assistant"):
            messages.append(last := {"role": role, "content": ""})
        if kind == "function_call":
            call = tool_call(item["call_id"], item["name"], item["arguments"])
            last.setdefault("tool_calls", []).append(call)
        else:
            last["content" if kind == "message" else "reasoning"] = text
    return messages


def output_items(result: Result, response_id: str) -> list[Json]:
    status = "incomplete" if finish_reason(result.finish_reason) == "length" else "completed"
    items = [reasoning_item(response_id, result.reasoning)] if result.reasoning else []
    if result.text or not result.tool_calls:
        items.append(message_item(response_id, result.text, result.logprobs, status))
    return items + [_call_item(response_id, *pair) for pair in enumerate(result.tool_calls or ())]


def reasoning_item(response_id: str, text: str) -> Json:
    return _reasoning(text) | {"id": _item_id("rs", response_id)}


def message_item(
    response_id: str, text: str, tokens: Sequence[TokenLogprob] | None, status: str
) -> Json:
    item: Json = _message("assistant", text) | {
        "id": _item_id("msg", response_id),
        "status": status,
    }
    scored = logprobs(CHAT, tokens)
    item["content"][0]["logprobs"] = scored["content"] if scored else []
    return item


def _call_item(response_id: str, number: int, call: ToolCall) -> Json:
    ids = {"id": _item_id("fc", response_id, number), "call_id": call["id"]}
    return {"type": "function_call", **ids, **call["function"], "status": "completed"}


def _item_id(prefix: str, response_id: str, number: int = 0) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


def _type_of(item: Json) -> object:
    """Both a message and a reference may leave it out."""
    bare = "id" in item and item.keys().isdisjoint(("role", "content"))
    return item.get("type") or ("item_reference" if bare else "message")


def _referenced(entries: list[Json], stored: StoredItems | None) -> dict[int, Json]:
    """What the references among them stand for, by their places. Each response is read once."""
    wanted: dict[str, dict[int, str]] = {}
    for at, entry in enumerate(entries):
        if _type_of(entry) == "item_reference":
            if stored is None:
                detail = " as 'item_reference' in a batch: give the item itself"
                raise unsupported(f"input[{at}].type", detail)
            item_id = of_type(str, f"input[{at}].id", entry.get("id"))
            response_id = "resp_" + item_id.partition("_")[2].rpartition("_")[0]  # see `_item_id`
            wanted.setdefault(response_id, {})[at] = item_id
    items, size = {}, 0
    for response_id, ids in wanted.items():
        assert stored
        found = {item["id"]: item for item in stored(response_id, set(ids.values()))}
        for at, item_id in ids.items():
            if item_id not in found:
                problem = f"is {shown(item_id)}, which is in no stored response"
                raise bad_field(
                    f"input[{at}].id", f"{problem}: give the item itself", "item_not_found"
                )
            items[at] = found[item_id]
            if (size := size + len(msgspec.json.encode(items[at]))) > limits.REQUEST_BYTES:
                problem = f"refers to more than the limit of {limits.REQUEST_BYTES} bytes"
                raise bad_field("input", problem, Code.TOO_LARGE)
    return items


def _input_item(path: str, item: Json) -> Json:
    def text(key: str) -> str:
        return _text(f"{path}.{key}", item.get(key))

    def parts_of(key: str) -> list[Json]:
        return [_input_part(f"{path}.{key}[{at}]", part) for at, part in enumerate(item[key])]

    match kind := _type_of(item):
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise unsupported(f"{path}.role", f" as {shown(role)}")
            parts = item.get("content")
            if role == "user" and _has_images(parts):
                return _message(role, "") | {"content": parts_of("content")}
            if role == "assistant" and isinstance(parts, list):
                parts = list(map(_refusal_as_text, parts))
            return _message(role, _text(f"{path}.content", parts))
        case "reasoning":
            keys = [key for key in ("content", "summary") if item.get(key)]
            return _reasoning(text(keys[0]) if keys else "")
        case "function_call":
            own: Json = {key: text(key) for key in ("call_id", "name", "arguments")}
        case "function_call_output":
            read = parts_of if _has_images(item.get("output")) else text
            own = {"call_id": text("call_id"), "output": read("output")}
        case _:
            raise unsupported(f"{path}.type", f" as {shown(kind)}")
    return {"type": kind, **own, "status": "completed"}


def _message(role: str, text: str) -> Json:
    part: Json = {"type": "input_text", "text": text}
    if role == "assistant":
        part |= {"type": "output_text", "annotations": []}
    return {"type": "message", "role": role, "content": [part], "status": "completed"}


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "output_text", "text": part.get("refusal")}
    return part


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _has_images(content: object) -> bool:
    return isinstance(content, list) and any(map(_is_image, content))


def _input_part(path: str, given: object) -> Json:
    part = an_object(path, given)
    if not _is_image(part):
        return {"type": "input_text", "text": _part_text(path, part)}
    if part.get("file_id"):
        raise unsupported(f"{path}.file_id", "; send a data URL in 'image_url'")
    url = of_type(str, f"{path}.image_url", part.get("image_url"))
    image = Image(f"{path}.image_url", url, part.get("detail") or "auto")
    image.check(f"{path}.detail")
    return {"type": "input_image", "image_url": url, "detail": image.detail}


def _chat_part(part: Json) -> Json:
    if not _is_image(part):
        return {"type": "text", "text": part["text"]}
    return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part["detail"]}}


def _reasoning(text: str) -> Json:
    content = [{"type": "reasoning_text", "text": text}]
    return {"type": "reasoning", "summary": [], "content": content, "status": "completed"}


def _text(path: str, content: object) -> str:
    """Of a text, or of a list of parts."""
    if not isinstance(content, list):
        return of_type(str, path, content)
    return "\n".join(_part_text(f"{path}[{at}]", part) for at, part in enumerate(content))


def _part_text(path: str, given: object) -> str:
    part = an_object(path, given)
    if (kind := part.get("type")) not in _TEXT_PARTS:
        supported = "only text is, and the images of a user or a tool"
        raise unsupported(f"{path}.type", f" as {shown(kind)}; {supported}")
    return of_type(str, f"{path}.text", part.get("text"))

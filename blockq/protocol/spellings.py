"""OpenAI's spelling of a request. It means the same over HTTP, in the SDK and in a file."""

from collections.abc import Mapping
from typing import Any

from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown

Json = dict[str, Any]

# Other names for fields of blockq's own.
SPELLINGS = frozenset(
    {"max_completion_tokens", "response_format", "top_logprobs", "add_generation_prompt"}
)

# An answer is as right without these: they are about cost, speed, accounting or style.
_HINTS = frozenset(
    {"user", "safety_identifier", "service_tier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# What blockq cannot do, with the values that ask for none of it.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "store": (False,),
    "suffix": ("",),
    "web_search_options": (),
}
OPENAI_FIELDS = SPELLINGS | _HINTS | frozenset(_UNSUPPORTED)


def respelled(given: Mapping[Any, Any]) -> Json:
    """With OpenAI's names turned into blockq's. Raises InvalidRequest.

    `parse_request` does this too. Call it first where one set of fields overrides another.
    """
    fields = {name: value for name, value in given.items() if value is not None}
    if OPENAI_FIELDS.isdisjoint(fields):
        return fields
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    # vLLM wants this false beside `continue_final_message`, so its clients send both.
    opens_a_turn = not fields.get("continue_final_message")
    if fields.pop("add_generation_prompt", opens_a_turn) != opens_a_turn:
        raise unsupported(
            "add_generation_prompt", ", but as the opposite of 'continue_final_message'"
        )
    if top := fields.pop("top_logprobs", 0):
        if not fields.get("logprobs"):
            raise bad_field("top_logprobs", "needs 'logprobs' to be true")
        fields["logprobs"] = top
    if (schema := _schema(fields.pop("response_format", {"type": "text"}))) is not None:
        fields["json_schema"] = schema
    if isinstance(caching := fields.get("prompt_cache_options"), dict) and caching.get("prewarm"):
        raise unsupported("prompt_cache_options.prewarm")  # no hint: it asks for no answer
    for name in [name for name in fields if name in OPENAI_FIELDS]:
        value = fields.pop(name)
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise unsupported(name)
    return fields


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


def an_object(path: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise bad_field(path, f"must be an object, not {shown(value)}")
    return value


def unsupported(name: str, detail: str = "") -> InvalidRequest:
    return bad_field(name, f"is not supported{detail}", Code.UNSUPPORTED)


def _schema(response_format: object) -> object:
    if isinstance(response_format, type):  # a Pydantic class, as OpenAI's client takes it
        return response_format
    given = an_object("response_format", response_format)
    kind = given.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise unsupported("response_format.type", f" as {shown(kind)}")
    wrapper = an_object("response_format.json_schema", given.get("json_schema"))
    return an_object("response_format.json_schema.schema", wrapper.get("schema"))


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
    if not isinstance(text, str):
        raise bad_field(f"{path}.refusal", f"must be text, not {shown(text)}")
    return text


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
    if not isinstance(text := given.get("text"), str):
        raise bad_field(f"{path}.text", f"must be text, not {shown(text)}")
    return {"type": "text", "text": text}


def _image(path: str, given: object) -> Json:
    image = {"url": given} if isinstance(given, str) else an_object(path, given)
    url, detail = image.get("url"), image.get("detail")
    if not isinstance(url, str):
        raise bad_field(f"{path}.url", f"must be text, not {shown(url)}")
    return {"url": url} if detail in (None, "auto") else {"url": url, "detail": detail}

"""OpenAI's spelling of a request. It means the same over HTTP, in the SDK and in a file."""

from collections.abc import Mapping
from typing import Any

from blockq.protocol.chat import Json as Json
from blockq.protocol.errors import an_object, bad_field, shown, unsupported
from blockq.protocol.fields import FIELDS, SPELLINGS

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
OPENAI_FIELDS = dict.fromkeys([*SPELLINGS, *_HINTS, *_UNSUPPORTED]).keys()
KNOWN_NAMES = frozenset({*FIELDS, *OPENAI_FIELDS})  # all that a request may use


def respelled(given: Mapping[Any, Any]) -> Json:
    """With OpenAI's names turned into blockq's. Raises InvalidRequest.

    `parse_request` does this too. Call it first where one set of fields overrides another.
    """
    fields = {name: value for name, value in given.items() if value is not None}
    if OPENAI_FIELDS.isdisjoint(fields):
        return fields
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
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
        if name in SPELLINGS:  # it is only another name; those above have other values too
            fields[SPELLINGS[name].name] = value
        elif name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise unsupported(name)
    return fields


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

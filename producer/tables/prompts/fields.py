"""Request fields as people write them in cells and flags."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from blockq.producer.tables.cells import cell_text, is_gap, prompt_text
from blockq.producer.tables.read.records import Record
from blockq.protocol.chat import TOOL_CHOICES
from blockq.protocol.errors import bad_field, shown
from blockq.protocol.fields import FIELDS, INPUTS, PROMPT_FIELDS, SPELLINGS, Kind, owner
from blockq.protocol.request import Request, parse_request, typed_fields

PROMPT_COLUMNS = (*PROMPT_FIELDS, "conversations", "conversation")  # the last are ShareGPT's

_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


@lru_cache(4096)
def plain_name(column: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def kind_asked(names: Collection[str]) -> Kind | None:
    """By plain names of columns. Beside a prompt, such columns as `query` are data."""
    if any(name in names for name in PROMPT_COLUMNS):
        return "generate"
    return next((k for k, needs in INPUTS.items() if all(name in names for name in needs)), None)


def field_value(name: str, value: Any, record: Record) -> Any:
    """What a column's value sets the field `name` to, or None. Raises InvalidRequest."""
    field = FIELDS.get(name)
    if record.typed:
        value = without_gaps(value)
    if record.cells and field and (name == "stop" or (field.type is str and name != "id")):
        value = cell_text(value)  # a sheet makes a number of `42`
    if field and field.role == "input" and field.type is str:
        return prompt_text(value) if isinstance(value, bytes) else value
    # Where values have types, a text that looks like a list or ends in a space is meant so.
    if not isinstance(value, str) or (name in ("id", "stop", "metadata") and not record.cells):
        return value
    return cell_value(name, value) if value.strip() or (value and name == "stop") else None


def without_gaps(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(without_gaps, value))
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral() else float(value)
    if isinstance(value, date | time | timedelta):
        return cell_text(value)
    return None if is_gap(value) else value


def cell_value(name: str, text: str) -> Any:
    """Raises InvalidRequest. What stays text by mistake is left for `parse_request` to refuse."""
    field = FIELDS.get(name) or SPELLINGS.get(name)
    if field is None:  # one of OpenAI's, of whatever type
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(text)
    elif field.type in (int, float):
        text = text.strip()
        if _GROUPED.fullmatch(text) and (field.type is int or "," in text):
            raise bad_field(
                name,
                f"is {shown(text)}, which reads in two ways: write it with no thousands separator",
            )
        if re.fullmatch(r"[-+]?\d*,\d+", text):
            text = text.replace(",", ".")
    elif field.choices:
        text = text.strip().lower()
    elif field.is_name or name == "webhook":
        text = text.strip()
    elif name == "labels" and not text.lstrip().startswith("["):
        return text.split(",")
    elif name == "tool_choice" and text not in TOOL_CHOICES and not text.lstrip().startswith("{"):
        return {"type": "function", "function": {"name": text}}
    return typed_fields({name: text})[name]


def check_fields(fields: Mapping[str, Any]) -> Request:
    """Check some fields without their row, which may give what they need. Raises InvalidRequest."""
    for kind in ("embed", "rerank"):
        if own := {name: fields[name] for name in fields if owner(name) == kind}:
            request = parse_request(dict.fromkeys(INPUTS[kind], "-") | own)
            if not (fields := {name: fields[name] for name in fields if name not in own}):
                return request
    last = "assistant" if fields.get("continue_final_message") else "user"
    rest: dict[str, Any] = {"messages": [{"role": last, "content": "-"}]}
    if "top_logprobs" in fields:
        rest["logprobs"] = True
    if "whole_labels" in fields:
        rest["labels"] = ["-"]
    if fields.get("max_tokens") == 0:
        rest["prompt_logprobs"] = 0
    if "tool_choice" in fields:
        match fields["tool_choice"]:
            case {"function": {"name": name}}:
                rest["tools"] = [{"function": {"name": name}}]
            case _:
                rest["tools"] = [{"function": {"name": "-"}}]
    return parse_request(rest | dict(fields))

"""Fills the tables of fields in docs/requests.md from their declarations. `make docs` runs it."""

import re
import sys
from pathlib import Path

from blockq.protocol.fields import FIELDS, KINDS, Field
from blockq.protocol.limits import NAME_BYTES

TABLE = re.compile(r"(<!-- make docs: (\w+) -->\n)(?:\|.*\n)*")
TYPES = {str: "text", bool: "true, false", list: "list", dict: "object"}
UNITS = {str: "characters", list: "items", dict: "keys"}
SERVERS = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "llamacpp": "llama.cpp",
    "ollama": "Ollama",
    "openai": "OpenAI",
}
HUGE = 2**31 - 1  # a bound from here on is only that of the number's type


def page(text: str) -> str:
    return TABLE.sub(lambda found: found[1] + table(found[2]), text)


def section(field: Field) -> str:
    if field.role in ("input", "chat", "sampling"):
        return field.role
    if "generate" not in field.kinds:
        return "pooling"
    return "answer" if field.role == "answer" else "delivery"


def table(name: str) -> str:
    columns = {"values": values, "default": default, "meaning": meaning}
    columns |= {"sampling": {"upstream": servers}, "pooling": {"for": kinds}}.get(name, {})
    if name == "input":
        columns = {"kind": kinds, "at most": sizes, "meaning": meaning}
    rows = [["field", *columns], ["---"] * (1 + len(columns))]
    for field in FIELDS.values():
        if section(field) == name:
            rows.append([f"`{field.name}`", *(cell(field) for cell in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def values(field: Field) -> str:
    if field.choices:
        return ", ".join(f"`{choice}`" for choice in field.choices)
    if field.type in (int, float):
        return span(field)
    if field.type is bool:
        return TYPES[bool]
    if field.type is str and field.json_if:
        return f"text or JSON, up to {sizes(field)}"
    return f"{TYPES.get(field.type, 'any')}, up to {sizes(field)}"


def sizes(field: Field) -> str:
    most = {
        UNITS.get(field.type): field.bounds.max_length,
        "bytes": NAME_BYTES if field.is_name else field.most_bytes,
    }
    said = [amount(count, unit) for unit, count in most.items() if count]
    if field.most_items:
        return " or ".join([*said, amount(field.most_items, "items")])
    return " and ".join(said)


def amount(count: int, unit: str) -> str:
    return f"{count >> 20} MiB" if unit == "bytes" and count >> 20 else f"{count:,} {unit}"


def span(field: Field) -> str:
    least = f"above {field.bounds.gt}" if field.bounds.ge is None else field.bounds.ge
    if field.limit < HUGE:
        return f"{least} to {field.limit:,}"
    return f"{least} or more" if least > -HUGE else "a whole number"


def default(field: Field) -> str:
    if field.unset or field.default in (None, []):
        return field.unset
    return f"`{field.default}`" if field.type is str else str(field.default).lower()


def meaning(field: Field) -> str:
    return field.help + (f"; not with `{field.not_with}`" if field.not_with else "")


def kinds(field: Field) -> str:
    return ", ".join(kind for kind in KINDS if kind in field.kinds)


def servers(field: Field) -> str:
    taking = [name for server, name in SERVERS.items() if server in field.upstream]
    return "all" if len(taking) == len(SERVERS) else ", ".join(taking) or "none"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(page(path.read_text(encoding="utf-8")), encoding="utf-8")

"""What a JSON schema says of an answer: its fields, and the values that it can have."""

from collections.abc import Iterable
from typing import Any

from blockq.protocol.references import target

Schema = dict[str, Any]


def properties(root: Schema, of_items: bool = False) -> list[str]:
    """Their names, in order. `of_items` looks into an array."""
    found = (part.get("properties") for part in _answer_parts(root, of_items))
    return list(dict.fromkeys(name for each in found if isinstance(each, dict) for name in each))


def may_be_array(root: Schema) -> bool:
    types = [part["type"] for part in _parts(root, [root]) if "type" in part]
    return not types or any(kind == "array" or "array" in kind for kind in types)


def possible_values(root: Schema, of_items: bool, field: str | None) -> list[Any] | None:
    """Of the answer, or of one field of it. None unless the schema lists them all."""
    parts = _answer_parts(root, of_items)
    if field is not None:
        found = (part.get("properties") for part in parts)
        parts = _parts(root, [each.get(field) for each in found if isinstance(each, dict)])
    values: list[Any] = []
    for part in parts:
        if isinstance(part.get("enum"), list) or "const" in part:
            values += part.get("enum") or [part.get("const")]
        elif part.get("type") in ("boolean", "null"):
            values += [True, False] if part["type"] == "boolean" else [None]
        elif part.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref")):
            return None
    return values or None


def _answer_parts(root: Schema, of_items: bool) -> list[Schema]:
    parts = _parts(root, [root])
    items = _parts(root, [part.get("items") for part in parts]) if of_items else []
    return items or parts


def _parts(root: Schema, schemas: Iterable[Any]) -> list[Schema]:
    """These, with what lies behind a `$ref`, and each alternative."""
    parts = list(schemas)
    followed = set()
    for part in parts:  # which grows meanwhile
        if not isinstance(part, dict):
            continue
        for keyword in ("allOf", "anyOf", "oneOf"):
            parts += part[keyword] if isinstance(part.get(keyword), list) else ()
        if isinstance(found := target(root, part), dict) and id(found) not in followed:
            followed.add(id(found))
            parts.append(found)
    return [part for part in parts if isinstance(part, dict)]

"""Follows a JSON schema's `$ref`. It stays within the schema, and never fetches anything."""

from typing import Any

import msgspec

_HOLDERS = ("$defs", "definitions")
_MOST_INLINED = 256  # references in one schema. Definitions that nest can grow exponentially
_MOST_INLINED_BYTES = 256 << 10


def target(root: dict[str, Any], node: dict[str, Any]) -> Any:
    """What the node's `$ref` points to. None if that is nowhere, or it is no JSON pointer."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    # Slow to import, and most programs meet no reference.
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable

    try:
        return Resource.opaque(root).pointer(reference[1:], Registry[Any]().resolver()).contents
    except (Unresolvable, TypeError, ValueError):  # the last two, for a step into a number or list
        return None


def inlined(root: dict[str, Any]) -> dict[str, Any]:
    """With each definition in the place of its `$ref`, but for one within itself."""
    left, room = _MOST_INLINED, _MOST_INLINED_BYTES

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal left, room
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict) or any(node is root.get(key) for key in _HOLDERS):
            return node
        if left and isinstance(found := target(root, node), dict) and node["$ref"] not in within:
            room -= len(msgspec.json.encode(found))
            left = left - 1 if room > 0 else 0
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return inline(found | beside, (*within, node["$ref"]))
        return {key: inline(value, within) for key, value in node.items()}

    whole: dict[str, Any] = inline(root, ("#",))
    return whole

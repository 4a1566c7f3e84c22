"""Ways through a JSON schema. They pass over whatever is malformed, which the compiler reports."""

from collections.abc import Iterable, Iterator
from typing import Any

from blockq.protocol.references import target

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = ("anyOf", "oneOf", "allOf")
_HOLDERS = (*_COMBINERS, "items", "prefixItems", "additionalItems", "additionalProperties")


def as_map(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def subschemas(root: Schema) -> list[Schema]:
    """The root and each schema in it. A property that is named like a keyword is no keyword."""
    found, seen = [root], {id(root)}
    for node in found:
        children = [target(root, node)]
        children += [child for key in _MAPS for child in as_map(node.get(key)).values()]
        for key in _HOLDERS:
            children += as_list(node.get(key)) or [node.get(key)]
        for child in children:
            if isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def applying(root: Schema, nodes: Iterable[Any]) -> Iterator[Schema]:
    """These, and each schema that they refer to or combine: all that may apply to one value."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.append(target(root, node))
            waiting += [branch for key in _COMBINERS for branch in as_list(node.get(key))]


def resolved(root: Schema, node: Any) -> Schema:
    """The end of a chain of references."""
    seen = set()
    while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
        seen.add(id(node))
        node = target(root, node)
    return as_map(node)


def values_of(root: Schema, node: Any) -> list[Any] | None:
    """All that a schema allows, if it lists that."""
    node = resolved(root, node)
    return [node["const"]] if "const" in node else as_list(node.get("enum")) or None

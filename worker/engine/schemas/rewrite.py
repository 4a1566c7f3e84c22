"""Says in keywords that llguidance knows what Pydantic and Zod say in others.

A rewrite may allow fewer values than the user's schema did, but no others. The exception is
`uniqueItems`, which `unique.py` checks afterwards. What has no rewrite stays, and is refused.
"""

import itertools
from typing import Any

from blockq.protocol.references import target
from blockq.worker.engine.schemas.tree import (
    Schema,
    as_list,
    as_map,
    resolved,
    subschemas,
    values_of,
)

_FORMATS = {"date-time", "time", "date", "duration"}  # those that llguidance enforces
_FORMATS |= {"email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_SAME_FORMAT = {"url": "uri", "iri": "uri", "multi-host-uri": "uri", "name-email": "email"}
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-f]"
_FORMAT_PATTERNS = {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "ipvanyaddress": f"^({_IPV4}|{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}})$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version or '[1-8]'}{_HEX}{{3}}"
        f"-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in ("", *"1345678")
    },
}
# How these libraries' patterns with lookaheads begin, which no grammar can hold.
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)"
_ZOD_HOSTNAME = r"^(?=.{1,253}\.?$)"
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)"
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)"

_LARGEST = 2**53 - 1  # llguidance fails on bounds far past this
_PERMUTED = 5  # values of an enum, up to which all lists without a repeat are spelled out


def rewrite(root: Schema) -> None:
    """In place."""
    nodes = subschemas(root)
    may_rename = not any("/oneOf/" in str(node.get("$ref")) for node in nodes)
    # Under an old draft, llguidance passes over newer keywords such as `prefixItems`. So the draft
    # stays only where a reference goes by ids, whose rules differ between the drafts.
    by_ids = any("$ref" in node and target(root, node) is None for node in nodes)
    for node in nodes:
        for key in () if by_ids else ("$schema", "$id"):
            node.pop(key, None)
        _remarks(node)
        _lookaheads(node)
        _format(node)
        _bounds(node)
        _property_names(root, node)
        _unique_items(root, node)
        if may_rename:
            _one_of(root, node)
        if node.get("not") in ({}, True):
            node.clear()
            node["enum"] = []


def _remarks(node: Schema) -> None:
    """llguidance takes these for rules, and then refuses a recursive `$ref` beside them."""
    for key in ("discriminator", "deprecated", "example"):
        node.pop(key, None)


def _pattern(node: object) -> str:
    pattern = as_map(node).get("pattern")
    return pattern if isinstance(pattern, str) else ""


def _lookaheads(node: Schema) -> None:
    pattern, kind = _pattern(node), node.get("format")
    if kind == "email" and pattern.startswith(_ZOD_EMAIL):
        node["pattern"] = pattern.replace(_ZOD_EMAIL, "^")  # the format rules out those dots
    elif pattern.startswith(_ZOD_HOSTNAME):
        node["pattern"] = pattern.replace(_ZOD_HOSTNAME, "^")
        node.setdefault("maxLength", 253)
    elif kind == "duration" and pattern.startswith(_ZOD_DURATION):
        del node["pattern"]
    elif pattern == _PYDANTIC_DECIMAL + r"[+-]?0*\d*\.?\d*$":
        node["pattern"] = r"^-?\d+(\.\d+)?$"
    branches = as_list(node.get("anyOf"))
    if any(as_map(branch).get("type") == "number" for branch in branches):
        branches[:] = [
            each for each in branches if not _pattern(each).startswith(_PYDANTIC_DECIMAL)
        ]


def _format(node: Schema) -> None:
    """To JSON Schema, a format that it does not define is only a remark."""
    kind = node.get("format")
    if isinstance(kind, str) and kind not in _FORMATS:
        del node["format"]
        if kind in _SAME_FORMAT:
            node["format"] = _SAME_FORMAT[kind]
        elif kind in _FORMAT_PATTERNS:
            node.setdefault("pattern", _FORMAT_PATTERNS[kind])


def _bounds(node: Schema) -> None:
    for sign, keys in ((-1, ("minimum", "exclusiveMinimum")), (1, ("maximum", "exclusiveMaximum"))):
        for key in keys:
            if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST:
                node[key] = sign * _LARGEST


def _property_names(root: Schema, node: Schema) -> None:
    if "propertyNames" not in node:
        return
    names = resolved(root, node["propertyNames"])
    rules = names.keys() - {"type", "title", "description"}
    value = node.get("additionalProperties", True)
    if "string" not in _types(names):
        return
    if not rules and (names or node["propertyNames"] in ({}, True)):
        del node["propertyNames"]
        return
    if node.get("properties") or node.get("patternProperties") or not rules:
        return
    if rules <= {"enum", "const"}:
        listed = values_of(root, names) or ()
        node["properties"] = {name: value for name in listed if isinstance(name, str)}
    elif rules <= {"minLength", "maxLength"}:
        counts = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        node["patternProperties"] = {f"^.{{{counts}}}$": value}
    elif rules <= {"pattern", "format"} and (
        pattern := _pattern(names) or _FORMAT_PATTERNS.get(str(names.get("format")))
    ):
        node["patternProperties"] = {pattern: value}
    else:
        return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _unique_items(root: Schema, node: Schema) -> None:
    if not isinstance(node.get("uniqueItems"), bool):
        return
    if not node.pop("uniqueItems") or {"prefixItems", "enum"} & node.keys():
        return
    values = values_of(root, node.get("items"))
    if values and len(values) <= _PERMUTED and node.get("type") == "array":
        counts = range(len(values) + 1)
        node["enum"] = [list(each) for n in counts for each in itertools.permutations(values, n)]
    elif values:
        node.setdefault("maxItems", len(values))


def _one_of(root: Schema, node: Schema) -> None:
    """`anyOf` means the same once no value of one branch can fit another."""
    if "anyOf" in node or not as_list(node.get("oneOf")):
        return
    branches = [_alternatives(root, branch) for branch in node["oneOf"]]
    changes: list[tuple[Schema, str | None]] = []
    for some, others in itertools.permutations(branches, 2):
        for own, other in itertools.product(some, others):
            if _types(own).isdisjoint(_types(other)):
                continue
            if _types(own) != {"object"}:
                return
            tag = _tag(root, own, other)
            if tag is None and not _lacks_required(own, other):
                return
            changes.append((own, tag))
    for own, tag in changes:
        if tag is None:
            own["additionalProperties"] = False
        elif tag not in as_list(own.get("required")):
            own["required"] = [*as_list(own.get("required")), tag]
    # Keywords apply in their order, and that decides the order of the properties.
    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    node.clear()
    node.update(renamed)


def _alternatives(root: Schema, branch: Any) -> list[Schema]:
    """A branch, or the branches of a union that is nested in it."""
    node = resolved(root, branch)
    nested = as_list(node.get("oneOf")) or as_list(node.get("anyOf"))
    return [resolved(root, each) for each in nested] or [node]


def _types(node: Schema) -> set[str]:
    every = ["object", "array", "string", "number", "boolean", "null"]
    given = node.get("type", every)
    return {"number" if kind == "integer" else str(kind) for kind in as_list(given) or [given]}


def _tag(root: Schema, own: Schema, other: Schema) -> str | None:
    """A property for which the two list different values."""
    theirs = as_map(other.get("properties"))
    for name, schema in as_map(own.get("properties")).items():
        ours, others = values_of(root, schema), values_of(root, theirs.get(name))
        if ours and others and not any(value in others for value in ours):
            return name
    return None


def _lacks_required(own: Schema, other: Schema) -> bool:
    """Whether `other` requires a property that `own` does not list."""
    listed = as_map(own.get("properties"))
    closable = listed and not own.keys() & {"patternProperties", "allOf"}
    return bool(closable) and any(str(key) not in listed for key in as_list(other.get("required")))

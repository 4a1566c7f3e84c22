"""Turns llguidance's errors into messages that name the keyword at fault."""

from blockq.worker.engine.schemas.tree import Schema, subschemas

_OF_KEYS = ("patternProperties", "propertyNames")  # `rewrite` turns the second into the first
_PATTERNS = ("pattern", *_OF_KEYS)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# By words of the messages that name no keyword, those that may be the cause.
_SUSPECTS = {
    "regex parse error": _PATTERNS,
    "lookarounds": _PATTERNS,
    "patternProperty": _OF_KEYS,
    "regex for integer range": _BOUNDS,
    "regex for float range": _BOUNDS,
    "multiple of": ("multipleOf",),
    "min/maxProperties": ("minProperties", "maxProperties"),
    "Regex is empty": ("pattern", "format", "minLength", "maxLength"),
    "anyOf is empty": ("enum", "not", "anyOf"),
    "incompatible types": ("type", "const", "enum"),
    "Resource '": ("$ref", "$schema"),
    "Pointer '": ("$ref",),
    "lexer ": ("enum", *_PATTERNS),
    "Current row has": ("properties", "anyOf", "oneOf"),
}


def explained(error: str, schema: Schema) -> str:
    """`schema` is as the user wrote it."""
    if "coerce_one_of" in error:
        return "the branches of a 'oneOf' may overlap; give each a 'const' property, or use 'anyOf'"
    used = {keyword for node in subschemas(schema) for keyword in node}
    lines = error.strip().splitlines() or [""]
    reason = (lines[-1] if error.startswith("regex parse") else lines[0]).removeprefix("error: ")
    suspects = next((names for words, names in _SUSPECTS.items() if words in error), ())
    if "NoExtension" in error and used.intersection(_OF_KEYS):
        suspects, reason = _OF_KEYS, "it leaves no name for a further key; use 'properties' alone"
    elif "NoExtension" in error:
        suspects, reason = ("$ref",), "the text has come to a place where no value can follow"
    named = " or ".join(repr(keyword) for keyword in suspects if keyword in used)
    return f"{named} cannot be enforced: {reason[:250]}" if named else reason[:300]

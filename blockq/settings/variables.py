"""Settings as text: the flag and the variable of each, and the values that they stand for."""

from dataclasses import Field, fields
from typing import Any

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, choices, kind

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "BLOCKQ_" + name.upper()


def from_text(declared: Field[Any], text: str, origin: str) -> Any:
    """`origin` is the flag or the variable that gave the text."""
    if allowed := choices(declared):
        if (word := text.strip().lower()) not in allowed:
            raise SetupError(f"{origin} must be one of {', '.join(allowed)}, not {text!r}")
        return word
    wanted = kind(declared)
    try:
        return _BOOLEANS[text.strip().lower()] if wanted is bool else wanted(text)
    except (KeyError, ValueError):
        raise SetupError(f"{origin} must be {_EXPECTED[wanted]}, not {text[:60]!r}") from None


def as_variables(*groups: Settings) -> dict[str, str]:
    """The environment that gives another process these settings. Empty means not set."""
    values = {
        declared.name: getattr(group, declared.name)
        for group in groups
        for declared in fields(group)
    }
    return {variable(name): "" if value is None else str(value) for name, value in values.items()}

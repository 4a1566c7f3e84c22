"""How a setting is declared."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from blockq.protocol.errors import SetupError


def setting(default: Any, help: str, *, minimum: float | None = None, secret: bool = False) -> Any:
    """A field `some_name` becomes `--some-name` and `BLOCKQ_SOME_NAME`."""
    metadata = {"help": help, "minimum": minimum, "secret": secret}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Their types are str, int, float, bool or a Literal, or None."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, minimum = getattr(self, declared.name), declared.metadata["minimum"]
            flag = "--" + declared.name.replace("_", "-")
            if minimum is not None and value is not None and not minimum <= value < float("inf"):
                raise SetupError(f"{flag} must be at least {minimum:g}, not {value}")
            choices = get_args(declared.type) if get_origin(declared.type) is Literal else ()
            if choices and value not in (*choices, declared.default):
                raise SetupError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")

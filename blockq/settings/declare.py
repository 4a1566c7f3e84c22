"""How a setting is declared."""

from dataclasses import Field, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, dataclass_transform, get_args, get_origin

from blockq.protocol.errors import SetupError


def setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: tuple[str, ...] = (),
    secret: bool = False,
) -> Any:
    """A field `some_name` becomes `--some-name` and `BLOCKQ_SOME_NAME`.

    `choices` is for those that come from a table, and so cannot be written as a Literal.
    """
    metadata = {"help": help, "range": (minimum, maximum), "choices": choices, "secret": secret}
    return field(default=default, repr=not secret, metadata=metadata)


def kind(declared: Field[Any]) -> Any:
    """The type of a setting that has a value: str, int, float, bool or a Literal."""
    if get_origin(declared.type) in (Union, UnionType):
        return next(member for member in get_args(declared.type) if member is not NoneType)
    return declared.type


def choices(declared: Field[Any]) -> tuple[str, ...]:
    listed: tuple[str, ...] = declared.metadata["choices"]
    return get_args(kind(declared)) if get_origin(kind(declared)) is Literal else listed


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A group of settings, as a frozen dataclass. Each is a str, number, bool, Literal or None."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, (minimum, maximum) = getattr(self, declared.name), declared.metadata["range"]
            flag = "--" + declared.name.replace("_", "-")
            if minimum is not None and value is not None and not minimum <= value < float("inf"):
                raise SetupError(f"{flag} must be at least {minimum:g}, not {value}")
            if maximum is not None and value is not None and value > maximum:
                raise SetupError(f"{flag} must be at most {maximum:g}, not {value}")
            if (allowed := choices(declared)) and value not in (*allowed, declared.default):
                raise SetupError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}")

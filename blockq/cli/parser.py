"""Flags, variables and help, all made from the declarations in blockq.settings."""

import argparse
import difflib
import json
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import Field, dataclass, fields
from typing import Any, NoReturn, TypeVar

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, choices, kind
from blockq.settings.variables import flag, from_text, variable

S = TypeVar("S", bound=Settings)

_SHORT_FLAGS = {"output": "-o"}
_REPEATABLE = {"alias", "lora", "stop"}  # given more than once, they make a JSON list
_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}


class Arguments(argparse.Namespace):
    """Positional arguments are attributes. Settings come from `read`."""

    def read(self, group: type[S]) -> S:
        return group(**self.given(group))

    def typed(self, name: str) -> list[str]:
        """Each value of a flag, in order."""
        return list(getattr(self, flag(name)) or ())

    def given(self, group: type[Settings]) -> dict[str, Any]:
        """The settings that a flag, or else a variable, has set."""
        values = {}
        for declared in fields(group):
            name = declared.name
            if not hasattr(self, flag(name)):  # this command does without it
                continue
            typed = getattr(self, flag(name))
            if isinstance(typed, bool):
                values[name] = typed
            elif typed:
                text = json.dumps(typed) if name in _REPEATABLE and typed[1:] else typed[-1]
                values[name] = from_text(declared, text, flag(name))
            elif text := os.environ.get(variable(name)):
                values[name] = from_text(declared, text, variable(name))
        return values


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, summary: str) -> None:
        super().__init__(
            prog,
            description=summary[:1].upper() + summary[1:] + ".",
            epilog="Every flag has a variable: --some-name is BLOCKQ_SOME_NAME. The flag wins.",
            allow_abbrev=False,
            conflict_handler="resolve",  # `--model` is in two groups
        )
        self.settings: dict[type[Settings], list[Field[Any]]] = {}
        self._known_flags, self._usage_words = ["--help"], list[str]()

    def add_positional(self, name: str, **options: Any) -> None:
        word = options.get("metavar") or "|".join(options["choices"])
        forms = {"?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
        self._usage_words.append(forms.get(options.get("nargs", ""), "{}").format(word))
        self.add_argument(name, **options)

    def add_settings(
        self, group: type[Settings], without: Collection[str] = (), only: Collection[str] = ()
    ) -> None:
        section = self.add_argument_group(title(group).lower())
        self.settings[group] = [
            field
            for field in fields(group)
            if field.name not in without and field.name in (only or [field.name])
        ]
        for declared in self.settings[group]:
            name, default = declared.name, shown_default(declared)
            names = [_SHORT_FLAGS[name], flag(name)] if name in _SHORT_FLAGS else [flag(name)]
            text = declared.metadata["help"] + (f" (default: {default})" if default else "")
            options: dict[str, Any] = {"dest": flag(name), "help": text.replace("%", "%%")}
            if kind(declared) is bool:
                action = section.add_argument(
                    *names, action=argparse.BooleanOptionalAction, **options
                )
            else:
                options["metavar"] = values(declared)
                action = section.add_argument(*names, action="append", **options)
            self._known_flags += action.option_strings

    def parse(self, words: list[str]) -> Arguments:
        self.usage = self.usage or " ".join([self.prog, *self._usage_words, "[flags]"])
        arguments = Arguments()
        _, unknown = self.parse_known_intermixed_args(words, arguments)
        if flags := [word for word in unknown if word.startswith("-")]:
            # What follows `=` may be a secret.
            self.refuse("flag", flags[0].partition("=")[0], self._known_flags)
        if unknown:
            self.error(f"too many arguments, from {unknown[0][:60]!r} on")
        return arguments

    def refuse(self, what: str, word: str, known: Iterable[str]) -> NoReturn:
        close = difflib.get_close_matches(word, known, n=1, cutoff=0.65)
        self.error(f"unknown {what} {word!r}" + (f"; did you mean {close[0]!r}?" if close else ""))

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")


@dataclass(frozen=True, slots=True)
class Command:
    """`configure` adds its own arguments and settings. `run` returns the exit status."""

    configure: Callable[[Parser], None]
    run: Callable[[Arguments], int]


def title(group: type[Settings]) -> str:
    return group.__name__.removesuffix("Settings")


def values(declared: Field[Any]) -> str:
    return "|".join(choices(declared)) or _PLACEHOLDERS.get(kind(declared), "")


def shown_default(declared: Field[Any]) -> str:
    default = declared.default
    if isinstance(default, bool):
        return "on" if default else ""
    return "" if default is None else f"{default:g}" if isinstance(default, float) else str(default)

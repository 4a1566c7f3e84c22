"""Flags, variables and help, all made from the declarations in blockq.settings."""

import argparse
import difflib
import json
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import Field, fields
from typing import Any, NamedTuple, NoReturn, TypeVar

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, choices, kind
from blockq.settings.variables import flag, from_text, variable

S = TypeVar("S", bound=Settings)

_SHORT_FLAGS = {"output": "-o"}
_REPEATABLE = {"alias", "lora", "stop"}  # given more than once, they make a JSON list
_HOLDS_FLAGS = "--engine-args"  # argparse would take its value for the next flag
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


class Positional(NamedTuple):
    """The arguments of `add_argument`."""

    dest: str
    metavar: str | None = None
    nargs: str | None = None
    help: str | None = None
    choices: Collection[str] | None = None

    @property
    def usage(self) -> str:
        word = self.metavar or "|".join(self.choices or ())
        return {None: word, "?": f"[{word}]", "*": f"[{word} ...]", "+": f"{word} ..."}[self.nargs]


class Only(NamedTuple):
    """Some settings of a group."""

    group: type[Settings]
    names: Collection[str]


Takes = Positional | type[Settings] | Only
Handler = Callable[[Arguments], int]  # returns the exit status


class Command(NamedTuple):
    run: Handler
    takes: tuple[Takes, ...]
    usage: str | None


def command(*takes: Takes, usage: str | None = None) -> Callable[[Handler], Command]:
    """Declares what a command takes, beside the settings that all commands have."""
    return lambda run: Command(run, takes, usage)


class Parser(argparse.ArgumentParser):
    def __init__(
        self, prog: str, summary: str = "", takes: Sequence[Takes] = (), usage: str | None = None
    ) -> None:
        words = [each.usage for each in takes if isinstance(each, Positional)]
        super().__init__(
            prog,
            usage or " ".join([prog, *words, "[flags]"]),
            description=summary[:1].upper() + summary[1:] + ".",
            epilog="Every flag has a variable: --some-name is BLOCKQ_SOME_NAME. The flag wins.",
            allow_abbrev=False,
            conflict_handler="resolve",  # `--model` is in two groups
        )
        self.settings: dict[type[Settings], list[Field[Any]]] = {}
        self._known_flags = ["--help"]
        for each in takes:
            if isinstance(each, Positional):
                self.add_argument(**each._asdict())
            elif isinstance(each, Only):
                self._add_settings(*each)
            else:
                self._add_settings(each)

    def _add_settings(self, group: type[Settings], only: Collection[str] = ()) -> None:
        section = self.add_argument_group(title(group).lower())
        self.settings[group] = [each for each in fields(group) if not only or each.name in only]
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
        arguments = Arguments()
        while _HOLDS_FLAGS in words[:-1]:
            at = words.index(_HOLDS_FLAGS)
            words = [*words[:at], "=".join(words[at : at + 2]), *words[at + 2 :]]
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


def title(group: type[Settings]) -> str:
    return group.__name__.removesuffix("Settings")


def values(declared: Field[Any]) -> str:
    return "|".join(choices(declared)) or _PLACEHOLDERS.get(kind(declared), "")


def shown_default(declared: Field[Any]) -> str:
    default = declared.default
    if isinstance(default, bool):
        return "on" if default else ""
    return "" if default is None else f"{default:g}" if isinstance(default, float) else str(default)

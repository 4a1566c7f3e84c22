"""From a user's words to steps: flags, the options of `table`, a list of dicts or a TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

from blockq.producer.tables.checks import Check
from blockq.producer.tables.prompts.fields import cell_value
from blockq.producer.tables.prompts.recipe import Step
from blockq.producer.tables.read.source import read_text, text_or_file
from blockq.protocol.errors import InvalidRequest, SetupError, shown
from blockq.protocol.fields import FIELDS, POOLED_FIELDS, PROMPT_FIELDS, applies, kind_of
from blockq.protocol.request import KNOWN_NAMES, respelled
from blockq.settings.commands import ChatSettings

MOST_STEPS, MOST_TRIES = 64, 100

Keys = Mapping[str, Any]

_OPTIONS = [name for name in Step.__struct_fields__ if name != "defaults"]
_SHARED = ("chat", "system", "details", "data", "fields", "tries")  # as are request fields
_TYPES = {
    **dict.fromkeys(("template", "image"), (str, "a template, as in '{text}'")),
    **dict.fromkeys(("column", "gold"), (str, "a name")),
    **dict.fromkeys(("chat", "spread", "details", "explode", "vote"), (bool, "true or false")),
    "system": (str, "text"),
    "tries": (int, f"a whole number from 1 to {MOST_TRIES}"),
    "when": (Mapping, "columns with their values, as in { kind = 'complaint' }"),
}
_INLINE_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.X: "x"}


class RecipeFile(NamedTuple):
    folder: Path  # in which the files lie that it names
    steps: list[Any]


def read_steps(steps: object, keys: Keys, flags: bool = False) -> tuple[Step, ...]:
    """`steps` is a list of dicts, or the name of a file. Without any, `keys` are the one step's.

    With steps, `keys` hold for each that does not say otherwise, and `gold` for the last.
    """
    dashes, equals = ("--", "") if flags else ("", "=")
    keys = {name: value for name, value in keys.items() if _is_given(name, value)}
    keys = _with_files(keys, Path(), f"{dashes}{{}}{equals}")
    if steps is None:
        return (_step(keys, f"{dashes}{{}}{equals}"),)
    for name in keys:
        if name in (*_OPTIONS, *POOLED_FIELDS) and name not in (*_SHARED, "gold"):
            raise SetupError(f"with {dashes}steps{equals}, {name!r} belongs into one of the steps")
    steps = load_recipe(steps) if isinstance(steps, str | os.PathLike) else steps
    in_file = isinstance(steps, RecipeFile)
    folder, listed = steps if isinstance(steps, RecipeFile) else (Path(), steps)
    if not isinstance(listed, Sequence) or not 0 < len(listed) <= MOST_STEPS:
        raise SetupError(f"a recipe is a list of 1 to {MOST_STEPS} steps")
    made: list[Step] = []
    for number, own in enumerate(listed, 1):
        column = own.get("column") if isinstance(own, Mapping) else None
        try:
            _check_keys(own, [step.column for step in made])
            own = _with_files(_typed(own, folder) if in_file else own, folder, "{!r}")
            made.append(_step(_over(own, keys, last=number == len(listed)), "{!r}"))
        except (SetupError, InvalidRequest, OSError) as error:
            name = shown(column) if column and isinstance(column, str) else str(number)
            raise SetupError(f"step {name}: {error}") from None
    _refuse_forward_references(made)
    return tuple(made)


def _is_given(name: str, value: Any) -> bool:
    if name in ("data", "fields") and isinstance(value, Sized):
        return len(value) > 0
    return value is not None and (value is not False or name == "chat" or name not in _OPTIONS)


def load_recipe(name: str | os.PathLike[str]) -> RecipeFile:
    path = os.path.expanduser(name)
    try:
        content = tomllib.loads(text := read_text(path))
    except OSError as error:
        raise SetupError(f"cannot read the recipe {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        hint = f", in {shown(lines[int(at[1]) - 1])}" if at else ""
        if re.search(r"escape|'\\'", str(error), re.IGNORECASE):
            hint += "; put a pattern into single quotes, as in check = '\\d+'"
        raise SetupError(f"{path} is not valid TOML: {error}{hint}") from None
    if others := [name for name in content if name != "step"]:
        raise SetupError(
            f"{path}: {shown(others[0])} is outside any step; each opens with [[step]]"
        )
    if not isinstance(content.get("step"), list):
        raise SetupError(f"{path} has no steps; each opens with the line [[step]]")
    return RecipeFile(Path(path).parent, content["step"])


def _check_keys(own: object, earlier: list[str | None]) -> None:
    if not isinstance(own, Mapping):
        raise SetupError(f"it must be a dict of options, not {shown(own)}")
    for name in own:
        if name in ("limit", "resume", "steps"):
            raise SetupError(f"{name!r} is for the whole run, and not for one step")
        if name in (*PROMPT_FIELDS, "id"):
            raise SetupError(f"{name!r} is for one request; a step makes prompts with 'template'")
        if name not in _OPTIONS and name not in KNOWN_NAMES:
            close = difflib.get_close_matches(str(name)[:64].lower(), [*_OPTIONS, *FIELDS], 1, 0.7)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise SetupError(f"unknown key {shown(name)}{hint}")
    if own.get("column") is None:
        raise SetupError("it needs a 'column', which names its answer")
    if own["column"] in earlier:
        raise SetupError("an earlier step has the same column")


def _typed(own: Keys, folder: Path) -> Keys:
    """In a file, a field may be written as its flag is: `labels = "yes,no"`, or a file's name."""
    typed = dict(own)
    for name, value in own.items():
        if isinstance(value, str) and name in FIELDS and FIELDS[name].type in (list, dict):
            if FIELDS[name].flag == "file" and not value.lstrip().startswith(("{", "[")):
                value = read_text(str(folder / os.path.expanduser(value.removeprefix("@"))))
            typed[name] = cell_value(name, value)
    return typed


def _with_files(keys: Keys, folder: Path, spelling: str) -> dict[str, Any]:
    """With the text of each `@FILE`. A recipe's files lie beside it."""
    found = dict(keys)
    for name in ("template", "system"):
        if isinstance(text := keys.get(name), str):
            if text.startswith("@") and os.path.exists(folder / text[1:]) and text[1:2] != "@":
                text = f"@{(folder / text[1:]).absolute()}"
            found[name] = text_or_file(spelling.format(name), text)
    return found


def _over(own: Keys, shared: Keys, last: bool) -> dict[str, Any]:
    kind = "rerank" if "query" in own else kind_of(own)
    taken = {
        name: value
        for name, value in respelled(shared).items()
        if (last if name == "gold" else name in _SHARED or applies(name, kind))
    }
    if own.get("chat") is False:
        taken.pop("system", None)
    if own.get("system") is not None:
        taken.pop("chat", None)
    return taken | respelled(own)


def _step(keys: Keys, spelling: str) -> Step:
    options = {name: value for name, value in keys.items() if name in _OPTIONS}
    for name, value in options.items():
        kind, words = _TYPES.get(name, (object, ""))
        fits = isinstance(value, kind) and not (name in ("column", "gold") and value == "")
        if not fits or (name == "tries" and (value is True or not 1 <= value <= MOST_TRIES)):
            raise SetupError(f"{spelling.format(name)} must be {words}, not {shown(value)}")
    for name in ("data", "fields"):
        names = _several(options.get(name, ()))
        if not all(isinstance(each, str) for each in names):
            raise SetupError(f"{spelling.format(name)} must be names of columns")
        options[name] = tuple(names)
    options["when"] = {name: _wanted(name, each) for name, each in keys.get("when", {}).items()}
    if isinstance(check := options.get("check"), re.Pattern):
        letters = "".join(letter for flag, letter in _INLINE_FLAGS.items() if check.flags & flag)
        options["check"] = f"(?{letters}){check.pattern}" if letters else check.pattern
    step = Step(**options, defaults={k: v for k, v in keys.items() if k not in _OPTIONS})
    ChatSettings(chat=step.chat, system=step.system)
    Check(step.check)
    step.templates()
    return step


def _several(value: Any) -> list[Any]:
    is_one = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _wanted(name: object, given: Any) -> list[Any]:
    values = [each.item() if hasattr(each, "item") else each for each in _several(given)]
    plain = all(isinstance(each, str | int | float | None) for each in values)
    if not (isinstance(name, str) and values and plain):
        raise SetupError(f"'when' needs a value for {shown(name)}, or a list of values")
    return values


def _refuse_forward_references(steps: Sequence[Step]) -> None:
    for at, step in enumerate(steps):
        later = {each.column for each in steps[at + 1 :]}
        named = [*step.when, *(name for each in step.templates().needed() for name in each)]
        for name in filter(later.__contains__, named):
            raise SetupError(
                f"step {shown(step.column)}: it uses {shown(name)}, which is the column of a later "
                "step; a step can use only the table's columns and earlier answers"
            )

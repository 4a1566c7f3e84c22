"""A user's check of an answer: a pattern, a function, or the validators of a Pydantic class."""

import inspect
import marshal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from blockq.protocol import codec
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.values import mended

PATTERN_SECONDS = 0.25  # for one answer
_PATTERN_LENGTH, _UNROLLED = 10_000, 50_000  # each unit takes some 300 bytes once compiled
_REASON_CHARACTERS = 500

WholeRow = Callable[[], Mapping[str, Any]]


class Check:
    """Raises SetupError for one that cannot work."""

    def __init__(self, check: object, model_class: Any = None) -> None:
        self._model_class = model_class
        self._pattern = _compiled(check) if isinstance(check, str) else None
        self._function = None if check is None or self._pattern else _of_answer_and_row(check)
        self.is_empty = check is None and model_class is None
        # Equal for checks that are written alike.
        self.fingerprint = codec.digest(repr((_source(check), _source(model_class))).encode())

    def fault(self, answer: str, row: WholeRow) -> str | None:
        """Why the answer fails, if it does."""
        try:
            if self._model_class:
                self._model_class.model_validate_json(answer)
            if self._function and not self._function(answer, row):
                return "the answer fails the check"
        except Exception as error:  # a user's code can raise anything at an odd answer
            return mended(_reason(error)[:_REASON_CHARACTERS])
        return self._mismatch(answer) if self._pattern else None

    def _mismatch(self, answer: str) -> str | None:
        assert self._pattern
        # Its timeout counts the time of other threads too, which must fail no answer.
        until = time.thread_time() + PATTERN_SECONDS / 4
        while time.thread_time() < until:
            with suppress(TimeoutError, MemoryError):
                # It lets go of the GIL, so that a runner's other jobs go on.
                if self._pattern.search(answer, timeout=PATTERN_SECONDS, concurrent=True):
                    return None
                return f"the answer does not match the check {self._pattern.pattern[:100]}"
        return "the check's pattern takes too long on the answer; simplify it"


def is_model_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_validate_json")


@lru_cache(64)
def has_validators(model_class: Any) -> bool:
    """Whether validating calls any function that is not Pydantic's own."""
    return bool(model_class and _validators(model_class))


def _validators(model_class: Any) -> list[Any]:
    model_class.model_json_schema()  # which completes a class whose building was put off
    found, waiting = [], [model_class.__pydantic_core_schema__]
    for part in waiting:  # which grows meanwhile
        if isinstance(part, list | tuple):
            waiting += part
        elif isinstance(part, dict):
            if callable(part.get("function")):
                found.append(part["function"])
            if isinstance(part.get("post_init"), str):
                found.append(getattr(part["cls"], part["post_init"]))
            waiting += (each for key, each in part.items() if key != "serialization")
    functions = (getattr(each, "func", each) for each in found)
    return [each for each in functions if not str(each.__module__).startswith("pydantic")]


def _source(check: Any) -> object:
    if is_model_class(check):
        return check.model_json_schema(), list(map(_source, _validators(check)))
    if code := getattr(check, "__code__", None):
        return code.co_code, code.co_names, marshal.dumps(code.co_consts, 2)
    return type(check).__qualname__ if callable(check) else check


def _reason(error: Exception) -> str:
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        problems = (
            ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"]]))
            for each in error.errors()
        )
        return f"the answer is not valid: {'; '.join(problems)}"
    return f"the check raised {type(error).__name__}: {error}".removesuffix(": ")


def _of_answer_and_row(check: object) -> Callable[[str, WholeRow], object]:
    if not callable(check) or isinstance(check, type) or inspect.iscoroutinefunction(check):
        raise SetupError(
            "a check is a regular expression, or a plain function of the answer and the row, "
            f"not {shown(check)}"
        )
    try:
        signature = inspect.signature(check)
    except ValueError:  # some of Python's own have none
        return lambda answer, row: check(answer)
    if getattr(check, "__module__", None) and _takes(signature, 2):
        return lambda answer, row: check(answer, row())
    if _takes(signature, 1):
        return lambda answer, row: check(answer)
    raise SetupError("a function that is a check must take the answer and the row")


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _compiled(pattern: str) -> Any:
    import regex

    if not pattern:
        raise SetupError("the check is empty, and so would pass every answer")
    if "\b" in pattern:
        cure = "in TOML put it into single quotes, and in Python write r'...'"
        raise SetupError(f"the check {shown(pattern)} holds a backspace, for a \\b; {cure}")
    try:
        if len(pattern) > _PATTERN_LENGTH or _unrolled(pattern) > _UNROLLED:
            raise SetupError(f"the check {shown(pattern)} is too long, or repeats too often")
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise SetupError(f"the check {shown(pattern)} is no regular expression: {error}") from None


def _unrolled(pattern: str) -> int:
    """Its size once each `{N}` is written out, as compiling does. It raises as compiling does."""
    from regex import _regex_core as core

    def size(node: Any) -> int:
        if isinstance(node, list | tuple):
            return sum(map(size, node))
        if not isinstance(node, core.RegexBase):
            return 0
        inside = size([each for name, each in vars(node).items() if name != "_key"])
        return 1 + inside * max(int(getattr(node, "min_count", 1)), 1)

    flags = 0
    while True:  # a flag for the whole pattern has it read again
        source = core.Source(pattern)
        info = core.Info(flags, source.char_type, {})
        info.guess_encoding = core.UNICODE
        source.ignore_space = bool(info.flags & core.VERBOSE)
        try:
            return size(core._parse_pattern(source, info))
        except core._UnscopedFlagSet:
            flags = info.global_flags

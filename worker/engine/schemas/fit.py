"""Checks calls of `strict` tools. Few servers hold a call that the model chose to its schema."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from blockq.protocol.chat import Function, ToolCall
from blockq.protocol.request import Request

_MOST_REFERENCES = 10_000  # followed for one call; a small schema can make far more


def misfits(request: Request, calls: Sequence[ToolCall], held: bool) -> list[Function]:
    """The tools whose calls should fit their schemas, and may not.

    If the calls were `held` to a grammar, that is trusted for what cannot be checked here.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in request.callable_tools}
    found = []
    for call in calls:
        function = functions[call["function"]["name"]]
        if function.get("strict", request.prefer_strict):
            fits = _fits(function.get("parameters", {}), call["function"]["arguments"])
            if not (held if fits is None else fits):
                found.append(function)
    return found


def _fits(schema: dict[str, Any], arguments: str) -> bool | None:
    """None if it can't be told. A stranger's schema must not stall the worker or fetch a URL."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # At a `$schema`, the library would go back to its own keywords, which run patterns.
    plain = {key: value for key, value in schema.items() if key != "$schema"}
    if re.search(r'"(\$schema|patternProperties)":', json.dumps(plain)):
        return None
    references, patterns = itertools.count(), []

    def follow(*given: Any) -> Iterator[Any]:
        if next(references) > _MOST_REFERENCES:
            raise RecursionError
        yield from Draft202012Validator.VALIDATORS["$ref"](*given)

    keywords = {"$ref": follow, "$dynamicRef": follow, "pattern": lambda *_: patterns.append(True)}
    try:
        validator = validators.extend(Draft202012Validator, keywords)(plain, registry=Registry())
        fits = validator.is_valid(json.loads(arguments))
    except Exception:  # a broken schema fails in any way
        return None
    return None if fits and patterns else bool(fits)

"""The arguments of `table`. The clients import this at their start, so it needs nothing else."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any


class TableOptions:
    def __init__(
        self,
        rows: Any,
        template: str | None = None,
        *,
        image: str | None = None,
        column: str = "answer",
        chat: bool | None = None,
        system: str | None = None,
        spread: bool = False,
        details: bool = False,
        data: Collection[str] = (),
        fields: Collection[str] = (),
        limit: int | None = None,
        resume: str | os.PathLike[str] | None = None,
        steps: Sequence[Mapping[str, Any]] | str | os.PathLike[str] | None = None,
        when: Mapping[str, Any] | None = None,
        check: str | Callable[..., object] | None = None,
        tries: int | None = None,
        explode: bool = False,
        vote: bool = False,
        gold: str | None = None,
        **defaults: Any,
    ) -> None:
        self.rows, self.limit, self.resume, self.steps = rows, limit, resume, steps
        # The keys of the one step, or else what all `steps` have in common.
        self.keys: dict[str, Any] = defaults | {
            "template": template,
            "image": image,
            "column": None if steps is not None and column == "answer" else column,
            "chat": chat,
            "system": system,
            "spread": spread,
            "details": details,
            "data": data,
            "fields": fields,
            "when": when,
            "check": check,
            "tries": tries,
            "explode": explode,
            "vote": vote,
            "gold": gold,
        }

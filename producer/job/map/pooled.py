"""`embed` and `rerank`: a `map` that gives one value for each text, or else raises."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import aclosing, closing
from copy import copy
from typing import Any

import msgspec

from blockq.producer.job.map.options import MapOptions
from blockq.producer.job.map.run import map_rows, map_rows_async
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.request import parse_request
from blockq.protocol.result import RequestFailed, Result, relevance

log = logging.getLogger(__name__)


def pooled_values(
    core: Core, field: str, texts: Iterable[str], fields: Mapping[str, Any]
) -> list[Any]:
    """`field` is `embed`, for a list of vectors, or `document`, for a list of scores."""
    values = _Values(core, field, texts, fields)
    with closing(map_rows(core, values.options())) as results:
        for result in results:
            if values.take(result):
                values.forget()
    return values.whole()


async def pooled_values_async(
    core: Core, field: str, texts: Iterable[str], fields: Mapping[str, Any]
) -> list[Any]:
    values = _Values(core, field, texts, fields)
    async with aclosing(map_rows_async(core, values.options())) as results:
        async for result in results:
            if values.take(result):
                await asyncio.to_thread(values.forget)
    return values.whole()


class _Values:
    """Equal texts run once. Nobody else knows the ids, so results leave Redis once read."""

    def __init__(
        self, core: Core, field: str, texts: Iterable[str], fields: Mapping[str, Any]
    ) -> None:
        if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
            raise InvalidRequest(f"give a list of texts, not {shown(texts)}")
        for name in {field, "id", "webhook"}.intersection(fields):
            raise bad_field(name, "is for one request; use `submit` or `map`")
        parse_request({field: "-", **fields})
        self._texts = list(texts)
        for index, text in enumerate(self._texts):
            if not isinstance(text, str):
                raise bad_field(field, f"must be text, and text {index} is {shown(text)}")
            if not text and field != "document":
                raise bad_field(field, f"is empty in text {index}", Code.EMPTY_PROMPT)
        self._core, self._field, self._fields = core, field, fields
        self._distinct = list(dict.fromkeys(self._texts))
        self._values: list[Any] = []  # of the distinct texts
        self._spent: list[str] = []
        self._cut = 0

    def options(self) -> MapOptions:
        """A stream: these texts share no KV, so a plan would only delay them."""
        return MapOptions(({self._field: text} for text in self._distinct), **self._fields)

    def take(self, result: Result) -> bool:
        """Returns whether it is time to `forget`."""
        if result.status != "done":
            index = self._texts.index(self._distinct[len(self._values)])
            error = f"text {index}: {result.error}"
            raise RequestFailed(msgspec.structs.replace(result, error=error))
        self._values.append(result.embedding if self._field == "embed" else relevance(result))
        self._cut += bool(result.truncated)
        self._spent.append(result.id)
        return len(self._spent) == BATCH_REQUESTS or len(self._values) == len(self._distinct)

    def forget(self) -> None:
        self._core.sender.forget(self._spent)
        self._spent = []

    def whole(self) -> list[Any]:
        if self._cut:
            log.warning("%d of %d texts were cut to fit the model", self._cut, len(self._distinct))
        if len(self._distinct) == len(self._texts):
            return self._values
        by_text = dict(zip(self._distinct, self._values, strict=True))
        return [copy(by_text[text]) for text in self._texts]  # the caller may change each vector

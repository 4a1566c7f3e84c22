"""`embed` and `rerank`: one value for each text, in order."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from copy import copy
from typing import Any, Generic, TypeVar

import msgspec

from blockq.producer.job.in_order import Stream, each_async
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS
from blockq.protocol.errors import Code, InvalidRequest, RequestFailed, bad_field, shown
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result, relevance
from blockq.protocol.vectors import Vector

log = logging.getLogger(__name__)

Value = TypeVar("Value")


class Pooled(Generic[Value]):
    """Equal texts run once. Nobody else knows the ids, so results leave Redis once read."""

    def __init__(
        self,
        core: Core,
        field: str,
        texts: Iterable[str],
        fields: Mapping[str, Any],
        value_of: Callable[[Result], Value],
    ) -> None:
        if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
            raise InvalidRequest(f"give a list of texts, not {shown(texts)}")
        for name in {field, "id", "webhook"}.intersection(fields):
            raise bad_field(name, "is for one request; use `submit` or `map`")
        parse_request({field: "-", **fields})
        self._core, self._field, self._value_of = core, field, value_of
        self._stream = Stream(core, fields)
        self._texts = list(texts)
        for index, text in enumerate(self._texts):
            if not isinstance(text, str):
                raise bad_field(field, f"must be text, and text {index} is {shown(text)}")
            if not text and field != "document":
                raise bad_field(field, f"is empty in text {index}", Code.EMPTY_PROMPT)
        self._distinct = list(dict.fromkeys(self._texts))
        self._values: list[Value] = []
        self._spent: list[str] = []
        self._cut = 0

    def values(self) -> list[Value]:
        with closing(self._stream.results(self._rows())) as results:
            for result in results:
                if self._take(result):
                    self._forget()
        return self._in_order()

    async def values_async(self) -> list[Value]:
        async with aclosing(self._stream.results_async(each_async(self._rows()))) as results:
            async for result in results:
                if self._take(result):
                    await asyncio.to_thread(self._forget)
        return self._in_order()

    def _rows(self) -> Iterator[dict[str, str]]:
        return ({self._field: text} for text in self._distinct)

    def _take(self, result: Result) -> bool:
        """Returns whether it is time to `_forget`."""
        if result.status != "done":
            index = self._texts.index(self._distinct[len(self._values)])
            error = f"text {index}: {result.error}"
            raise RequestFailed(msgspec.structs.replace(result, error=error))
        self._values.append(self._value_of(result))
        self._cut += bool(result.truncated)
        self._spent.append(result.id)
        return len(self._spent) == BATCH_REQUESTS or len(self._values) == len(self._distinct)

    def _forget(self) -> None:
        self._core.sender.forget(self._spent)
        self._spent = []

    def _in_order(self) -> list[Value]:
        if self._cut:
            log.warning("%d of %d texts were cut to fit the model", self._cut, len(self._distinct))
        if len(self._distinct) == len(self._texts):
            return self._values
        by_text = dict(zip(self._distinct, self._values, strict=True))
        return [copy(by_text[text]) for text in self._texts]


def embedding(core: Core, texts: Iterable[str], fields: Mapping[str, Any]) -> Pooled[Vector]:
    return Pooled(core, "embed", texts, fields, _vector)


def reranking(
    core: Core, query: str, documents: Iterable[str], fields: Mapping[str, Any]
) -> Pooled[float]:
    return Pooled(core, "document", documents, {**fields, "query": query}, relevance)


def _vector(result: Result) -> Vector:
    assert result.embedding is not None
    return result.embedding

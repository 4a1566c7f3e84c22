"""Embedding and reranking, by the server's own routes for them."""

import base64
import math
from array import array
from typing import Any

from blockq.protocol import vectors
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.request import Request
from blockq.worker.engine.contract import Embedded, Scored, refuse
from blockq.worker.engine.upstream.bodies import routing
from blockq.worker.engine.upstream.dialects import Body, Dialect
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.subtasks.base import Subtask

_LIMITS = ("truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc")
_NO_TEXT = "\u200b"  # for a server that refuses a document of nothing but white space


class Pooling(Subtask):
    """A text is first sent whole. Only so is it known whether the server has to cut it."""

    outcome: Embedded | Scored | None = None

    async def _work(self) -> None:
        request, dialect = self.task.request, self._server.dialect
        problem = "(or 'input_type') is not known to an upstream server; put it in the text"
        refuse(request, ["prompt_name"], problem)
        # `dimensions` is not sent: vLLM and SGLang refuse it for most models, and others ignore it.
        body: Body = {"input": [request.embed]}
        if request.kind == "rerank":
            body = {"query": request.query, "documents": [request.document]}
        try:
            self._read(await self._call(body), truncated=False)
        except UpstreamError as error:
            if not error.exceeds_context or request.truncate == "none":
                raise
            if not (cutting := _cutting(dialect, request, _limits(request))):
                raise
            self._read(await self._call(body | cutting), truncated=True)
            return
        whole = self.prompt_tokens
        limits = {name: most for name, most in _limits(request).items() if not 0 < whole <= most}
        if whole and request.truncate == "none" and "truncate_prompt_tokens" in limits:
            problem = f"is less than the text's {whole} tokens, and 'truncate' is 'none'"
            raise bad_field("truncate_prompt_tokens", problem, Code.CONTEXT_LENGTH)
        if limits:
            answer = await self._call(body | _cutting(dialect, request, limits))
            self._read(answer, truncated=_count(answer) < whole)

    async def _call(self, body: Body) -> Any:
        request = self.task.request
        body = body | routing(self._server.dialect, request)
        try:
            return await self._server.pool(request.kind, body)
        except UpstreamError as error:
            if not error.is_refusal or request.document is None or request.document.strip():
                raise
        return await self._server.pool(request.kind, body | {"documents": [_NO_TEXT]})

    def _read(self, answer: Any, truncated: bool) -> None:
        request = self.task.request
        try:
            self.prompt_tokens = _count(answer)
            common = self.task.key, self.prompt_tokens, truncated, self.started_at
            if request.kind == "embed":
                self.outcome = Embedded(*common, self._fitted(_vector(answer)))
            else:
                self.outcome = Scored(*common, _score(answer))
        except InvalidRequest:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            what = "embedding" if request.kind == "embed" else "score"
            message = f"the upstream server's answer holds no finite {what}"
            raise InvalidRequest(message, Code.UPSTREAM_ERROR) from None

    def _fitted(self, vector: vectors.Vector) -> vectors.Vector:
        wanted = self.task.request.dimensions or len(vector)
        if wanted > len(vector):
            raise bad_field("dimensions", f"is {wanted}, and the model has {len(vector)}")
        return vectors.shortened(vector, wanted)


def _limits(request: Request) -> dict[str, int]:
    return {name: getattr(request, name) for name in filter(request.uses, _LIMITS)}


def _cutting(dialect: Dialect, request: Request, limits: dict[str, int]) -> Body:
    """What makes the server cut a text as the request says. Empty if it cuts none."""
    needs_cut = "is needed for this text, but "
    if request.uses("max_chunks_per_doc"):
        raise dialect.lacks("max_chunks_per_doc", needs_cut)
    if dialect.name != "vllm":
        for name in limits:
            raise dialect.lacks(name, needs_cut)
        if dialect.name == "ollama" and request.truncate != "start":
            return {"truncate": True}
        if request.truncate:
            raise dialect.lacks("truncate", needs_cut)
        return {}
    body: Body = {"truncate_prompt_tokens": -1} | limits
    if dialect.context and body["truncate_prompt_tokens"] > dialect.context:
        body["truncate_prompt_tokens"] = -1
    if request.truncate == "start" and request.kind == "rerank":  # it would cut off the query
        raise dialect.lacks("truncate", needs_cut)
    if request.truncate in ("start", "end") and request.kind == "embed":
        body["truncation_side"] = "left" if request.truncate == "start" else "right"
    return body


def _count(answer: Any) -> int:
    """0 if the server does not tell."""
    match answer:
        case {"usage": {"prompt_tokens": int(count)}} if count:
            return count
        case (
            {"usage": {"total_tokens": int(count)}}
            | {"prompt_eval_count": int(count)}  # Ollama
            | [{"meta_info": {"prompt_tokens": int(count)}}]  # SGLang's rerank
        ):
            return count
    return 0


def _score(answer: Any) -> float:
    if isinstance(answer, list):  # SGLang's
        return _finite(answer[0]["score"])
    return _finite(answer["results"][0]["relevance_score"])


def _vector(answer: Body) -> vectors.Vector:
    given = answer["embeddings"][0] if "embeddings" in answer else answer["data"][0]["embedding"]
    if isinstance(given, str):
        vector = vectors.from_bytes(base64.b64decode(given, validate=True))
    else:
        vector = array("f", given)
    _finite(sum(vector) / len(vector) if vector else math.nan)
    return vector


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError(number)
    return float(number)

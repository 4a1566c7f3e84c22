"""The calls of /v1/embeddings, in OpenAI's format, and of /v1/rerank, in Cohere's and Jina's."""

import json
from collections.abc import Sequence

from blockq.producer.openai.calls import (
    EMBEDDINGS,
    RERANK,
    Call,
    Json,
    given_fields,
    of_type,
    request_fields,
)
from blockq.producer.openai.large_lists import encoded
from blockq.producer.openai.pooling_options import (
    EMBEDDING_OPTIONS,
    RERANK_OPTIONS,
    translate_options,
)
from blockq.protocol import vectors
from blockq.protocol.errors import Code, bad_field, shown
from blockq.protocol.result import Result, relevance
from blockq.protocol.values import PlainValues

MOST_INPUTS = 2048  # in one call
_MOST_RANK_FIELDS = 256
_FEW = 32  # vectors. More are encoded as they are made
_FOREIGN_IDS = (
    "holds token ids, which most clients make with OpenAI's tokenizer and which would mean other "
    "words to this model. Send text: LangChain's OpenAIEmbeddings does so with "
    "check_embedding_ctx_length=False. If they are this model's own ids, add "
    '"model_token_ids": true to the body'
)


def parse_embeddings_call(body: object) -> Call:
    """Raises InvalidRequest."""
    given = given_fields(body)
    takes_ids = _flag(given, "model_token_ids")
    if takes_ids and given.get("add_special_tokens") is False:
        del given["add_special_tokens"]  # ids get none
    given = translate_options(given, EMBEDDING_OPTIONS)
    encoding, texts = given.pop("encoding_format", "float"), _required(given, "input")
    if encoding not in ("float", "base64"):
        raise bad_field("encoding_format", f"must be 'float' or 'base64', not {shown(encoding)}")
    settings = {"encoding_format": encoding, "normalize": _flag(given, "normalize")}
    alone = not isinstance(texts, list) or (texts and type(texts[0]) is int)
    fields, requests = _shared_fields(given, "embed", "input"), []
    for path, text in [("input", texts)] if alone else _items("input", texts):
        ids = isinstance(text, list) and text and all(type(token) is int for token in text)
        if ids and not takes_ids:
            raise bad_field("input", _FOREIGN_IDS)
        requests.append(fields | {"embed": text if ids else _filled(path, text)})
    return Call(EMBEDDINGS, requests, settings=settings)


def parse_rerank_call(body: object) -> Call:
    """Raises InvalidRequest."""
    given = translate_options(given_fields(body), RERANK_OPTIONS)
    query = _filled("query", _required(given, "query"))
    documents = _items("documents", _required(given, "documents"))
    top_n, ranked = given.pop("top_n", 0), _rank_fields(given.pop("rank_fields", []), documents)
    if type(top_n) is not int or top_n < 0:
        raise bad_field("top_n", f"must be a whole number, not {shown(top_n)}")
    settings: Json = {"top_n": top_n}
    if _flag(given, "return_documents"):
        objects = [_as_object(document) for _, document in documents]
        settings["documents"] = PlainValues().of("documents", objects)
    fields = _shared_fields(given, "document", "documents") | {"query": query}
    requests = [fields | {"document": _document(*item, ranked)} for item in documents]
    return Call(RERANK, requests, settings=settings)


PARSERS = {EMBEDDINGS: parse_embeddings_call, RERANK: parse_rerank_call}


def pooled_reply(call: Call, results: Sequence[Result], model: str, reply_id: str) -> Json:
    """The body for results that are all `done`. Raises InvalidRequest if they hold no scores."""
    items = (_item(call, index, result) for index, result in enumerate(results))
    if call.endpoint == EMBEDDINGS:
        body: Json = {"object": "list", "data": (encoded if len(results) > _FEW else list)(items)}
    else:
        ranked = sorted(items, key=lambda item: -item["relevance_score"])
        body = {"id": reply_id, "results": ranked[: call.settings["top_n"] or None]}
    tokens = sum(result.prompt_tokens for result in results)
    body |= {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return body if results[0].metadata is None else body | {"metadata": results[0].metadata}


def _item(call: Call, index: int, result: Result) -> Json:
    embedded = call.endpoint == EMBEDDINGS
    item = _embedding(call, result) if embedded else {"relevance_score": relevance(result)}
    if documents := call.settings.get("documents"):
        item["document"] = documents[index]
    return {"index": index, **item, **({"truncated": True} if result.truncated else {})}


def _embedding(call: Call, result: Result) -> Json:
    assert result.embedding is not None
    vector = vectors.unit(result.embedding) if call.settings["normalize"] else result.embedding
    if call.settings["encoding_format"] == "float":
        return {"object": "embedding", "embedding": vector.tolist()}
    return {"object": "embedding", "embedding": vectors.encode(vector, "base64").decode()}


def _required(given: Json, name: str) -> object:
    if name not in given:
        raise bad_field(name, "is missing")
    return given.pop(name)


def _flag(given: Json, name: str) -> bool:
    return of_type(bool, name, given.pop(name, False))


def _shared_fields(given: Json, field: str, in_its_place: str) -> Json:
    if field in given:
        raise bad_field(field, f"does not belong to this call; give {in_its_place!r}")
    return request_fields(given)


def _items(name: str, given: object) -> list[tuple[str, object]]:
    if not (listed := of_type(list, name, given)):
        raise bad_field(name, "is empty", Code.EMPTY_PROMPT)
    if len(listed) > MOST_INPUTS:
        problem = f"holds {len(listed)} texts; above {MOST_INPUTS}, use several calls"
        raise bad_field(name, problem, Code.TOO_LARGE)
    return [(f"{name}[{index}]", item) for index, item in enumerate(listed)]


def _as_object(document: object) -> Json:
    return document if isinstance(document, dict) else {"text": document}


def _rank_fields(names: object, documents: list[tuple[str, object]]) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise bad_field("rank_fields", f"must be a list of names, not {shown(names)}")
    if len(names) > _MOST_RANK_FIELDS:
        raise bad_field("rank_fields", f"holds over {_MOST_RANK_FIELDS} names", Code.TOO_LARGE)
    present = {name for _, document in documents for name in _as_object(document)}
    for name in names:
        if name not in present:
            raise bad_field("rank_fields", f"names {shown(name)}, which no document has")
    return list(dict.fromkeys(names))


def _document(path: str, document: object, ranked: list[str]) -> str:
    """What is scored of it: its text, or the `ranked` fields in their order, a line each."""
    if not isinstance(document, dict):
        document = {"text": of_type(str, path, document)}
    if not ranked and "text" not in document:
        raise bad_field(path, "has no 'text'; name the fields to score in 'rank_fields'")
    if not ranked:
        return of_type(str, f"{path}.text", document["text"])
    values = (document[name] for name in ranked if document.get(name) is not None)
    return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


def _filled(path: str, text: object) -> str:
    if text in ("", []):
        raise bad_field(path, "is empty", Code.EMPTY_PROMPT)
    return of_type(str, path, text)

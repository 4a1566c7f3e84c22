"""The kinds of request, and their way through Redis and the SDK."""

import asyncio
import base64
import json
import struct

import pytest

from blockq import AsyncClient, InvalidRequest, RequestFailed
from blockq.protocol import codec
from blockq.protocol.request import parse_request
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.worker.engine.echo import EchoEngine
from tests.http.services import GatedEngine


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"embed": "a", "prompt": "b"}, "not 'prompt' and 'embed'"),
        ({"embed": "a", "query": "b"}, "not 'embed' and 'query'"),
        ({"query": "a"}, "'query' needs 'document'"),
        ({"document": "a"}, "'document' needs 'query'"),
        ({"embed": ""}, "'embed' is empty"),
        ({"query": "", "document": "a"}, "'query' is empty"),
        ({"embed": [1, -1]}, "outside the vocabulary"),
        ({"embed": ["a", "b"]}, "embed"),
        ({"embed": [1], "prompt_name": "query"}, "needs text"),
        ({"embed": "a", "max_tokens": 3}, "'max_tokens' goes with 'prompt'"),
        ({"embed": "a", "stream": True}, "'stream' goes with 'prompt'"),
        ({"embed": "a", "dimensions": 0}, "dimensions"),
        ({"prompt": "a", "dimensions": 3}, "'dimensions' goes with 'embed'"),
    ],
)
def test_fields_of_two_kinds_do_not_mix(fields, words):
    with pytest.raises(InvalidRequest, match=words):
        parse_request(fields)


def stored(link, client, name):
    client.handle(name).result(10)
    ((_, flat),) = link.call("XRANGE", link.keys.out(name), "-", "+")
    return dict(zip(flat[::2], flat[1::2], strict=True))


def test_vector_rests_as_bytes_and_as_text_for_redis_cli(echo_pipeline, client, link):
    vector = client.generate(embed="one two", id="sdk").embedding
    assert stored(link, client, "sdk")[b"embedding"] == struct.pack("<384f", *vector)
    inbox = link.keys["in"]
    link.call("XADD", inbox, "*", "id", "cli", "embed", "one two")
    link.call("XADD", inbox, "*", "id", "b64", "embed", "one two", "encoding_format", "base64")
    assert json.loads(stored(link, client, "cli")[b"embedding"]) == vector.tolist()
    assert base64.b64decode(stored(link, client, "b64")[b"embedding"]) == vector.tobytes()
    # However it was sent, it is the same request, and the SDK reads every form.
    for name in ("cli", "b64"):
        assert client.generate(embed="one two", id=name).embedding == vector


def test_stored_forms_of_a_vector_keep_opening():
    for encoding, content in [
        (b"bytes", b"\x00\x00\x80?\x00\x00\x00\xbf"),
        (b"base64", b"AACAPwAAAL8="),
        (b"float", b"[1.0,-0.5]"),
    ]:
        flat = [b"id", b"a", b"status", b"done", b"embedding", content]
        result = codec.decode_result([*flat, b"encoding_format", encoding, b"v", b"1"])
        assert result.to_dict()["embedding"] == [1.0, -0.5]


def test_embed_keeps_order_runs_equal_texts_once_and_leaves_nothing_behind(roles, client, link):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    texts = [f"text {number % 1100}" for number in range(1200)]
    vectors = client.embed(iter(texts), dimensions=64)
    assert len(engine.seen) == 1100
    assert not link.call("KEYS", link.keys.out("*"))
    assert vectors[1107] == vectors[7] == client.embed(["text 7"], dimensions=64)[0] != vectors[8]
    assert vectors[1107] is not vectors[7]
    assert client.embed([]) == []


def test_rerank_and_the_async_client(echo_pipeline, client, redis_url, queue):
    documents = ["a b", "", "a", ""]
    assert client.rerank("a b", documents) == [1, 0, 0.5, 0]

    async def both():
        async with AsyncClient(redis_url, queue) as own:
            return await asyncio.gather(own.rerank("a b", documents), own.embed(["a b"]))

    assert asyncio.run(both()) == [[1, 0, 0.5, 0], client.embed(["a b"])]


def test_bad_texts_are_named(echo_pipeline, client):
    for texts, words in [("one", "list of texts"), (["a", ""], "text 1"), ([None], "text 0")]:
        with pytest.raises(InvalidRequest, match=words):
            client.embed(texts)
    with pytest.raises(RequestFailed, match=r"text 0.*dimensions"):
        client.embed(["a"], dimensions=999)


def test_map_gives_each_row_the_defaults_of_its_kind(echo_pipeline, client):
    rows = ["a b c", {"embed": "a"}, {"query": "a", "document": "a"}]
    text, vector, pair = client.map(rows, max_tokens=1, dimensions=4)
    assert (text.text, len(vector.embedding), pair.score) == ("a", 4, 1)
    assert "text" not in vector.to_dict()


def test_model_that_is_asked_for_another_kind_says_what_it_can_do(roles, client):
    engine = EchoEngine(EngineSettings(model=ECHO_MODEL))
    roles.aggregator()
    roles.worker(engine)
    result = client.submit(classify="a").result(10)
    assert (result.error_code, result.error_field) == ("unsupported", "classify")
    assert "cannot classify texts" in result.error
    assert "to embed texts, give 'embed'" in result.error

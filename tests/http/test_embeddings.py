from array import array

import pytest

from blockq import Result
from blockq.producer.openai.embeddings import parse_embeddings_call, pooled_reply
from blockq.settings.engine import ECHO_MODEL
from tests.http.services import await_batch, lines, start_batch
from tests.support.servers import eventually

EMBEDDINGS = "/v1/embeddings"


def test_official_client_gets_vectors_in_every_form(gate, api, client, link):
    one, two, ids = (vector.tolist() for vector in client.embed(["one", "two words", "7 9"]))
    reply = api.embeddings.create(model=ECHO_MODEL, input=["one", "two words"])  # as base64
    assert [(item.index, item.embedding) for item in reply.data] == [(0, one), (1, two)]
    assert (reply.model, reply.usage.total_tokens) == ("blockq:echo", 3)
    for given, expected in [("one", [one]), ([7, 9], [ids]), ([[7, 9], [7, 9]], [ids, ids])]:
        reply = api.embeddings.create(
            model=ECHO_MODEL,
            input=given,
            encoding_format="float",
            extra_body={"model_token_ids": True},
        )
        assert [item.embedding for item in reply.data] == expected
    assert (
        len(api.embeddings.create(model=ECHO_MODEL, input="a", dimensions=8).data[0].embedding) == 8
    )
    eventually(lambda: not link.call("KEYS", link.keys.out("*")))


def test_rerank_sorts_and_keeps_the_best(gate, gateway):
    body = {"query": "a b", "documents": ["", {"text": "a b"}, "a"]}
    ranked = gateway.http.post("/v1/rerank", json=body).json()["results"]
    assert [(item["index"], item["relevance_score"]) for item in ranked] == [
        (1, 1),
        (2, 0.5),
        (0, 0),
    ]
    body |= {"top_n": 1, "return_documents": True}
    assert gateway.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": 1, "relevance_score": 1, "document": {"text": "a b"}}
    ]


def test_ids_of_an_unknown_tokenizer_are_refused_with_the_way_out(gateway):
    for ids in ([7, 9], [[7, 9]], ["a", [7]]):
        error = gateway.http.post(EMBEDDINGS, json={"input": ids}).json()["error"]
        assert error["param"] == "input" and "model_token_ids" in error["message"]
        assert "check_embedding_ctx_length=False" in error["message"]


def test_options_of_usual_clients_take_effect(gate, gateway, client):
    idle = {"priority": 0, "request_id": "r", "add_special_tokens": True, "use_activation": True}
    for options, kept in [
        ({"truncate_prompt_tokens": -1, "input_type": "search_query", **idle}, "a b c"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "left"}, "b c"),
        ({"truncate_prompt_tokens": 2, "truncate": "END", "encoding_type": "float"}, "a b"),
    ]:
        (item,) = gateway.http.post(EMBEDDINGS, json={"input": "a b c"} | options).json()["data"]
        assert item["embedding"] == pytest.approx(client.embed([kept])[0].tolist())
    document = {"title": "a", "text": "b c", "year": 7}
    for route, options, score in [
        ("/v1/rerank", idle, 0.5),
        ("/v1/rerank", {"rank_fields": ["title", "year"], "max_chunks_per_doc": 10}, 0.5),
        ("/rerank", {"rank_fields": ["title", "text"], "max_tokens_per_doc": 0}, 0.75),
        ("/v2/rerank", {"max_tokens_per_doc": 1}, 0.25),
    ]:
        body = {"query": "a b c 7", "documents": [document], "return_documents": True}
        (item,) = gateway.http.post(route, json=body | options).json()["results"]
        assert (item["relevance_score"], item["document"]) == (score, document)


def test_normalize_scales_a_vector_that_the_model_does_not():
    call = parse_embeddings_call({"input": "a", "normalize": True})
    result = Result(id="a", status="done", embedding=array("f", [3, 4]))
    assert pooled_reply(call, [result], "m", "a")["data"][0]["embedding"] == pytest.approx(
        [0.6, 0.8]
    )


def test_bad_bodies_name_their_field(gate, gateway):
    for route, body, status, field in [
        ("embeddings", {}, 400, "input"),
        ("embeddings", {"input": []}, 400, "input"),
        ("embeddings", {"input": ["a", ""]}, 400, "input[1]"),
        ("embeddings", {"input": ["a", None]}, 400, "input[1]"),
        ("embeddings", {"input": ["a"] * 2049}, 413, "input"),
        ("embeddings", {"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ("embeddings", {"input": "a", "dimensions": 999}, 400, "dimensions"),
        ("embeddings", {"input": "a", "max_tokens": 3}, 400, "max_tokens"),
        ("embeddings", {"input": "a", "max_tokens": 256}, 400, "max_tokens"),
        ("embeddings", {"input": "a", "add_special_tokens": False}, 400, "add_special_tokens"),
        ("embeddings", {"input": "a", "normalize": False}, 400, "normalize"),
        ("embeddings", {"input": "a", "input_type": "image"}, 400, "input_type"),
        ("embeddings", {"input": "a", "embed_dtype": ["float16"]}, 400, "embed_dtype"),
        (
            "embeddings",
            {"input": "a", "truncate": "END", "truncation_side": "left"},
            400,
            "truncate",
        ),
        (
            "embeddings",
            {"input": "a b", "truncate": "NONE", "truncate_prompt_tokens": 1},
            400,
            "truncate",
        ),
        ("embeddings", {"messages": [{"role": "user", "content": "a"}]}, 400, "messages"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "documents[0]"),
        ("rerank", {"query": "a", "documents": ["b"], "rank_fields": ["x"]}, 400, "rank_fields"),
        ("rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, 400, "instruction"),
        ("rerank", {"documents": ["a"]}, 400, "query"),
        ("rerank", {"query": "a", "documents": "b"}, 400, "documents"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("rerank", {"query": "a" * 100_000, "documents": ["b"] * 2000}, 413, "query"),
    ]:
        response = gateway.http.post(f"/v1/{route}", json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (status, field), body


@pytest.mark.parametrize("repeats", [1, 2], ids=["in order", "planned"])
def test_batch_rows_embed_one_text_or_several(gate, services, api, client, repeats):
    services.jobs()
    inputs = [["a", "b c", "d"], *["a"] * repeats, ["e", ""], ["a", "f"]]
    rows = [
        {"custom_id": str(at), "url": EMBEDDINGS, "body": {"input": given}}
        for at, given in enumerate(inputs)
    ]
    batch = await_batch(api, start_batch(api, rows, endpoint=EMBEDDINGS))
    assert (batch.request_counts.completed, batch.request_counts.failed) == (2 + repeats, 1)
    for line in lines(api, batch.output_file_id):
        given = inputs[int(line["custom_id"])]
        found = [item["embedding"] for item in line["response"]["body"]["data"]]
        assert found == [vector.tolist() for vector in client.embed(list(given))]
    assert "input[1]" in lines(api, batch.error_file_id)[0]["error"]["message"]

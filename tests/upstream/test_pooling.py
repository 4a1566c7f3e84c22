"""Each server's own ways of embedding and reranking."""

import pytest

from tests.engine.driving import one, run
from tests.upstream.llama_server import LlamaServer
from tests.upstream.tiny_gguf import write_random_model

CONTEXT = 8


def vllm(call):
    """Its vector tells how many words it read."""
    count = len(call.body["input"][0].split())
    if "dimensions" in call.body:
        return call.reply(400, {"error": "Model 'm' does not support Matryoshka embeddings"})
    if (most := call.body.get("truncate_prompt_tokens", count)) > CONTEXT:
        return call.reply(400, {"error": f"This model's maximum context length is {CONTEXT}"})
    count = min(count, CONTEXT if most == -1 else most)
    return call.reply(200, {"data": [{"embedding": [count, 9]}], "usage": {"prompt_tokens": count}})


def test_sglangs_reranker_scores_an_empty_document_too(server, connect):
    def script(call):
        if not (document := call.body["documents"][0]).strip():
            return call.reply(400, {"message": "Each document must be a non-empty string"})
        return call.reply(200, [{"score": len(document), "meta_info": {"prompt_tokens": 5}}])

    server.owner, server.script = "sglang", script
    rows = [{"query": "q", "document": document} for document in ("abc", "")]
    ends = [outcome.end for outcome in run(connect(server.url), *rows)]
    assert [(end.score, end.prompt_tokens) for end in ends] == [(3, 5), (1, 5)]


@pytest.mark.parametrize(
    ("words", "given", "read"),
    [
        (5, {"truncate_prompt_tokens": 6}, 5),
        (5, {"truncate_prompt_tokens": 3}, 3),
        (20, {"truncate_prompt_tokens": 99}, CONTEXT),
        (20, {"truncate": "start"}, CONTEXT),
    ],
)
def test_vllm_cuts_as_it_is_asked_and_is_sent_no_dimensions(server, connect, words, given, read):
    server.owner, server.context, server.script = "vllm", CONTEXT, vllm
    end = one(connect(server.url), embed="a " * words, dimensions=1, **given).end
    assert (list(end.vector), end.truncated) == ([read], read < words)
    assert (server.bodies[-1].get("truncation_side") == "left") == ("truncate" in given)


def test_cut_that_is_forbidden_or_that_the_server_cannot_make_is_refused(server, connect):
    server.script = vllm
    failed = one(connect(server.url, upstream_kind="vllm"), embed="a " * 20, truncate="none").end
    assert failed.error_code == "context_length_exceeded"
    engine = connect(server.url)
    for given in {"truncate": "end"}, {"truncate_prompt_tokens": 3}:
        assert not one(engine, embed="a", **given).end.truncated
        assert [one(engine, embed="a " * 20, **given).end.field] == [*given]


@pytest.mark.parametrize("number", [None, 1e39, float("nan")])
def test_vector_that_is_not_finite_fails_its_request(server, connect, number):
    server.script = lambda call: call.reply(
        200, {"data": [{"embedding": [1, 1 if call.is_check else number]}]}
    )
    assert one(connect(server.url), embed="a").end.error_code == "upstream_error"


def test_text_too_long_for_llama_server_fails_at_once_and_alone(tmp_path, connect):
    write_random_model(model := tmp_path / "tiny.gguf")
    llama = LlamaServer(model, "--embeddings", "--pooling", "mean")
    try:
        long, short = run(connect(llama.url), {"embed": "a" * 700}, {"embed": "a"})
    finally:
        llama.kill()
    assert (long.end.error_code, len(short.end.vector)) == ("context_length_exceeded", 64)

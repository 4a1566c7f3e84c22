"""An embedder, a reranker, a model that thinks and calls tools, and one that cannot start."""

import json
import math

import pytest

import blockq
from blockq.protocol.errors import SetupError
from tests.engine.driving import SMOL

TEXTS = ["A cat sleeps.", "Oslo is in Norway. " * 100]
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]


def test_vectors_are_those_of_our_own_engine(serve):
    model, rows = "sentence-transformers/all-MiniLM-L6-v2", [{"embed": text} for text in TEXTS]
    with serve(model, dtype="float32") as (client, _):
        theirs = list(client.map(rows))
    with blockq.local(model, engine="native", dtype="float32") as client:
        ours = list(client.map(rows))
    for one, other in zip(theirs, ours, strict=True):
        assert math.dist(one.embedding, other.embedding) < 0.01
        assert (one.identity, one.truncated) == (other.identity, other.truncated)


def test_scores_are_those_of_our_own_engine(serve):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    rows = [{"query": "Where is Oslo?", "document": text} for text in TEXTS]
    with serve(model, dtype="float32") as (client, _):
        theirs = [result.score for result in client.map(rows)]
    with blockq.local(model, engine="native", dtype="float32") as client:
        assert theirs == pytest.approx([result.score for result in client.map(rows)], abs=0.02)


def test_server_that_cannot_start_gives_its_reason(serve):
    with pytest.raises(SetupError, match=r"vLLM cannot start: .*heads") as raised:
        serve(SMOL, tensor_parallel=2).__enter__()
    assert "Traceback" not in str(raised.value)


def test_model_thinks_within_its_budget_and_calls_a_tool(serve):
    def chat(*turns, **fields):
        messages = [{"role": role, "content": text} for role, text in turns]
        return {"messages": messages, "temperature": 0, "max_tokens": 30} | fields

    plain, thinking = (
        ("system", f"/system_override Be brief. /{x}") for x in ("no_think", "think")
    )
    question = "user", "What is 2 + 2?"
    rows = [
        chat(thinking, question, max_reasoning_tokens=6, max_tokens=14),
        chat(plain, question, max_tokens=6),
        chat(("user", "How is the weather in Oslo?"), tools=TOOLS, reasoning_effort="none"),
    ]
    with serve("HuggingFaceTB/SmolLM3-3B", "--max-model-len 1024", kv_memory_mb=400) as (client, _):
        thought, answered, called = client.map(rows)
    assert thought.reasoning and thought.text and "think>" not in thought.text
    assert answered.text and not answered.reasoning
    (call,) = called.tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

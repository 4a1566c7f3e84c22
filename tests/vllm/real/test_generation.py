import json
import math
import os
import signal

import pytest
import torch
from transformers import AutoTokenizer

from tests.cli.shell import alive, children
from tests.engine.driving import SMOL
from tests.support.adapters import adapter, with_peft
from tests.support.servers import eventually

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"
GREEDY = {"max_tokens": 8, "temperature": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return adapter(SMOL, tmp_path_factory.mktemp("tuned"), r=20, target_modules=["v_proj"])


@pytest.fixture(scope="module")
def served(serve, tuned):
    with serve(SMOL, dtype="float32", lora={"tuned": tuned}, kv_memory_mb=512) as served:
        yield served


@pytest.fixture
def client(served):
    return served[0]


def descendants(pid):
    return {below for each in children(pid) for below in (each, *descendants(each))}


def logprob(model, text, more):
    encode = AutoTokenizer.from_pretrained(SMOL).encode
    first, rest = encode(text), encode(more)
    with torch.no_grad():
        scores = model(torch.tensor([first + rest])).logits[0].log_softmax(-1)
    return sum(scores[len(first) - 1 + at, token].item() for at, token in enumerate(rest))


def test_chat_is_the_same_whole_and_streamed(client):
    whole = client.generate(messages=CHAT, **GREEDY)
    assert "Paris" in whole.text and whole.prompt_tokens > 10
    handle = client.submit(messages=CHAT, stream=True, priority="interactive", **GREEDY)
    assert "".join(handle.stream()) == whole.text


def test_variants_stops_and_logprobs(client):
    result = client.generate(PROMPT, n=2, seed=1, max_tokens=4, logprobs=2, priority="bulk")
    assert [len(choice["logprobs"][0]["top"]) for choice in result.choices] == [2, 2]
    assert client.generate(PROMPT, stop=["."], **GREEDY).text == " Paris"


def test_labels_have_the_scores_of_the_model_or_of_its_adapter(client, tuned):
    labels = [" Paris", " not Oslo"]
    for name, model in ((SMOL, with_peft(SMOL)), ("tuned", with_peft(SMOL, tuned))):
        result = client.generate(PROMPT, labels=labels, model=name)
        expected = {label: logprob(model, PROMPT, label) for label in labels}
        assert all(math.isclose(result.scores[x], expected[x], abs_tol=0.02) for x in labels)
        assert result.text == max(labels, key=expected.get)


def test_labels_follow_a_chat(client):
    assert client.generate(messages=CHAT, labels=["The capital", "Banana"]).text == "The capital"


def test_adapter_changes_a_generated_answer(client):
    own, other = (client.generate(PROMPT, model=x, logprobs=0, **GREEDY) for x in (SMOL, "tuned"))
    assert own.logprobs != other.logprobs and own.identity != other.identity


@pytest.mark.parametrize("given", [{"messages": CHAT}, {"prompt": PROMPT}])
def test_answer_fits_its_schema(client, given):
    result = client.generate(**given, json_schema=CITY, max_tokens=40, temperature=0)
    assert json.loads(result.text)["city"] in ("Paris", "Oslo")


def test_model_that_knows_no_tools_makes_a_required_call(client):
    tools = [{"type": "function", "function": {"name": "visit", "parameters": CITY}}]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    result = client.generate(messages=CHAT, tools=tools, max_tokens=60, **fields)
    assert [call["function"]["name"] for call in result.tool_calls] == ["visit"]


def test_prompt_beyond_the_context_is_refused_and_a_shared_start_is_reported(client):
    results = list(client.map([{"prompt": "a " * 9000, "max_tokens": 1}]))
    assert results[0].error_code == "context_length_exceeded"
    shared = "one two three " * 50
    cached = [client.generate(shared + end, max_tokens=1).cached_tokens for end in "ab"]
    assert cached[0] == 0 < cached[1]


def test_stream_goes_on_after_the_engine_is_killed_and_nothing_outlives_the_worker(served):
    client, pipeline = served
    fields = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    expected, worker = client.generate(PROMPT, **fields).text, pipeline.pids["worker"]
    pieces, first = client.submit(PROMPT, stream=True, **fields).stream(), descendants(worker)
    text = next(pieces)
    os.kill(max(first), signal.SIGKILL)  # its youngest process holds the model
    assert text + "".join(pieces) == expected
    second = descendants(worker)
    assert len(second) >= 3 and not any(map(alive, first - second))
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not any(map(alive, second)), seconds=10)

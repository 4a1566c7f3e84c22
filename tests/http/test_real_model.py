"""What the echo engine cannot show, on a tiny model with random weights."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from blockq import Client
from tests.http.services import Services, user
from tests.support.roles import Roles
from tests.support.tiny_models import tiny_model

QUEUE = "http-real-model"


@pytest.fixture(scope="module")
def api(shared_redis, tmp_path_factory):
    roles = Roles(shared_redis.url, QUEUE)
    with Services(shared_redis.url, QUEUE) as services:
        services.callback(roles.close)
        roles.aggregator()
        model = tiny_model("llama", tmp_path_factory.mktemp("model"))
        roles.worker(model=model, kv_memory_mb=16, alias="any")
        yield services.gateway().api()


def test_seeded_completion_equals_the_sdk(api, shared_redis):
    fields = {"prompt": "Hello", "max_tokens": 12, "temperature": 1.0, "seed": 7, "logprobs": 2}
    with Client(shared_redis.url, QUEUE) as client:
        expected = client.generate(**fields)
    body = api.completions.with_raw_response.create(model="any", **fields).http_response.json()
    (choice,) = Completion.model_validate(body, strict=True).choices
    assert choice.text == expected.text
    assert choice.logprobs.tokens == [token["token"] for token in expected.logprobs]
    assert choice.logprobs.token_logprobs == pytest.approx(
        [token["logprob"] for token in expected.logprobs], abs=1e-3
    )


def test_streamed_variants_and_logprobs_equal_the_whole_reply(api):
    fields = {"model": "any", "messages": user("Hi"), "n": 2, "seed": 1, "temperature": 1.0}
    fields |= {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 10}
    body = api.chat.completions.with_raw_response.create(**fields).http_response.json()
    whole = ChatCompletion.model_validate(body, strict=True)
    parts = [chunk.choices[0] for chunk in api.chat.completions.create(**fields, stream=True)]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        tokens = [token for part in own if part.logprobs for token in part.logprobs.content]
        assert [t.token for t in tokens] == [t.token for t in choice.logprobs.content]
        assert {len(token.top_logprobs) for token in tokens} == {3}


def test_response_format_constrains_the_answer(api):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wrapper = {"name": "verdict", "schema": schema | {"additionalProperties": False}}
    reply = api.chat.completions.create(
        model="any",
        messages=user("Hi"),
        max_tokens=64,
        response_format={"type": "json_schema", "json_schema": wrapper},
    )
    assert json.loads(reply.choices[0].message.content) in ({"ok": True}, {"ok": False})


def test_labels_are_scored(api):
    reply = api.completions.create(model="any", prompt="Hi", extra_body={"labels": ["yes", "no"]})
    (choice,) = reply.choices
    assert set(choice.scores) == {"yes", "no"}
    assert choice.text == max(choice.scores, key=choice.scores.get)


def test_prompt_past_the_context_has_openai_code(api):
    with pytest.raises(openai.BadRequestError) as caught:
        api.completions.create(model="any", prompt="x" * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_counted_input_tokens_are_those_of_the_real_call(api):
    earlier = api.responses.create(model="any", input="Hello", max_output_tokens=2)
    tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
    counts = []
    for body in (
        {},
        {"instructions": "Be brief."},
        {"previous_response_id": earlier.id},
        {"tools": tools, "tool_choice": "required"},
    ):
        body |= {"model": "any", "input": "Hi"}
        counted = api.responses.input_tokens.count(**body)
        usage = api.responses.create(**body, max_output_tokens=3).usage
        assert counted.object == "response.input_tokens"
        assert counted.input_tokens == usage.input_tokens
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        counts.append(counted.input_tokens)
    assert min(counts[1:]) > counts[0]
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.input_tokens.count(model="any", input="x" * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_variants_count_their_prompt_once(api):
    fields = {"model": "any", "messages": user("Count me. " * 8), "max_tokens": 2}
    one, three = (
        api.chat.completions.create(**fields, n=n, extra_body={"ignore_eos": True}).usage
        for n in (1, 3)
    )
    assert (three.prompt_tokens, three.completion_tokens) == (one.prompt_tokens, 6)
    assert three.prompt_tokens_details.cached_tokens <= three.prompt_tokens

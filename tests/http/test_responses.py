import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pydantic import TypeAdapter

from blockq import InvalidRequest
from blockq.producer.openai.responses import parse_response_call
from blockq.protocol.request import parse_request
from tests.http.services import await_batch, lines, start_batch, user
from tests.support.servers import eventually

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}]
FIELDS = sorted(response_create_params.ResponseCreateParamsStreaming.__annotations__)


def contents(response):
    thoughts, message, call = response.output
    return thoughts.content[0].text, message.content[0].text, call.name, json.loads(call.arguments)


def ended(api, response):
    def look():
        found = api.responses.retrieve(response.id)
        return found.status not in ("queued", "in_progress") and found

    return eventually(look)


def test_response_is_the_same_whole_streamed_stored_and_in_a_batch(gateway, api, services, gate):
    body = {"model": "any", "input": "a b", "tools": TOOLS}
    whole = Response.model_validate(gateway.http.post(PATH, json=body).json(), strict=True)
    with api.responses.stream(**body) as stream:
        deltas = [(e.type.split(".")[1], e.delta) for e in stream if e.type.endswith(".delta")]
        streamed = stream.get_final_response()
    assert deltas == [
        *[("reasoning_text", "Let me"), ("reasoning_text", " see.")],
        *[("output_text", "a"), ("output_text", " b")],
        ("function_call_arguments", '{"city": "Köln"}'),
    ]
    services.jobs()
    batch = start_batch(api, [{"custom_id": "1", "url": PATH, "body": body}], endpoint=PATH)
    (line,) = lines(api, await_batch(api, batch).output_file_id)
    batched = Response.model_validate(line["response"]["body"], strict=True)
    for response in (whole, streamed, api.responses.retrieve(streamed.id), batched):
        assert contents(response) == ("Let me see.", "a b", "weather", {"city": "Köln"})
        assert (response.status, response.usage.output_tokens) == ("completed", 2)


def test_every_event_has_the_official_shape_and_the_next_number(gateway, gate):
    body = {"input": "a\u2028b", "tools": TOOLS, "stream": True}
    text = gateway.http.post(PATH, json=body).text
    data = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(data, strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.item for e in events if e.type.endswith("item.done")] == events[-1].response.output


def test_previous_response_brings_the_conversation_but_not_its_instructions(api, services, gate):
    first = api.responses.create(model="any", input="a", instructions="Be brief.", tools=TOOLS)
    assert gate.seen[0].messages == [{"role": "system", "content": "Be brief."}, *user("a")]
    answer = {"type": "function_call_output", "call_id": "call_weather", "output": "rain"}
    other = services.gateway().api()
    second = other.responses.create(model="any", input=[answer], previous_response_id=first.id)
    api.responses.create(model="any", input=[*user("a"), *first.output, answer], store=False)
    assert gate.seen[1].messages == gate.seen[2].messages
    asked, turn, answered = gate.seen[1].messages
    assert [asked] == user("a")
    assert (turn["reasoning"], turn["content"], len(turn["tool_calls"])) == ("Let me see.", "a", 1)
    assert answered == {"role": "tool", "tool_call_id": "call_weather", "content": "rain"}

    api.responses.delete(first.id)
    api.responses.create(model="any", input="b", previous_response_id=second.id)
    assert [m["content"] for m in gate.seen[-1].messages] == ["a", "a", "rain", "rain", "b"]
    listed = api.responses.input_items.list(second.id, order="asc", limit=2)
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in listed] == kinds
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model="any", input="b", previous_response_id=first.id)
    assert caught.value.code == "previous_response_not_found"


def test_cut_answer_is_incomplete_and_a_failure_is_an_error(api, gate, client):
    cut = api.responses.create(model="any", input="a b c", max_output_tokens=2, store=False)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.NotFoundError):
        api.responses.retrieve(cut.id)
    with pytest.raises(openai.BadRequestError, match="real model"):
        api.responses.create(model="any", input="a", top_logprobs=1, stream=True)
    stream = api.responses.create(model="any", input="a hold", stream=True)
    client.handle(next(stream).response.id).cancel()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)


def test_background_response_outlives_its_gateway(services, roles):
    first = services.gateway()
    queued = first.api().responses.create(model="any", input="a b", background=True)
    bad = first.api().responses.create(model="any", input="a", background=True, top_logprobs=1)
    first.stop()
    api = services.gateway().api()
    assert queued.status == api.responses.retrieve(queued.id).status == "queued"
    with pytest.raises(openai.BadRequestError, match="a response that is queued"):
        api.responses.create(model="any", input="c", previous_response_id=queued.id)
    roles.aggregator()
    roles.worker(alias="any")
    assert ended(api, queued).output_text == "a b"
    assert api.responses.cancel(queued.id).status == "completed"
    failed = Response.model_validate(ended(api, bad).to_dict(), strict=True)
    assert (failed.status, failed.error.type) == ("failed", "unsupported")


def test_background_response_is_cancelled_and_deleted(api, gate, link):
    one, two = (api.responses.create(model="", input="hold", background=True) for _ in range(2))
    eventually(lambda: api.responses.retrieve(one.id).status == "in_progress")
    assert api.responses.cancel(one.id).status == api.responses.cancel(one.id).status == "cancelled"
    for response in (one, two):
        api.responses.delete(response.id)
    eventually(lambda: not gate.holding())
    assert link.call("KEYS", link.keys["*resp*"]) == []


def test_background_stream_goes_on_where_its_reader_left(api, gate):
    with api.responses.create(model="", input="a hold b", background=True, stream=True) as stream:
        before = [next(stream) for _ in range(5)]
    assert before[-1].delta == "a"
    response_id = before[0].response.id
    resumed = api.responses.retrieve(response_id, stream=True, starting_after=4)
    gate.open.set()
    after = list(resumed)
    assert after[-1].response.output_text == "a hold b"
    assert before + after == list(api.responses.retrieve(response_id, stream=True))


def test_tenants_have_their_own_responses_and_their_own_room(services, echo_pipeline):
    gateway = services.gateway(api_keys="ann:key-a,bob:key-b", max_responses_mb=0.01)
    ann, bob = gateway.api("key-a"), gateway.api("key-b")
    his = bob.responses.create(model="any", input="a")
    for call in (ann.responses.retrieve, ann.responses.delete, ann.responses.cancel):
        with pytest.raises(openai.NotFoundError):
            call(his.id)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        ann.responses.create(model="any", input="a", previous_response_id=his.id)

    kept = ann.responses.create(model="any", input="x" * 6000, background=True)
    with pytest.raises(openai.APIStatusError, match="--max-responses-mb"):
        ann.responses.create(model="any", input="x" * 6000, background=True)
    old, new = (ann.responses.create(model="any", input="x" * 3000) for _ in range(2))
    with pytest.raises(openai.NotFoundError):
        ann.responses.retrieve(old.id)
    assert ann.responses.retrieve(new.id) == new
    assert ended(ann, kept).status == bob.responses.retrieve(his.id).status == "completed"


def test_fields_become_those_of_a_chat_request():
    schema = {"type": "integer"}
    body = {"input": "a", "max_output_tokens": 5, "reasoning": {"effort": "none"}, "seed": 1}
    body |= {"text": {"format": {"type": "json_schema", "name": "n", "schema": schema}}}
    body |= {"tools": TOOLS, "tool_choice": {"type": "function", "name": "weather"}}
    request = parse_request(parse_response_call(body, "resp_1").requests[0])
    assert (request.max_tokens, request.reasoning_effort, request.seed) == (5, "none", 1)
    assert (request.json_schema, request.must_call) == (schema, True)
    assert request.callable_tools[0]["function"]["parameters"] == {"type": "object"}


def test_bad_calls_name_the_field_as_the_caller_spells_it(gateway):
    for field, body in {
        "input": {"input": None},
        "input[0].content[0].type": {"input": user([{"type": "input_file"}])},
        "input[0].type": {"input": [{"type": "web_search_call", "id": "x"}]},
        "input[0].call_id": {"input": [{"type": "function_call_output", "output": "x"}]},
        "instructions": {"instructions": "\ud83d"},
        "max_output_tokens": {"max_output_tokens": -1},
        "reasoning.effort": {"reasoning": {"effort": "some"}},
        "tools[0].type": {"tools": [{"type": "web_search"}]},
        "tools[0].name": {"tools": [{"type": "function", "name": "a b"}]},
        "conversation": {"conversation": "conv_1"},
        "background": {"background": True, "store": False},
    }.items():
        reply = gateway.http.post(PATH, content=json.dumps({"input": "a"} | body))
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
        assert repr(field) in reply.json()["error"]["message"]


_WORDS = st.sampled_from(["type", "text", "role", "user", "content", "format", "function", "name"])
_VALUES = st.recursive(
    st.booleans() | st.integers(-1, 3) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(FIELDS), _VALUES, max_size=2))
def test_any_field_of_the_official_client_is_accepted_or_refused_in_words(body):
    try:
        request = parse_request(parse_response_call({"input": "a"} | body, "").requests[0])
    except InvalidRequest as error:
        assert error.field
        assert error.error_code != "unknown_field"
    else:
        assert request.messages

"""What agents send back from turn to turn: references, refusals, and their tools' rules."""

import openai
import pytest

from blockq import InvalidRequest
from blockq.producer.openai.batch import parse_batch_row
from blockq.producer.openai.calls import CHAT, RESPONSES
from blockq.protocol import limits
from blockq.protocol.request import parse_request
from tests.http.services import user
from tests.support.pictures import image_part, picture, url_of

FLAT = [{"type": "function", "name": name} for name in "abc"]
NESTED = [{"type": "function", "function": {"name": name}} for name in "abc"]


def parsed(url, **body):
    body = {"messages" if url == CHAT else "input": user("Hi")} | body
    return parse_request(parse_batch_row({"custom_id": "1", "url": url, "body": body}).requests[0])


def allowing(tools, mode="auto"):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(api, gate, mode):
    reply = api.chat.completions.create(
        model="any", messages=user("Hi"), tools=NESTED, tool_choice=allowing(NESTED[1:], mode)
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["b", "c"]
    choice = {"type": "allowed_tools", "mode": mode, "tools": FLAT[1:]}
    response = api.responses.create(model="any", input="Hi", tools=FLAT, tool_choice=choice)
    assert [item.name for item in response.output[2:]] == ["b", "c"]
    assert (response.tool_choice.mode, len(response.tools)) == (mode, 3)
    assert [request.must_call for request in gate.seen] == [mode == "required"] * 2


def test_no_allowed_tool_means_no_call():
    assert not parsed(CHAT, tools=NESTED, tool_choice=allowing([])).callable_tools


@pytest.mark.parametrize(
    ("tools", "choice", "words"),
    [
        (NESTED[:1], allowing(NESTED[1:]), r"tools\[0\]' names 'b', which is not in 'tools'"),
        (NESTED, allowing([], "required"), "is empty"),
        (NESTED, allowing(NESTED, "none"), "mode' must be"),
        (NESTED, allowing([{"type": "mcp"}]), "not supported as 'mcp'"),
        (NESTED, {"type": "allowed_tools"}, "must be an object"),
        (None, allowing(NESTED), "needs 'tools'"),
    ],
)
def test_bad_allowed_tools_are_named(tools, choice, words):
    with pytest.raises(InvalidRequest, match=words):
        parsed(CHAT, tools=tools, tool_choice=choice)


def test_strict_has_the_default_of_each_api():
    assert not parsed(CHAT, tools=NESTED).prefer_strict
    request = parsed(RESPONSES, tools=[FLAT[0] | {"strict": False}, FLAT[1] | {"strict": True}])
    assert request.prefer_strict
    assert [tool["function"]["strict"] for tool in request.tools] == [False, True]


def test_an_earlier_refusal_is_what_the_assistant_said():
    part, wanted = {"type": "refusal", "refusal": "No."}, [{"role": "assistant", "content": "No."}]
    for turn in ({"content": [part]}, {"content": None, "refusal": "No."}, {"refusal": "No."}):
        messages = [{"role": "assistant", **turn}]
        assert parsed(CHAT, messages=messages).messages == wanted
        assert parse_request({"messages": messages}).messages == wanted
    assert parsed(RESPONSES, input=[{"role": "assistant", "content": [part]}]).messages == wanted
    both = [{"role": "assistant", "content": "Well.", "refusal": "No."}]
    assert parsed(CHAT, messages=both).messages[0]["content"] == "Well.\nNo."
    with pytest.raises(InvalidRequest, match="from the assistant"):
        parsed(CHAT, messages=user([part]))


def test_a_tools_output_may_hold_images(api, gate):
    url, call = url_of(picture(0)), {"type": "function_call_output", "call_id": "1"}
    parts = [image_part(url), {"type": "text", "text": "Seen"}]
    answer = {"role": "tool", "tool_call_id": "1", "content": parts}
    reply = api.chat.completions.create(model="any", messages=[answer])
    assert reply.choices[0].message.content == "[image]\nSeen"
    output = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Seen"}]
    first = api.responses.create(model="any", input=[call | {"output": output}])
    api.responses.create(model="any", input="And?", previous_response_id=first.id)
    assert [request.messages[0] for request in gate.seen] == [answer] * 3
    with pytest.raises(InvalidRequest, match=r"output\[1\]\.type.*'input_file'"):
        parsed(RESPONSES, input=[call | {"output": [output[0], {"type": "input_file"}]}])


def test_hints_change_no_request():
    hints = {"user": "u", "service_tier": "flex", "prompt_cache_options": {"ttl": "30m"}}
    chat = {"verbosity": "low", "prediction": {"type": "content", "content": "Hello"}}
    own = {"text": {"verbosity": "high"}, "image": {"context_compression": "auto"}}
    own |= {"background_options": {"completion_window": "2h"}, "reasoning": {"summary": "auto"}}
    plain = parse_request({"messages": user("Hi")})
    assert parsed(CHAT, **hints, **chat) == parsed(RESPONSES, **hints, **own) == plain
    assert parse_request({"messages": user("Hi"), **hints, **chat}) == plain
    with pytest.raises(InvalidRequest, match="prewarm"):
        parsed(RESPONSES, prompt_cache_options={"prewarm": True})


def test_references_stand_for_the_items_of_stored_responses(services, gate, monkeypatch):
    gateway = services.gateway(api_keys="ann:1,bob:2")
    ann, bob = gateway.api("1"), gateway.api("2")
    first = ann.responses.create(model="any", input="Hi", tools=FLAT[:1])
    items = [*ann.responses.input_items.list(first.id), *first.output]
    references = [{"type": "item_reference", "id": item.id} for item in items]
    answer = {"type": "function_call_output", "call_id": "call_a", "output": "rain"}
    ann.responses.create(model="any", input=[answer], previous_response_id=first.id)
    ann.responses.create(model="any", input=[*references, answer])
    ann.responses.create(model="any", input=[*({"id": item.id} for item in items), answer])
    assert [request.messages for request in gate.seen[2:]] == [gate.seen[1].messages] * 2

    for api, item_id in ((bob, items[0].id), (ann, items[0].id + "0"), (ann, "x")):
        with pytest.raises(openai.BadRequestError, match="no stored response") as caught:
            api.responses.create(model="any", input=[{"type": "item_reference", "id": item_id}])
        assert caught.value.param == "input[0].id"
    with pytest.raises(InvalidRequest, match="'item_reference' in a batch"):
        parsed(RESPONSES, input=references)
    monkeypatch.setattr(limits, "REQUEST_BYTES", 2000)
    with pytest.raises(openai.APIStatusError, match="refers to more"):
        ann.responses.create(model="any", input=references * 10)


def test_a_model_that_is_not_served_is_not_found_on_any_route(api, echo_pipeline):
    assert [model.id for model in api.models.list()] == ["blockq:echo", "any"]
    for call in (api.responses.create, api.responses.input_tokens.count):
        with pytest.raises(openai.NotFoundError, match="--alias"):
            call(model="gpt-5", input="Hi")
    with pytest.raises(openai.NotFoundError, match="--alias"):
        api.models.retrieve("gpt-5")

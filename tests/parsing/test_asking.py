"""What a model with no tools of its own is told, and held to."""

import pytest
from jsonschema import Draft202012Validator

from blockq.protocol.chat import tool_call
from blockq.worker.engine.text.parsing.asking import as_plain_turns, call_schema, with_description
from blockq.worker.engine.text.parsing.formats import HERMES, PLAIN_JSON
from tests.parsing.test_replies import JSON, SKY, TOOLS, chat, read


def holding(name, kind):
    """Each tool has its own definition of the same name, and refers to itself."""
    properties = {"x": {"$ref": "#/$defs/X"}, "more": {"$ref": "#"}}
    parameters = {"properties": properties, "$defs": {"X": {"type": kind}}}
    return {"function": {"name": name, "parameters": parameters}}


A, B = {"name": "a", "arguments": {"more": {"x": 1}}}, {"name": "b", "arguments": {"x": "1"}}


@pytest.mark.parametrize(
    ("fields", "valid", "invalid"),
    [
        ({"tool_choice": "required"}, [A, B, [A, B]], [[], A | {"name": "b"}, {"name": "a"}]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [A, B], [[A]]),
        ({"tool_choice": {"type": "function", "function": {"name": "b"}}}, [B], [A, [B]]),
        ({"json_schema": {"type": "integer"}}, [A, 1], ["1", A | {"arguments": {"y": 1}}]),
    ],
)
def test_schema_allows_exactly_the_calls_that_the_request_does(fields, valid, invalid):
    request = chat(tools=[holding("a", "integer"), holding("b", "string")], **fields)
    accepts = Draft202012Validator(call_schema(request)).is_valid
    assert [reply for reply in valid + invalid if accepts(reply)] == valid


def test_constrained_reply_is_read_as_calls_or_else_as_text():
    assert read(PLAIN_JSON, chat(), f" [{JSON}]") == ("", [SKY])
    assert read(PLAIN_JSON, chat(), '{"days": 2}') == ('{"days": 2}', [])


def test_earlier_calls_are_written_as_the_model_is_asked_to_write_them():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [tool_call("1", *SKY)] * 2},
        {"role": "tool", "content": "rain", "tool_call_id": "1"},
        {"role": "tool", "content": "sun", "tool_call_id": "2"},
    ]
    system, calls, answers = with_description(as_plain_turns(messages), TOOLS)
    assert system["content"].startswith("Be brief.\n\n") and '"sky"' in system["content"]
    assert read(HERMES, chat(), calls["content"]) == ("", [SKY, SKY]) and "tool_calls" not in calls
    assert (
        answers["role"] == "user" and "rain" in answers["content"] and "sun" in answers["content"]
    )

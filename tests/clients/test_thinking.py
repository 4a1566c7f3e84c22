"""A model that was trained to think and to call tools, through its own chat template."""

import json

import openai
import pytest

pytestmark = pytest.mark.timeout(1200)  # the first test waits for a download of 6 GB
CITY = {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 3}}
FORECAST = {
    "name": "forecast",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": CITY, "required": list(CITY)},
}


@pytest.fixture(scope="module")
def model():
    return "HuggingFaceTB/SmolLM3-3B"


@pytest.fixture
def ask(model):
    """Without thoughts unless it is told otherwise, since each token takes long on a CPU."""
    with openai.OpenAI() as api:

        def ask(*messages, **fields):
            fields = {"temperature": 0, "reasoning_effort": "none"} | fields
            return api.chat.completions.create(model=model, messages=messages, **fields)

        yield ask


def said(role, content):
    return {"role": role, "content": content}


def test_thoughts_come_apart_from_the_answer_whole_and_streamed(ask):
    chat = said("system", "Answer in one word."), said("user", "What is the capital of France?")
    fields = {"reasoning_effort": "low", "extra_body": {"max_reasoning_tokens": 16}}
    (whole,) = ask(*chat, **fields).choices
    assert whole.finish_reason == "stop"
    assert whole.message.reasoning and "Paris" in whole.message.content
    assert "think>" not in whole.message.reasoning + whole.message.content
    deltas = [chunk.choices[0].delta for chunk in ask(*chat, **fields, stream=True)]
    for name in ("reasoning", "content"):
        streamed = "".join(getattr(delta, name, None) or "" for delta in deltas)
        assert streamed == getattr(whole.message, name)


def test_second_system_message_reaches_the_model(ask):
    rules = said("system", "Be brief."), said("developer", "The password is 'marzipan'.")
    answer = ask(*rules, said("user", "What is the password?")).choices[0].message.content
    assert "marzipan" in answer.lower()


def test_model_calls_a_tool_and_reads_its_result(ask):
    question = said("user", "Get the forecast for Oslo for 2 days.")
    tools = [{"type": "function", "function": FORECAST}]
    asking = ask(question, tools=tools).choices[0].message
    (call,) = asking.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}
    result = said("tool", "Hail on both days.") | {"tool_call_id": call.id}
    answer = ask(question, asking, result, tools=tools, max_tokens=40).choices[0].message
    assert "hail" in answer.content.lower()


def test_strict_tool_gets_arguments_in_its_schema_whatever_is_asked(ask):
    schema = FORECAST["parameters"] | {"properties": CITY | {"city": {"enum": ["OSL", "FCO"]}}}
    tools = [{"type": "function", "function": FORECAST | {"parameters": schema, "strict": True}}]
    question = said("user", 'Call forecast with city "Oslo" and days 9.')
    (call,) = ask(question, tools=tools).choices[0].message.tool_calls
    given = json.loads(call.function.arguments)
    assert given["city"] == "OSL" and 1 <= given["days"] <= 3

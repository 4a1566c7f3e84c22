import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from blockq import InvalidRequest
from blockq.producer.openai.calls import CHAT, COMPLETIONS, parse_call
from blockq.protocol.fields import FIELDS
from blockq.protocol.request import parse_request
from tests.http.services import user

OPENAI_FIELDS = sorted(
    {
        *completion_create_params.CompletionCreateParamsStreaming.__annotations__,
        *chat_create_params.CompletionCreateParamsStreaming.__annotations__,
    }
)


def chat(**body):
    (fields,) = parse_call(CHAT, {"messages": user("Hi"), **body}).requests
    return fields


def test_defaults_that_clients_send_ask_for_nothing():
    defaults = {"tools": [], "tool_choice": "auto", "logit_bias": {}, "stop": [], "user": "u"}
    defaults |= {"logprobs": False, "top_logprobs": 0, "store": False, "best_of": 1, "seed": None}
    fields = chat(**defaults, response_format={"type": "text"})
    assert parse_request(fields).fields() == {"messages": user("Hi")}


def test_openai_fields_become_request_fields():
    schema = {"type": "integer"}
    assert chat(
        max_tokens=9,
        max_completion_tokens=5,
        logprobs=True,
        top_logprobs=3,
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        top_k=4,
    ) == {"messages": user("Hi"), "max_tokens": 5, "logprobs": 3, "json_schema": schema, "top_k": 4}


def test_a_reply_can_be_sent_back_as_a_message():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = {"role": "assistant", "content": "c", "refusal": None, "annotations": [], "audio": None}
    assert chat(messages=[{"role": "developer", "content": parts}, reply])["messages"] == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "c"},
    ]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"best_of": 3}, "'best_of' is not supported"),
        ({"messages": user([{"type": "input_audio"}])}, r"content\[0\].type.*'input_audio'"),
        ({"messages": [{"role": "function", "content": "x"}]}, "role.*'function'"),
        ({"response_format": {"type": "grammar"}}, "'grammar'"),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"max_token": 5}, "did you mean 'max_tokens'"),
        ({"prompt": "Hi"}, "'prompt' does not belong"),
        ({"messages": None}, "'messages' is missing"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(body, named):
    with pytest.raises(InvalidRequest, match=named):
        chat(**body)


@pytest.mark.parametrize("name", OPENAI_FIELDS)
def test_no_field_of_the_official_client_is_unknown(name):
    try:
        chat(**{name: "some value"})
    except InvalidRequest as error:
        assert error.error_code != "unknown_field"


_WORDS = st.sampled_from(["type", "text", "role", "user", "content", "json_schema", "schema", ""])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted({*OPENAI_FIELDS, *FIELDS})), _VALUES, max_size=2))
def test_any_body_is_accepted_or_refused_in_words(body):
    for endpoint, base in ((CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Hi"})):
        try:
            requests = [parse_request(one) for one in parse_call(endpoint, base | body).requests]
        except InvalidRequest as error:
            assert "field" in str(error)
        else:
            assert requests

import pytest

from blockq.protocol.errors import InvalidRequest
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.worker.engine.echo import EchoEngine
from tests.engine.driving import one

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi there"}]


@pytest.fixture
def echo():
    return EchoEngine(EngineSettings(model=ECHO_MODEL))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", ["a", "b"]),
        ("logprobs", 0),
        ("prompt_logprobs", 0),
        ("json_schema", {"type": "object"}),
        ("logit_bias", {"1": 1}),
        ("min_tokens", 1),
        ("tools", [{"function": {"name": "sky"}}]),
        ("chat_template_kwargs", {"a": 1}),
        ("max_reasoning_tokens", 5),
        ("continue_final_message", True),
    ],
)
def test_field_that_needs_a_model_is_refused_by_name(echo, name, value):
    with pytest.raises(InvalidRequest, match=f"'{name}' needs a real model"):
        one(echo, messages=CHAT, **{name: value})


def test_variants_metadata_and_what_only_shapes_a_draw_are_taken(echo):
    fields = {"n": 2, "metadata": "a", "reasoning_effort": "low", "top_k": 5, "ignore_eos": True}
    assert one(echo, messages=CHAT, **fields).texts == ["Hi there"] * 2

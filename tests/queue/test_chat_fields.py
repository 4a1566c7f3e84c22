"""Tools, thinking and log-likelihoods, as a request gives them and a result carries them."""

import numpy as np
import pytest

from blockq import InvalidRequest, Result
from blockq.protocol import codec
from blockq.protocol.chat import earlier_calls, tool_call
from blockq.protocol.request import parse_request, typed_fields
from blockq.protocol.result import Piece, joined

CHAT = [{"role": "user", "content": "Hi"}]
ANSWERED = [*CHAT, {"role": "assistant", "content": "Well,"}]
CALL = tool_call("c1", "f", {"city": "Zürich"})


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def turn(**keys):
    return {"messages": [{"role": "assistant", "content": "", **keys}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": "f"}, "tools"),
        ({"tools": ["f"]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"name": "f"}]}, "tools[0].function"),
        ({"tools": [tool(name="a b")]}, "tools[0].function.name"),
        ({"tools": [tool(), tool()]}, "tools[1].function.name"),
        ({"tools": [tool(description=1)]}, "tools[0].function.description"),
        ({"tools": [tool(input_schema={})]}, "tools[0].function.input_schema"),
        ({"tools": [tool(parameters={"type": "array"})]}, "tools[0].function.parameters.type"),
        ({"tools": [tool()], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [tool()], "tool_choice": tool(name="g")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool()], "labels": ["a"]}, "labels"),
        ({"tools": [tool()], "messages": None, "prompt": "p"}, "tools"),
        ({"max_reasoning_tokens": 0, "messages": None, "prompt": "p"}, "max_reasoning_tokens"),
        (turn(content=None), "messages[0].content"),
        (turn(tool_calls="f"), "messages[0].tool_calls"),
        (turn(tool_calls=[{"function": {}}]), "messages[0].tool_calls[0].function.name"),
        (turn(role="tool", tool_call_id=1), "messages[0].tool_call_id"),
        ({"chat_template_kwargs": {"chat_template": ""}}, "chat_template_kwargs.chat_template"),
        ({"reasoning_effort": "much"}, "reasoning_effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"whole_labels": True}, "whole_labels"),
    ],
)
def test_bad_value_is_refused_by_its_name(fields, named):
    with pytest.raises(InvalidRequest) as refusal:
        parse_request({"messages": CHAT, **fields})
    assert refusal.value.field == named


def test_values_that_ask_for_nothing_leave_the_request_the_same():
    idle = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "logit_bias": {}}
    idle |= {"min_tokens": 0, "chat_template_kwargs": {}, "prompt_logprobs": False}
    idle |= {"reasoning_effort": "none", "add_generation_prompt": True}
    assert parse_request({"prompt": "p", **idle}).fields() == {"prompt": "p"}


def test_fields_mean_the_same_as_text_and_survive_the_queue():
    texts = {"tools": '[{"function": {"name": "f"}}]', "tool_choice": "none", "max_tokens": "0"}
    texts |= {"logit_bias": '{"7": -100}', "prompt_logprobs": "true", "reasoning_effort": "low"}
    texts |= {"continue_final_message": "yes", "add_generation_prompt": "no"}
    typed = {"tools": [tool(strict=None)], "tool_choice": "none", "max_tokens": 0}
    typed |= {"logit_bias": {np.int64(7): -100}, "prompt_logprobs": 0, "reasoning_effort": "low"}
    request = parse_request({"messages": ANSWERED, "continue_final_message": True, **typed})
    assert parse_request({"messages": ANSWERED, **typed_fields(texts)}) == request
    assert codec.decode_entry([b"msgpack", codec.encode_entry(request)]) == request
    sealed = codec.encode_sealed(codec.Sealed(codec.FORMAT, request, 0))
    assert codec.decode_sealed(sealed).request == request


def test_earlier_calls_are_read_in_openais_form_and_in_transformers():
    for given in (CALL, {"id": "c1", "name": "f", "arguments": {"city": "Zürich"}}):
        [message] = parse_request(turn(content=None, tool_calls=[given])).messages
        assert (message["content"], earlier_calls(message)) == ("", [CALL])
    assert CALL["function"]["arguments"] == '{"city": "Zürich"}'


def stored(flat):
    return [part.encode() if isinstance(part, str) else part for part in flat]


def test_thoughts_and_calls_are_stored_only_where_there_are_some():
    plain = Result(id="r", status="done")
    assert not {"reasoning", "tool_calls", "prompt_logprobs"} & {*codec.encode_result(plain)}
    assert codec.encode_piece(Piece("a"))[::2] == ["text", "token_ids"]
    result = Result(id="r", status="done", reasoning='"Hm', tool_calls=[CALL])
    assert codec.decode_result(stored(codec.encode_result(result))) == result
    piece = joined([Piece("", reasoning="H"), Piece("a", reasoning="m", tool_calls=[CALL])])
    assert piece == Piece("a", reasoning="Hm", tool_calls=[CALL])
    assert codec.decode_piece(stored(codec.encode_piece(piece))) == piece

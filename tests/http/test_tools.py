"""Calls, thoughts and the prompt's log-probabilities in chat and completions."""

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion

from blockq.producer.openai.calls import COMPLETIONS, parse_call
from blockq.producer.openai.replies import reply
from blockq.protocol.result import Result
from tests.http.services import await_batch, lines, row, start_batch, user

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
CALLS = [(f"call_{name}", name, '{"city": "Köln"}') for name in ("weather", "time")]


def parts(completion):
    (choice,) = completion.choices
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    thought = completion.usage.completion_tokens_details.reasoning_tokens
    return choice.message.reasoning, thought, choice.message.content, calls, choice.finish_reason


def test_thoughts_and_calls_are_the_same_whole_streamed_and_in_a_batch(api, services, gate):
    fields = {"model": "any", "messages": user("a b"), "tools": TOOLS}
    whole = api.chat.completions.with_raw_response.create(**fields).http_response.json()
    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in api.chat.completions.create(**fields, **options):
        state.handle_chunk(chunk)
    services.jobs()
    batch = await_batch(api, start_batch(api, [row("1", "a b", tools=TOOLS)]))
    (line,) = lines(api, batch.output_file_id)
    assert batch.usage.output_tokens_details.reasoning_tokens == 2
    bodies = [
        ChatCompletion.model_validate(b, strict=True) for b in (whole, line["response"]["body"])
    ]
    for completion in (*bodies, state.get_final_completion()):
        assert parts(completion) == ("Let me see.", 2, "a b", CALLS, "tool_calls")


def test_calls_and_their_answers_go_back_to_the_model(api, gate):
    first = api.chat.completions.create(model="any", messages=user(""), tools=TOOLS)
    message = first.choices[0].message
    assert message.content is None
    answer = {"role": "tool", "tool_call_id": "call_time", "content": "noon"}
    api.chat.completions.create(model="any", messages=[*user("a"), message, answer])
    calls = message.to_dict()["tool_calls"]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, "reasoning": "Let me see."}
    assert gate.seen[-1].messages == [*user("a"), turn, answer]


def test_echo_of_token_ids_joins_the_parts_of_a_character():
    def token(text, logprob, *raw):
        entry = {"token": text, "token_id": 1, "logprob": logprob, "top": []}
        return entry | {"bytes": list(raw)} if raw else entry

    call = parse_call(COMPLETIONS, {"prompt": [1, 2, 3], "echo": True, "logprobs": 1})
    assert call.requests == [{"prompt_token_ids": [1, 2, 3], "logprobs": 1, "prompt_logprobs": 1}]
    prompt = [token("a", None), token("\ufffd", -1.0, 0xC3), token("\ufffd", -2.0, 0xA9)]
    result = Result(
        id="r", status="done", text="!", logprobs=[token("!", -3.0)], prompt_logprobs=prompt
    )
    (choice,) = reply(call, [result], "m")["choices"]
    assert choice["text"] == "aé!"
    assert choice["logprobs"] == {
        "tokens": ["a", "\ufffd", "\ufffd", "!"],
        "token_logprobs": [None, -1.0, -2.0, -3.0],
        "top_logprobs": [None, {"\ufffd": -1.0}, {"\ufffd": -2.0}, {"!": -3.0}],
        "text_offset": [0, 1, 2, 2],
    }

"""What servers other than llama.cpp are sent, and how their answers are read."""

import json

import pytest

from tests.engine.driving import one
from tests.upstream.test_llama_chat import CHAT, TOOLS, called

BEGUN = [*CHAT, {"role": "assistant", "content": "So"}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"min_tokens": 2}, {"min_tokens": 2}),
        ({"max_reasoning_tokens": 9}, {"thinking_token_budget": 9}),
        ({"chat_template_kwargs": {"a": 1}}, {"chat_template_kwargs": {"a": 1}}),
        (
            {"messages": BEGUN, "continue_final_message": True},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_field_goes_to_vllm_and_is_refused_for_an_unknown_server(server, connect, given, sent):
    fields = {"messages": CHAT} | given
    failed = one(connect(server.url), **fields).end
    assert (failed.error_code, failed.field) == ("unsupported", [*given][-1])
    one(connect(server.url, upstream_kind="vllm"), **fields)
    assert len(server.bodies) == 1 and sent.items() <= server.bodies[0].items()


def test_standard_fields_go_to_any_server(server, connect):
    fields = {"tools": TOOLS, "reasoning_effort": "none", "logit_bias": {"5": 1}}
    one(connect(server.url), messages=CHAT, **fields)
    assert fields.items() <= server.bodies[0].items()


def test_repetition_penalty_covers_the_context_of_llama_cpp(server, connect):
    server.owner = "llamacpp"
    server.pages["/props"] = {"default_generation_settings": {"n_ctx": 777}}
    one(connect(server.url), prompt="p", repetition_penalty=1.5)
    assert server.bodies[0]["repeat_last_n"] == 777


@pytest.mark.parametrize(("kind", "cached"), [("vllm", 7), ("sglang", 7), ("openai", 0)])
def test_cache_salt_is_passed_on_or_else_the_cached_tokens_are_kept_secret(
    server, connect, kind, cached
):
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 7}}
    reply = {"choices": [{"text": "a", "finish_reason": "stop"}], "usage": usage}
    server.script = lambda call: call.reply(200, reply)
    engine = connect(server.url, upstream_kind=kind)
    ends = [one(engine, prompt="p", cache_salt=salt).end for salt in "aab"]
    assert [end.cached_tokens for end in ends] == [cached] * 3
    first, second, third = (body.get("cache_salt") for body in server.bodies)
    assert first == second and (first != third) == bool(cached)


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_and_calls_that_a_server_left_in_the_text_are_taken_out(server, connect, stream):
    server.script = lambda call: call.answer([*f"<think>Hm.</think>So.{CALL}"], "stop")
    [choice] = one(connect(server.url), messages=CHAT, tools=TOOLS, stream=stream).end.choices
    assert (choice["reasoning"], choice["text"]) == ("Hm.", "So.")
    assert called(choice) == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_thoughts_are_kept_and_a_broken_call_is_text(server, connect, name):
    broken = {"id": "a", "function": {"name": "weather", "arguments": '{"city'}}
    message = {name: "Hm.", "tool_calls": [broken]}
    server.script = lambda call: call.answer([], "tool_calls", message=message)
    [choice] = one(connect(server.url), messages=CHAT, tools=TOOLS, max_tokens=9).end.choices
    assert (choice["reasoning"], choice["finish_reason"]) == ("Hm.", "stop")
    assert '{"city' in choice["text"] and not called(choice)


def test_server_that_was_started_without_tools_is_told_of_them_in_words(server, connect):
    said = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    server.script = lambda call: (
        call.reply(400, {"error": said}) if "tools" in call.body else call.answer([CALL], "stop")
    )
    assert called(one(connect(server.url), messages=CHAT, tools=TOOLS).end.choices[0])
    assert "weather" in server.bodies[-1]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("vllm", {"tools": TOOLS, "tool_choice": "required"}),
        ("vllm", {"max_reasoning_tokens": 2}),
        ("openai", {"reasoning_effort": "none"}),
    ],
)
def test_demand_that_the_server_ignored_is_an_error(server, connect, kind, given):
    server.script = lambda call: call.answer(["<think>", *["hm "] * 99, "</think>No."], "stop")
    failed = one(connect(server.url, upstream_kind=kind), messages=CHAT, **given).end
    assert (failed.error_code, failed.field) == ("unsupported", [*given][-1])


def test_server_that_echoes_scores_prompts_and_labels(server, connect):
    def script(call):
        tokens = [*call.body["prompt"].split(), "next"]
        scores = [None, *(-len(token) for token in tokens[1:])]
        choice = {"text": "", "logprobs": {"tokens": tokens, "token_logprobs": scores}}
        return call.reply(200, {"choices": [choice]})

    server.script = script
    engine = connect(server.url)
    entries = one(engine, prompt="a bb ccc", prompt_logprobs=0, max_tokens=0).end.prompt_logprobs
    assert [entry["logprob"] for entry in entries] == [None, -2, -3]
    outcome = one(engine, prompt="a bb", labels=[" yes sir", " no"])
    assert (outcome.text, outcome.end.scores) == (" no", {" yes sir": -6, " no": -2})


@pytest.mark.parametrize("listed", [[{"id": "m", "owned_by": "library"}], None])
def test_ollama_gets_a_plain_prompt_raw_and_may_cut_nothing(server, connect, listed):
    server.pages = {"/api/version": {"version": "0.24.0"}, "/v1/models": {"data": listed}}
    end = {"done": True, "done_reason": "stop", "prompt_eval_count": 3, "eval_count": 2}
    server.script = lambda call: call.reply(200, {"response": "Hi"} | end)
    engine = connect(server.url)
    outcome = one(engine, prompt="p", max_tokens=5, top_k=2)
    assert (outcome.text, outcome.end.prompt_tokens) == ("Hi", 3)
    assert server.exchanges[0].path == "/api/generate"
    options = {"num_predict": 5, "top_k": 2}
    wanted = {"raw": True, "truncate": False, "shift": False, "options": options}
    assert wanted.items() <= server.bodies[0].items()
    for field in {"labels": ["a"]}, {"logit_bias": {"1": 1}}, {"prompt_logprobs": 0}:
        assert [one(engine, prompt="p", **field).end.field] == [*field]


def test_ollamas_stream_of_thoughts_and_calls_is_read(server, connect):
    call = {"function": {"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}}
    lines = [{"message": message} for message in ({"thinking": "Hm."}, {"tool_calls": [call]})]
    lines.append({"message": {"content": ""}, "done": True, "done_reason": "stop"})

    def script(call):
        call.send_response(200)
        call.send_header("Content-Type", "application/x-ndjson")
        call.end_headers()
        return call.wfile.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    server.script = script
    engine = connect(server.url, upstream_kind="ollama")
    [choice] = one(engine, messages=CHAT, tools=TOOLS, stream=True).end.choices
    assert (choice["reasoning"], called(choice)) == ("Hm.", [("weather", {"city": "Oslo"})])


def test_vllm_without_a_reasoning_parser_turns_thinking_off_and_has_no_budget(server, connect):
    said = "thinking_token_budget is set but reasoning_config is not configured."
    server.script = lambda call: "thinking_token_budget" in call.body and call.reply(400, said)
    assert one(
        connect(server.url, upstream_kind="vllm"), messages=CHAT, max_reasoning_tokens=0
    ).text
    assert server.bodies[-1]["chat_template_kwargs"]["enable_thinking"] is False
    engine = connect(server.url, upstream_kind="vllm")
    failed = one(engine, messages=CHAT, max_reasoning_tokens=5).end
    assert failed.field == "max_reasoning_tokens" and "--reasoning-parser" in failed.error


def test_effort_is_idle_for_a_model_of_ollamas_that_cannot_think(server, connect):
    server.script = lambda call: (
        call.reply(400, {"error": '"m" does not support thinking'})
        if call.body.get("think")
        else call.reply(200, {"message": {"content": "Hi"}, "done": True, "done_reason": "stop"})
    )
    engine = connect(server.url, upstream_kind="ollama")
    assert one(engine, messages=CHAT, reasoning_effort="low").text == "Hi"


@pytest.mark.parametrize("number", [None, float("nan")])
@pytest.mark.parametrize(
    "given", [{"logprobs": 0}, {"prompt_logprobs": 0, "max_tokens": 0}, {"labels": [" c"]}]
)
def test_logprob_that_is_not_finite_fails_its_request(server, connect, given, number):
    def script(call):
        tokens = [*call.body["prompt"].split(), "next"]
        logprobs = {"tokens": tokens, "token_logprobs": [None, *[number] * (len(tokens) - 1)]}
        choice = {"text": "a", "logprobs": logprobs, "finish_reason": "length"}
        return not call.is_check and call.reply(200, {"choices": [choice]})

    server.script = script
    assert one(connect(server.url), prompt="a b", **given).end.error_code == "upstream_error"


def test_server_that_echoes_scores_a_label_that_begins_another_to_its_end(server, connect):
    following = {"a New": {" York": -0.1, ".": -4.0}, "a New York": {"<|endoftext|>": -0.5}}

    def script(call):
        tokens = [*call.body["prompt"].split(), "next"]
        logprobs = {"tokens": tokens, "token_logprobs": [None, *[-1] * (len(tokens) - 1)]}
        if "echo" not in call.body:
            top = [following[call.body["prompt"]]]
            logprobs = {"tokens": ["next"], "token_logprobs": [-1], "top_logprobs": top}
        return call.reply(200, {"choices": [{"text": "", "logprobs": logprobs}]})

    server.script = script
    outcome = one(connect(server.url), prompt="a", labels=[" New", " New York"])
    assert (outcome.text, outcome.end.scores) == (" New York", {" New": -5, " New York": -2.5})


def test_answer_that_a_filter_cut_is_an_error(server, connect):
    server.script = lambda call: call.answer(["So"], "content_filter")
    assert "content filter" in one(connect(server.url), messages=CHAT).end.error

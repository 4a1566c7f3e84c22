"""What a server's chat template would drop, refuse or open."""

import base64
import io
import json
import threading

import pytest
from PIL import Image

from blockq.protocol.chat import tool_call
from blockq.worker.engine.upstream.subtasks import thoughts
from tests.engine.driving import add, finish, one
from tests.upstream.test_faults import step_until
from tests.upstream.test_llama_chat import CHAT, TOOLS, called

OPENED = [*"Hm.\n</th", "ink>\n\nSo", "."]
CALLS = [tool_call("a", "weather", {"city": "Oslo"}), tool_call("b", "time", {})]
RESULTS = [{"role": "tool", "tool_call_id": id, "content": f"of {id}"} for id in "ba"]
AFTER_CALLS = [*CHAT, {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS]


def say(role, content):
    return {"role": role, "content": content}


def shows_all(body):
    return json.dumps([body["messages"], body.get("tools")])


def drops_later_system(body):
    first, *rest = body["messages"]
    return json.dumps([first, *(each for each in rest if each["role"] != "system")])


def refuses_system(body):
    if any(each["role"] == "system" for each in body["messages"]):
        raise ValueError("System role not supported")
    return shows_all(body)


def refuses_parallel_calls(body):
    if any(len(each.get("tool_calls", ())) > 1 for each in body["messages"]):
        raise ValueError("One call at a time")
    return shows_all(body)


def parted(outcome):
    [choice] = outcome.end.choices
    if outcome.pieces:
        assert outcome.streamed() == choice["text"]
        assert "".join(piece.reasoning for piece in outcome.pieces) == choice.get("reasoning", "")
    return choice.get("reasoning"), choice["text"]


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (shows_all, "system user assistant system user"),
        (drops_later_system, "system user assistant user"),
        (refuses_system, "user assistant user"),
    ],
)
def test_every_system_message_reaches_the_prompt(server, connect, template, roles):
    server.owner, server.template = "vllm", template
    turns = [say("system", "B"), say("user", "C"), say("assistant", "D")]
    one(
        connect(server.url),
        prefix_text="A",
        messages=[*turns, say("system", "E"), say("user", "F")],
    )
    [body] = server.bodies
    assert [each["role"] for each in body["messages"]] == roles.split()
    assert "".join(filter(str.isupper, template(body))) == "ABCDEF"


def test_server_that_shows_no_prompt_tells_by_its_refusal(server, connect):
    refusal = {"error": {"message": "System role not supported"}}
    server.script = lambda call: len(call.body["messages"]) > 1 and call.reply(400, refusal)
    assert one(connect(server.url), prefix_text="A", messages=[say("system", "B"), *CHAT]).text
    assert [each["content"] for each in server.bodies[0]["messages"]] == ["A\n\nB", "Hello"]
    assert server.bodies[1]["messages"] == [say("user", "A\n\nB\n\nHello")]


@pytest.mark.parametrize("template", [shows_all, drops_later_system])
def test_tools_that_a_template_drops_are_described(server, connect, template):
    server.owner, server.template = "sglang", template
    one(connect(server.url), messages=CHAT, tools=TOOLS)
    assert "weather" in template(server.bodies[0])
    assert ("tools" in server.bodies[0]) == (template is shows_all)


def test_parallel_calls_come_in_a_row_for_a_template_that_takes_one(server, connect):
    server.owner, server.template = "vllm", refuses_parallel_calls
    one(connect(server.url), messages=AFTER_CALLS, tools=TOOLS)
    contents = [each["content"] for each in server.bodies[0]["messages"]]
    assert contents == ["Hello", "", "of a", "", "of b"]


def test_image_in_a_tools_result_follows_it_as_the_users(server, connect):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": url}}
    one(connect(server.url), messages=[*AFTER_CALLS[:-1], RESULTS[1] | {"content": [image]}])
    *_, result, last = server.bodies[0]["messages"]
    assert isinstance(result["content"], str) and last == say("user", [image])


def test_ollama_is_told_each_results_tool_and_the_types_behind_references(server, connect):
    server.script = lambda call: call.reply(200, {"done": True, "done_reason": "stop"})
    unit = {"enum": ["C", "F"]}
    schema = {"properties": {"unit": {"$ref": "#/$defs/Unit"}}, "$defs": {"Unit": unit}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    one(connect(server.url, upstream_kind="ollama"), messages=AFTER_CALLS, tools=tools)
    [body] = server.bodies
    assert [each["tool_name"] for each in body["messages"][2:]] == ["time", "weather"]
    assert body["tools"][0]["function"]["parameters"]["properties"] == {"unit": unit}


def test_base_model_takes_no_chat(server, connect):
    said = "you must provide a chat template if the tokenizer does not define one."

    def none(body):
        raise ValueError(said)

    server.owner = "vllm"
    assert connect(server.url).info.chat is True
    server.template = none
    server.script = lambda call: "messages" in call.body and call.reply(400, {"error": said})
    engine = connect(server.url)
    assert engine.info.chat is False
    assert one(engine, messages=CHAT).end.error_code == "no_chat_template"


@pytest.mark.parametrize("given", [{}, {"stream": True}, {"stop": ["m."]}])
@pytest.mark.parametrize("kind", ["vllm", "sglang", "someone"])
def test_thoughts_that_the_prompt_opened_are_taken_out(server, connect, kind, given):
    server.owner, server.template = kind, lambda body: "Hello<think>\n"
    server.script = lambda call: "stop" not in call.body and call.answer(OPENED, "stop")
    engine = connect(server.url)
    assert parted(one(engine, messages=CHAT, **given)) == ("Hm.", "So.")
    server.script = lambda call: call.answer(OPENED[:3])
    assert parted(one(engine, messages=CHAT, max_tokens=3, **given)) == ("Hm.", "")
    # So does a server that parts them itself give an answer that has no thoughts.
    server.script = lambda call: call.answer(["So."], "stop")
    assert parted(one(engine, messages=CHAT, **given)) == (None, "So.")


@pytest.mark.parametrize("stream", [False, True])
def test_closing_mark_is_text_where_the_prompt_opened_nothing(server, connect, stream):
    server.owner, server.script = "vllm", lambda call: call.answer(OPENED, "stop")
    engine = connect(server.url)
    for _ in range(2):
        assert parted(one(engine, messages=CHAT, stream=stream)) == (None, "".join(OPENED))


@pytest.mark.parametrize("stream", [False, True])
def test_answer_that_speaks_of_the_mark_stays_whole_on_any_server(server, connect, stream):
    text = "The tag `</think>` ends thoughts."
    server.script = lambda call: call.answer([*text], "stop")
    assert parted(one(connect(server.url), messages=CHAT, stream=stream)) == (None, text)


def test_first_stream_of_a_server_that_shows_no_prompt_flows_before_it_ends(
    server, connect, monkeypatch
):
    monkeypatch.setattr(thoughts, "_PATIENCE", 0)
    read = threading.Event()

    def script(call):
        if not call.body.get("stream"):
            return call.answer(["Hi"], "stop")
        call.answer(["So"], None)
        while not read.wait(0.01):
            call.event({"choices": [{"delta": {"content": "."}}]})
        return call.event({"choices": [{"finish_reason": "stop"}]})

    server.script = script
    engine = connect(server.url)
    outcomes = add(engine, {"messages": CHAT, "stream": True, "max_tokens": 2000})
    step_until(engine, outcomes, lambda: any(each.pieces for each in outcomes.values()))
    read.set()
    assert parted(finish(engine, outcomes)[0])[1].startswith("So.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("strict", "cities", "final"),
    [
        (True, ["Oslo"], "Oslo"),
        (True, ["Rome", "Oslo"], "Oslo"),
        (True, ["Rome", "Rome"], None),
        (False, ["Rome"], "Rome"),
        (None, ["Rome", "Rome"], "Rome"),  # only preferred
    ],
)
def test_call_of_a_strict_tool_fits_its_schema_or_is_refused(
    server, connect, stream, strict, cities, final
):
    def script(call):
        text = json.dumps(
            {"name": "weather", "arguments": {"city": cities[len(server.bodies) - 1]}}
        )
        return call.answer([f"<tool_call>{text}</tool_call>"], "stop")

    server.script = script
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": strict}}]
    outcome = one(
        connect(server.url), messages=CHAT, tools=tools, prefer_strict=True, stream=stream
    )
    assert [body["tool_choice"] for body in server.bodies] == ["auto", "required"][: len(cities)]
    streamed = [call for piece in outcome.pieces for call in piece.tool_calls]
    if final:
        assert called(choice := outcome.end.choices[0]) == [("weather", {"city": final})]
        assert streamed == choice["tool_calls"] * stream
    else:
        assert (outcome.end.field, streamed) == ("tools", []) and "strict" in outcome.end.error

"""Replies as each family writes them, cut at every position."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockq.protocol.request import parse_request
from blockq.worker.engine.text.parsing.calls import CallReader, call_id
from blockq.worker.engine.text.parsing.formats import (
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    LFM,
    LLAMA,
    MISTRAL,
    call_formats,
)
from blockq.worker.engine.text.parsing.thoughts import THINK, ThoughtReader, thought_marks

TYPES = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"function": {"name": "sky", "parameters": TYPES}}, {"function": {"name": "now"}}]
SKY, NOW = ("sky", {"city": "Köln", "days": 2}), ("now", {})
ARGUMENTS = '{"city": "Köln", "days": 2}'
JSON = f'{{"name": "sky", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{JSON}\n</tool_call>"


def chat(**fields):
    return parse_request({"messages": [{"role": "user", "content": "?"}], "tools": TOOLS} | fields)


def cuts(text):
    yield from ([text[:at], text[at:]] for at in range(len(text) + 1))
    yield list(text)


def read(format, request, pieces):
    reader = CallReader(format, request)
    text = "".join(map(reader.feed, pieces)) + reader.feed("", final=True)
    functions = (call["function"] for call in reader.calls)
    return text, [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize(
    ("format", "reply", "text", "calls"),
    [
        (HERMES, f'Wait.\n\n{TAGGED}\n<tool_call>{{"name": "now"}}', "Wait.", [SKY, NOW]),
        (HERMES, f"\n{TAGGED}\nDone. ", "Done.", [SKY]),
        (HERMES, f"<tool_call>[{JSON}, {JSON}]</tool_call>", "", [SKY, SKY]),
        (HERMES, f" {JSON}", "", [SKY]),
        (HERMES, f"<tool_call>{{</tool_call>{TAGGED}", "<tool_call>{</tool_call>", [SKY]),
        (
            HERMES,
            TAGGED.replace("Köln", "</tool_call>\n<tool_call>"),
            "",
            [("sky", {"city": "</tool_call>\n<tool_call>", "days": 2})],
        ),
        (
            HERMES,
            "<tool_call>\n<function=sky>\n<parameter=city>\n  7\n</parameter>\n<parameter=days>\n2"
            "\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n",
            "",
            [("sky", {"city": "  7", "days": 2}), NOW],
        ),
        (
            HERMES,
            "<tool_call>sky\n<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>"
            "<arg_key>days</arg_key><arg_value>2</arg_value>\n</tool_call>",
            "",
            [SKY],
        ),
        (LLAMA, f'{{"name": "sky", "parameters": {ARGUMENTS}}}', "", [SKY]),
        (LLAMA, f"So:<|python_tag|>{JSON}; {JSON}", "So:", [SKY, SKY]),
        (LLAMA, f"<function=sky>{ARGUMENTS}</function>", "", [SKY]),
        (LLAMA, "[sky(city='Köln', days=2), now()]", "", [SKY, NOW]),
        (MISTRAL, f"[TOOL_CALLS] [{JSON}]", "", [SKY]),
        (MISTRAL, f"Ok[TOOL_CALLS]sky[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}", "Ok", [SKY, NOW]),
        (MISTRAL, f"[TOOL_CALLS]sky[CALL_ID]abc123XYZ[ARGS]{ARGUMENTS}", "", [SKY]),
        (
            GEMMA,
            '<|tool_call>call:sky{city:<|"|>Köln<|"|>,days:2}<tool_call|>'
            "<|tool_call>call:now{}<tool_call|>",
            "",
            [SKY, NOW],
        ),
        (
            HARMONY,
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.sky <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            "Wait.",
            [SKY],
        ),
        (
            GEMMA,
            '<|tool_call>call:now{x-y:{a b:[None],xml:lang:<|"|>a,b:{<|"|>}}<tool_call|>',
            "",
            [("now", {"x-y": {"a b": [None], "xml:lang": "a,b:{"}})],
        ),
        (
            LFM,
            'So.<|tool_call_start|>[sky(city="Köln", days=2), now()]<|tool_call_end|>',
            "So.",
            [SKY, NOW],
        ),
        (
            LFM,
            r"""<|tool_call_start|>[now(a-b='it's', c="x\n, d=1)", e=[{'f': None}, true])]""",
            "",
            [("now", {"a-b": "it's", "c": "x\n, d=1)", "e": [{"f": None}, True]})],
        ),
        (GRANITE, f"<|tool_call|>[{JSON}, {JSON}]", "", [SKY, SKY]),
        (GRANITE | HERMES, f"{TAGGED}<|tool_call|>[{JSON}]", "", [SKY, SKY]),
        (HARMONY, " to=functions.now<|channel|>commentary json<|message|>{}", "", [NOW]),
        (HARMONY, "<|start|>assistant<|channel|>final<|message|>Go to=it\n", "Go to=it\n", []),
        (HARMONY, "<|start|>assistant<|channel|>fin", "", []),
    ],
)
def test_calls_are_parted_from_the_text(format, reply, text, calls):
    request = chat()
    for pieces in cuts(reply):
        assert read(format, request, pieces) == (text, calls), pieces


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (HERMES, " a < b <tool "),
        (HERMES, TAGGED[:-20]),
        (HERMES, TAGGED.replace("sky", "sea")),
        (HERMES, TAGGED.replace("2", "NaN")),
        (HERMES, TAGGED.replace("Köln", "\\ud800")),
        (HERMES, TAGGED.replace(ARGUMENTS, "[1]")),
        (HERMES, '{"name": "now", "age": 3}'),
        (HERMES, f"Write {JSON}"),
        (HERMES, "<tool_call><function=sky><parameter=city>a</function></tool_call>"),
        (HERMES, "<tool_call>now"),
        (LLAMA, "[1] is a source."),
        (LLAMA, "[]"),
        (LLAMA, "[see below]"),
        (LLAMA, "[sky('Köln')]"),
        (LLAMA, "[sky(days=1e999)]"),
        (LFM, "<|tool_call_start|>[sky(city='K"),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, '[TOOL_CALLS]sky[ARGS]{"city"'),
        (GEMMA, "<|tool_call>call:sky{city:Köln}<tool_call|>"),
    ],
)
def test_what_is_no_valid_call_stays_text(format, reply):
    request = chat()
    for pieces in cuts(reply):
        assert read(format, request, pieces) == (reply, []), pieces


@settings(max_examples=150)
@given(st.sampled_from([HERMES, LLAMA, MISTRAL, GEMMA, HARMONY, LFM | HERMES]), st.data())
def test_any_reply_is_read_alike_whole_and_a_character_at_a_time(format, data):
    parts = [*sorted(format.markers), *format.bare, JSON, "{}", " ", "x", "<", "now", "call:"]
    reply = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=24)))
    assert read(format, chat(), [reply]) == read(format, chat(), reply)


def test_text_is_passed_on_at_once_and_a_call_when_it_is_whole():
    reader = CallReader(HERMES, chat(id="r"))
    assert (reader.feed("Let me <tool"), reader.feed(TAGGED[5:-1])) == ("Let me", "")
    assert not reader.calls
    reader.feed(">" + TAGGED)
    ids = [call["id"] for call in reader.calls]
    assert ids == [call_id(chat(id="r"), 0, ordinal) for ordinal in (0, 1)]
    assert len({*ids, call_id(chat(id="s"), 0, 0), call_id(chat(id="r"), 1, 0)}) == 4


def test_request_limits_which_calls_count():
    reply = [f"<tool_call>[{JSON}, {JSON}]</tool_call>{TAGGED} more"]
    assert read(HERMES, chat(parallel_tool_calls=False), reply) == ("", [SKY])
    assert read(HERMES, chat(tool_choice="none"), reply) == (reply[0], [])


@pytest.mark.parametrize(
    ("reply", "opened", "thoughts", "answer"),
    [
        (
            "\n<think>\nA < b.\n\nSo.\n</think>\n\nYes </think>\n",
            False,
            "A < b.\n\nSo.",
            "Yes </think>\n",
        ),
        ("\nHm </think> No", True, "Hm", "No"),
        ("<think>\n\n</think>\n\nYes", False, "", "Yes"),
        ("<think>Cut </th", False, "Cut </th", ""),
        (" Use <think>", False, "", " Use <think>"),
        (" <thi", False, "", " <thi"),
    ],
)
def test_thoughts_are_parted_from_the_answer(reply, opened, thoughts, answer):
    for pieces in cuts(reply):
        reader = ThoughtReader(THINK, opened)
        parts = [*map(reader.feed, pieces), reader.feed("", final=True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == (thoughts, answer), pieces


def read_all(marks, opened, format, pieces):
    reader = ThoughtReader(marks, opened, CallReader(format, chat()))
    thoughts, answers = zip(*map(reader.feed, pieces), reader.feed("", final=True), strict=True)
    return "".join(thoughts), *read(format, chat(), answers)


@pytest.mark.parametrize(
    ("reply", "thoughts", "text", "calls"),
    [
        (f"Hm.\n\n{TAGGED}\n{TAGGED}\n", "Hm.", "", [SKY, SKY]),
        (f"Use <tool_call>: {TAGGED} No.\n{TAGGED}", f"Use <tool_call>: {TAGGED} No.", "", [SKY]),
        (f"Like {TAGGED}\n</think>Yes", f"Like {TAGGED}", "Yes", []),
        (f"Like {TAGGED}, or", f"Like {TAGGED}, or", "", []),
    ],
)
def test_calls_that_end_open_thoughts_count_and_drafts_do_not(reply, thoughts, text, calls):
    for pieces in cuts(reply):
        assert read_all(THINK, True, HERMES, pieces) == (thoughts, text, calls), pieces


def test_later_analysis_is_thought_too():
    marks = thought_marks("<|channel|>analysis<|message|>")
    said = [("analysis", "A"), ("analysis", "B"), ("commentary", "So "), ("analysis", "C")]
    turns = (f"<|channel|>{channel}<|message|>{text}" for channel, text in [*said, ("final", "no")])
    for pieces in cuts("<|end|><|start|>assistant".join(turns)):
        assert read_all(marks, False, HARMONY, pieces) == ("A\n\nB\n\nC", "So no", []), pieces


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/Count"}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "3.0", 3),
        ({"$ref": "#"}, "{'x': [True, None]}", {"x": [True, None]}),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["null", None]}, "null", "null"),
        ({"const": True}, "True", True),
        ({"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "a</parameter></arg_value>b", "a</parameter></arg_value>b"),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
        ({"anyOf": [{}, {"type": "null"}]}, "[1]", [1]),
        ({}, "007", "007"),
    ],
)
def test_untyped_argument_gets_the_type_of_its_schema(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Count": {"type": "integer"}}}
    request = chat(tools=[{"function": {"name": "f", "parameters": parameters}}])
    for body in (
        f"<function=f><parameter=x>\n{written}\n</parameter></function>",
        f"f<arg_key>x</arg_key><arg_value>{written}</arg_value>",
    ):
        _, [(_, given)] = read(HERMES, request, [f"<tool_call>{body}</tool_call>"])
        assert json.dumps(given) == json.dumps({"x": value})


def test_template_tells_the_family():
    harmony = '{{ "<|start|>assistant<|channel|>analysis<|message|>" + m.thinking + "<|end|>" }}'
    assert call_formats(harmony) == [HARMONY] and thought_marks(harmony).close == "<|end|>"
    assert thought_marks("{{ m.content.split('</think>')[-1] }}") == THINK
    assert thought_marks("{{ m.content }}<|end|>") is None
    assert not call_formats("{{ m.content }}")

"""Thoughts, calls and the fields that steer a reply, on a model that is made to follow a script."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.result import joined
from blockq.worker.engine.local.variant import Variant
from tests.engine.driving import build, one, run, task
from tests.engine.test_equality import load
from tests.support.tiny_models import tiny_model

TEMPLATE = (
    "{% if mood == 'bad' %}{{ raise_exception('no such mood') }}{% endif %}"
    "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if begun %}<think>\n"
    "{% elif enable_thinking is false and not deaf %}<think></think>\n\n{% endif %}{% endif %}"
)
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<|endoftext|>"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 170}
SKY = {"type": "object", "properties": {"sky": {"enum": ["blue", "grey"]}}, "required": ["sky"]}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SKY}},
    {"type": "function", "function": {"name": "rest"}},
]
PAINT = '{"name": "paint", "arguments": {"sky": "blue"}}'
CALL = f"<tool_call>{PAINT}</tool_call>"
HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm.",
        "tool_calls": [
            {
                "id": "1",
                "type": "function",
                "function": {"name": "paint", "arguments": '{"sky": "blue"}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "done"},
]


class Scripted:
    """Its model wants to write the script next, and does where no mask is in the way."""

    def __init__(self, model, batching):
        self.model, self.engine = model, build(model, batching=batching)
        self.tokenizer, self._script = AutoTokenizer.from_pretrained(model), []
        take = self.engine._take

        def steered(logits, takers, *rest):
            for row, sequence in zip(takers.rows, takers.variants, strict=True):
                if isinstance(sequence, Variant) and sequence.position < len(self._script):
                    logits[row, self._script[sequence.position]] += 50
            return take(logits, takers, *rest)

        self.engine._take = steered
        if batching == "continuous":
            # The script acts as a bias, which needs more than the largest logit. Masks stay narrow.
            self.engine._runner._screen = None

    def outcome(self, script, **fields):
        self._script = self.tokenizer.encode(script)
        return one(self.engine, **CHAT | fields)

    def reply(self, script, **fields):
        """Its choice, which its stream must add up to."""
        outcome = self.outcome(script, **fields)
        choice, stream = outcome.end.choices[0], joined(outcome.pieces)
        assert (stream.text, stream.reasoning) == (choice["text"], choice.get("reasoning", ""))
        assert stream.tool_calls == choice.get("tool_calls", [])
        return choice

    def prompt(self, **fields):
        return self.tokenizer.decode(self.engine.prepare(task(**CHAT | fields)).prompt.tokens)


@pytest.fixture(scope="module", params=["continuous", "dynamic"])
def thinker(request, tmp_path_factory):
    """The marks are special tokens for one engine, and are spelled out for the other."""
    special = request.param == "continuous"
    model = tiny_model("llama", tmp_path_factory.mktemp("thinker"), vocab_size=259 + 4 * special)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(MARKS * special, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    return Scripted(model, request.param)


@pytest.fixture(scope="module")
def plain(llama):
    """Its template knows neither thoughts nor tools."""
    return Scripted(llama, "continuous")


def calls(choice):
    functions = [call["function"] for call in choice.get("tool_calls", ())]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize(
    ("script", "fields", "thoughts", "text"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", {}, "Hm.", "Yes."),
        ("Yes.", {}, None, "Yes."),
        ("Hm.</think>Yes.", {"chat_template_kwargs": {"begun": True}}, "Hm.", "Yes."),
        ("<think>a. b</think>c. d", {"stop": "."}, "a. b", "c"),
        ("<think>a<s>b</think>c<s>d", {"stop": "<s>"}, "ab", "c"),
        ("<think>Hm.</think>\n\n42", {"json_schema": {"const": 7}}, "Hm.", "7"),
        ("7 or 42", {"json_schema": {"const": 7}}, None, "7"),
    ],
)
def test_thoughts_come_apart_and_rules_apply_after_them(thinker, script, fields, thoughts, text):
    choice = thinker.reply(script + END, **fields)
    assert (choice.get("reasoning"), choice["text"]) == (thoughts, text)
    assert choice["finish_reason"] == "stop"


def test_plain_prompt_has_no_thoughts(thinker):
    choice = thinker.reply(f"<think>a</think>b{END}", messages=None, prompt="Hi")
    assert "reasoning" not in choice
    assert "a" in choice["text"]


@pytest.mark.parametrize(
    ("fields", "thoughts"),
    [
        ({"max_reasoning_tokens": 3}, "abc"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"deaf": True}}, None),
    ],
)
def test_budget_closes_the_thoughts(thinker, fields, thoughts):
    choice = thinker.reply("<think>" + "abcdefgh" * 9, json_schema={"const": 7}, **fields)
    assert (choice.get("reasoning"), choice["text"]) == (thoughts, "7")
    assert choice.get("reasoning_tokens") == (thoughts and 3)


def test_thoughts_do_not_end_a_reply_that_owes_an_answer(thinker):
    choice = thinker.reply(f"<think>a{END}", json_schema={"const": 7}, max_reasoning_tokens=5)
    assert choice["text"] == "7"


def test_effort_and_variables_reach_the_template(thinker):
    assert thinker.prompt(reasoning_effort="high").endswith("assistant\n")
    for fields in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert thinker.prompt(**fields).endswith("<think></think>\n\n")


def logprobs_after(scripted, text):
    module, tokenizer = load(scripted.model)
    with torch.no_grad():
        return module(torch.tensor([tokenizer.encode(text)])).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize(
    ("script", "fields", "before"),
    [
        ("<think>Hm.</think>", {}, "<think>Hm.</think>\n\n"),
        ("<think>" + "abc" * 9, {"max_tokens": 2}, "<think>ab</think>\n\n"),
        ("No", {}, ""),
    ],
)
def test_labels_are_scored_after_the_thoughts(thinker, script, fields, before):
    outcome = thinker.outcome(script, labels=["Y", "N"], **fields)
    logprobs = logprobs_after(thinker, thinker.prompt() + before)
    scores = {label: logprobs[thinker.tokenizer.encode(label)].item() for label in "YN"}
    assert outcome.end.scores == pytest.approx(scores, abs=1e-3)
    assert outcome.text == outcome.streamed() == max(scores, key=scores.get)
    assert ("reasoning" in outcome.end.choices[0]) == bool(before)


def test_whole_label_includes_its_end_but_not_the_way_to_a_longer_one(thinker):
    labels, row = ["3", "3.5", "4"], {"messages": None, "prompt": "Rate: "}
    whole = thinker.outcome("", **row, labels=labels, whole_labels=True).end.scores
    for label in labels:
        open_ended = thinker.outcome("", **row, labels=[label, "x"]).end.scores
        ends = "\r\n!\"#%&'()*,-./:;?@[\\]_{}".replace("." if label == "3" else "", "") + END
        logprobs = logprobs_after(thinker, row["prompt"] + label)
        end = logprobs[thinker.tokenizer.encode(ends)].logsumexp(0).item()
        assert whole[label] == pytest.approx(open_ended[label] + end, abs=1e-3)


@pytest.mark.parametrize(
    ("script", "fields", "text", "count"),
    [
        (f"<think>Hm.</think>\n\nSure.\n{CALL}\n{CALL}", {}, "Sure.", 2),
        (CALL * 2, {"parallel_tool_calls": False}, "", 1),
        (CALL, {"stop": ["blue", END]}, "", 1),
        (f"{PAINT}<s>", {"stop": "<s>"}, "", 1),
        ("<tool_call>{oops</tool_call>", {}, "<tool_call>{oops</tool_call>", 0),
        (f"<think>Hm.</think>\n\n[{PAINT}, {PAINT}]", {"tool_choice": "required"}, "", 2),
        (PAINT, {"json_schema": {"const": 7}}, "", 1),
        ("7", {"json_schema": {"const": 7}}, "7", 0),
    ],
)
def test_calls_come_apart_from_text(thinker, script, fields, text, count):
    choice = thinker.reply(script + END, tools=TOOLS, **fields)
    assert (choice["text"], calls(choice)) == (text, [("paint", {"sky": "blue"})] * count)
    assert choice["finish_reason"] == ("tool_calls" if count else "stop")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "paint"}}]
)
def test_demanded_call_is_valid_from_a_model_that_knows_nothing(engine, choice):
    row = CHAT | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    valid = [("paint", {"sky": sky}) for sky in ("blue", "grey")]
    for each in one(engine, **row, n=6, temperature=2, seed=0).end.choices:
        (call,) = calls(each)
        assert call in valid or (call, choice) == (("rest", {}), "required")


def test_template_that_knows_tools_gets_them_in_its_own_shapes(thinker):
    prompt = thinker.prompt(messages=HISTORY, tools=TOOLS)
    assert prompt.startswith("tool paint\ntool rest\n")
    assert '<think>Hm.</think>\n\n<tool_call>paint {"sky": "blue"}</tool_call>' in prompt
    assert "tool:paint\ndone" in prompt
    assert "rest" not in thinker.prompt(tools=TOOLS, tool_choice="none")


def test_other_templates_are_told_in_words(plain):
    prompt = plain.prompt(messages=HISTORY, tools=TOOLS, prefix_text="Be brief.")
    assert prompt.startswith("<s>system\nBe brief.\n\nYou can call these tools")
    assert f"assistant\n{CALL}{END}<s>user\n<tool_response>done" in prompt
    assert calls(plain.reply(CALL + END, tools=TOOLS)) == [("paint", {"sky": "blue"})]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"chat_template_kwargs": {"mood": "bad"}, "tools": TOOLS}, "chat_template_kwargs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{"}]}]},
            "messages[0].tool_calls[0].function.arguments",
        ),
        (
            {
                "tools": [*TOOLS, {"function": {"name": "a", "parameters": {"$ref": "#/gone"}}}],
                "tool_choice": "required",
            },
            "tools[2].function.parameters",
        ),
    ],
)
def test_error_names_the_field(thinker, fields, field):
    with pytest.raises(InvalidRequest) as refusal:
        thinker.prompt(**fields)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required", "max_reasoning_tokens": 2},
        {"labels": ["Y", "N"]},
    ],
)
def test_resuming_after_any_piece_gives_the_same_reply(thinker, fields):
    script = f"<think>Hm.</think>\n\nSo.{CALL}{END}"
    fields = fields | {"id": "a", "parallel_tool_calls": False}
    whole = thinker.outcome(script, **fields)
    for cut in range(1, len(whole.pieces) + 1):
        rest = thinker.outcome(script, **fields, published={0: joined(whole.pieces[:cut])})
        assert rest.end.choices == whole.end.choices
        assert joined(whole.pieces[:cut] + rest.pieces) == joined(whole.pieces)


def test_final_message_is_continued(thinker):
    turns = [*CHAT["messages"], {"role": "assistant", "content": "<think>So"}]
    row = {"messages": turns, "continue_final_message": True}
    assert thinker.prompt(**row).endswith("assistant:\n<think>So")
    assert thinker.reply(f"rry.</think>Yes{END}", **row)["text"] == "Yes"


@pytest.mark.parametrize(
    ("script", "fields", "text"),
    [
        (f"a.b.c{END}", {"stop": ".", "min_tokens": 2}, "a.b"),
        (f"a{END}", {"min_tokens": 1}, "a"),
        (f"7{END}", {"json_schema": {"const": 7}, "min_tokens": 5}, "7"),
    ],
)
def test_min_tokens_put_off_stops_but_not_a_finished_value(plain, script, fields, text):
    assert plain.reply(script, **fields)["text"] == text


def test_bias_and_min_tokens_act_on_their_own_request(engine):
    row = {"prompt": "Hi", "max_tokens": 9, "logprobs": 0}
    first = one(engine, **row).tokens
    ending, barred, beside = run(
        engine,
        row | {"logit_bias": {2: 100}, "min_tokens": 4},
        row | {"logit_bias": {first[0]: -100}},
        row,
    )
    assert ending.tokens == [*first[:4], 2]
    assert first[0] not in barred.tokens
    assert beside.tokens == first


ONE_ENGINE = pytest.mark.parametrize("thinker", ["continuous"], indirect=True)


@ONE_ENGINE
def test_call_ends_thoughts_that_were_never_closed_unless_it_was_a_draft(thinker):
    row = {"tools": TOOLS, "chat_template_kwargs": {"begun": True}}
    choice = thinker.reply(f"Hm.\n{CALL}{END}", **row)
    assert (choice["reasoning"], calls(choice)) == ("Hm.", [("paint", {"sky": "blue"})])
    cut = thinker.reply(f"Hm.\n{CALL}", **row, max_tokens=choice["completion_tokens"] - 1)
    assert (cut["reasoning"], calls(cut)) == (f"Hm.\n{CALL}", [])


def strict(**more):
    return [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True} | more}, TOOLS[1]]


RED = CALL.replace("blue", "bred")
FREE = '<tool_call>{"name": "rest", "arguments": {"sky": 1}}</tool_call>'


@pytest.mark.parametrize(
    ("script", "fields", "text", "made"),
    [
        (f"So.{RED}{FREE}{RED}", {}, "So.", ["blue", 1, "blue"]),
        (f"<think>Hm.{RED}", {}, "", ["blue"]),
        ("Use <tool_call> to paint.", {}, "Use <tool_call> to paint.", []),
        (RED, {"tools": TOOLS}, "", ["bred"]),
        (RED, {"tools": TOOLS, "prefer_strict": True}, "", ["blue"]),
        (RED, {"tools": strict(strict=False), "prefer_strict": True}, "", ["bred"]),
    ],
)
@ONE_ENGINE
def test_strict_tool_that_the_model_chooses_gets_valid_arguments(
    thinker, script, fields, text, made
):
    choice = thinker.reply(script + END, **{"tools": strict(), "max_tokens": 250} | fields)
    assert (choice["text"], [given["sky"] for _, given in calls(choice)]) == (text, made)


@ONE_ENGINE
def test_strict_call_that_cannot_be_held_to_its_schema_is_refused_by_name(thinker):
    late = '<tool_call>{"arguments": {"sky": "%s"}, "name": "paint"}</tool_call>' + END
    assert calls(thinker.reply(late % "blue", tools=strict())) == [("paint", {"sky": "blue"})]
    broken = strict(parameters={"properties": {"sky": {"$ref": "#/gone"}}})
    assert thinker.outcome(late % "red", tools=strict()).end.field == "tools[0].function.parameters"
    with pytest.raises(InvalidRequest, match=r"tools\[0\].*'\$ref'"):
        thinker.prompt(tools=broken)
    del broken[0]["function"]["strict"]
    assert calls(thinker.reply(CALL + END, tools=broken, prefer_strict=True))

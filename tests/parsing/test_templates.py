"""Small templates with the traits of published ones. Nothing that was sent may vanish in them."""

import json
import runpy
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from blockq.protocol.chat import tool_call
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.request import Request, parse_request
from blockq.worker.engine.text.chat import ChatTemplate

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_models.py"))
LISTING = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
HERMES = "<tool_call>{{ c.function | tojson }}</tool_call>"
LOOP = "{% for key, value in c.function.arguments.items() %}"
VALUE = "{{ value if value is string else value | tojson }}"


def template(start=LISTING, shown="true", text="{{ m.content }}", call=HERMES, calls="", end=""):
    return (
        f"{start}{{% for m in messages %}}{{% if {shown} %}}<|{{{{ m.role }}}}|>{text}"
        f"{{% for c in (m.tool_calls or []){calls} %}}{call}{{% endfor %}}{end}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{{{ m.content }}}}"


TEMPLATES = {
    "complete": template(),
    "first_system_only": template(shown="loop.first or m.role != 'system'"),
    "no_system_and_alternating": template(
        "", text=refusing("m.role != loop.cycle('user', 'assistant')"), call=""
    ),
    "parts_only": template(text="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "no_results": template(shown="m.role != 'tool'"),
    "first_call_only": template(calls="[:1]"),
    "no_text_beside_calls": template(text="{{ m.content if not m.tool_calls }}"),
    "one_text_a_turn": template(
        LISTING + "{% set said = messages | rejectattr('tool_calls') | map(attribute='role') "
        "| reject('eq', 'tool') | join %}"
        "{% if 'assistantassistant' in said %}{{ raise_exception('no') }}{% endif %}",
        text="{{ m.content if not m.tool_calls }}",
    ),
    "no_definitions": template(
        "{% for t in tools %}{{ t.function.name }}"
        "{{ t.function.parameters.properties }}{% endfor %}"
    ),
    "tagged": template(
        text="{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}",
        call=f"<tool_call><function={{{{ c.function.name }}}}>{LOOP}<parameter={{{{ key }}}}>\n"
        "{{ value }}\n</parameter>{% endfor %}</function></tool_call>",
    ),
    "invoking": template(
        call=f'<minimax:tool_call><invoke name="{{{{ c.function.name }}}}">{LOOP}'
        f'<parameter name="{{{{ key }}}}">{VALUE}</parameter>{{% endfor %}}'
        "</invoke></minimax:tool_call>"
    ),
    "python_without_escapes": template(
        call=f"<|tool_call_start|>[{{{{ c.function.name }}}}({LOOP}{{{{ key }}}}="
        """{{ "'" + value + "'" if value is string else value }}{{ ', ' if not loop.last }}"""
        "{% endfor %})]<|tool_call_end|>"
    ),
    "calls_left_to_the_caller": template("Call with <|tool_call|>." + LISTING, call=""),
    "unheard_of_json": template(
        call="{{ '<do>' if loop.first else ';' }}#{{ loop.index }} {{ c.function.name }} with "
        "{{ '' + c.function.arguments }}{{ '</do>' if loop.last }}"
    ),
}
UNREADABLE = template(call=f"{{{{ c.function.name }}}}{LOOP} --{{{{ key }}}} {VALUE}{{% endfor %}}")
NOW = {"type": "function", "function": {"name": "now"}}
ASKING = {
    "role": "assistant",
    "content": "So.",
    "tool_calls": [tool_call("1", "now", {"a": 1}), tool_call("2", "now", {"a": 2})],
}
ONE, TWO = (
    HERMES.replace("{{ c.function | tojson }}", json.dumps({"name": "now", "arguments": {"a": n}}))
    for n in (1, 2)
)


def tokenizer_with(source):
    empty = Tokenizer(models.WordLevel({"?": 0}, "?"))
    return PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=source)


def prompt(source, *messages, named="", **fields):
    """A message may be given as "role:text"."""
    turns = [
        dict(zip(("role", "content"), each.split(":"), strict=True))
        if isinstance(each, str)
        else each
        for each in messages
    ]
    chat = ChatTemplate(tokenizer_with(TEMPLATES.get(source, source)))
    text = chat.render(parse_request({"messages": turns} | fields), named)
    assert text.startswith(chat.opening(named) if named else "")
    return text.removesuffix("<|assistant|>")


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": f"R{id}"}


def test_command_passes_templates_of_every_trait_and_lists_configs(tmp_path, capsys):
    for name, source in TEMPLATES.items():
        (tmp_path / f"{name}.jinja").write_text(source)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template()}))
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    status, count = SCRIPT["main"]([str(tmp_path)]), len(TEMPLATES) + 1
    printed = capsys.readouterr().out
    assert f"0 of {count} templates fail; 1 of 1 configs are refused" in printed, printed
    assert status == 0


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (template(shown="m.role != 'assistant'"), "would be left out"),
        (UNREADABLE, "is read as"),
    ],
)
def test_command_fails_on_a_template_that_cannot_work(tmp_path, capsys, source, fault):
    (tmp_path / "bad.jinja").write_text(source)
    assert SCRIPT["main"]([str(tmp_path)]) == 1
    assert fault in capsys.readouterr().out


def test_chat_that_loses_nothing_is_not_changed():
    messages = SCRIPT["said"]("system", "system", "user", "user", "system")
    calls = [{"function": {"name": "now", "arguments": {"a": n}}} for n in (1, 2)]
    messages += [ASKING | {"tool_calls": calls}, result("1"), result("2")]
    tools = [NOW | {"function": SCRIPT["TOOLS"][0]["function"] | {"description": "Any."}}]
    own = tokenizer_with(template()).apply_chat_template(messages, tools, tokenize=False)
    assert prompt("complete", *messages, tools=tools) == own


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("first_system_only", "<|system|>N\n\nS<|end|><|user|>U<|end|>"),
        ("no_system_and_alternating", "<|user|>N\n\nS\n\nU<|end|>"),
    ],
)
def test_system_messages_are_joined_and_a_late_one_stays_in_its_place(source, wanted):
    assert prompt(source, "developer:S", "user:U", named="N") == wanted
    late = prompt(source, "system:S", "user:U", "assistant:A", "system:L", "user:V", named="N")
    assert late == f"{wanted}<|assistant|>A<|end|><|user|>L\n\nV<|end|>"


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("complete", f"So.{ONE}{TWO}<|end|><|tool|>R1<|end|>"),
        ("first_call_only", f"So.{ONE}<|end|><|tool|>R1<|end|><|assistant|>{TWO}<|end|>"),
        ("no_text_beside_calls", f"So.<|end|><|assistant|>{ONE}{TWO}<|end|><|tool|>R1<|end|>"),
    ],
)
def test_results_that_come_in_another_order_stay_with_their_calls(source, wanted):
    text = prompt(source, "user:U", ASKING, result("2"), result("1"))
    assert text == f"<|user|>U<|end|><|assistant|>{wanted}<|tool|>R2<|end|>"


def test_calls_are_written_in_the_format_that_the_model_knows():
    text = prompt("calls_left_to_the_caller", "user:U", ASKING, result("1"))
    assert 'So.<|tool_call|>[{"name": "now", "arguments": {"a": 1}}, ' in text
    assert text.endswith("<|tool|>R1<|end|>")
    text = prompt(template(call=""), "user:U", ASKING, result("1"))
    assert text.endswith(f"{TWO}<|end|><|user|><tool_response>\nR1\n</tool_response><|end|>")


def test_tools_are_put_in_words_only_where_they_would_be_lost():
    switched = template(f"{{% if '/bare' not in messages[0].content %}}{LISTING}{{% endif %}}")
    assert prompt(switched, "system:S", "user:U", tools=[NOW]).startswith("<tools>")
    assert '"now"' in prompt(switched, "system:/bare", "user:U", tools=[NOW])
    assert "<tool_call>" in prompt(UNREADABLE, "user:U", tools=[NOW])


def test_message_that_no_layout_saves_is_refused_by_name():
    with pytest.raises(InvalidRequest, match="'narrator'") as refusal:
        prompt(template(shown="m.role != 'narrator'"), "user:a", "narrator:a", named="N")
    assert (refusal.value.field, refusal.value.error_code) == ("messages[1]", "unsupported")


def test_each_role_gets_its_content_in_the_form_that_shows_it_and_no_image_is_lost():
    parts = "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
    source = template(
        text=f"{{% if m.role == 'user' %}}{parts}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    )
    seen = [{"type": "text", "text": "R"}, {"type": "image_url", "image_url": {"url": ""}}]
    messages = [*SCRIPT["said"]("system", "user"), ASKING, result("1") | {"content": seen}]
    text = ChatTemplate(tokenizer_with(source), "<image>").render(Request(messages=messages), "")
    assert text.startswith("<|system|>probed_system_0<|end|><|user|>probed_user_1<|end|>")
    assert text.endswith("R\n(The image follows.)<|end|><|user|><image><|end|><|assistant|>")


@pytest.mark.parametrize(
    ("start", "levels"),
    [
        ("{{ reasoning_effort }}", ",minimal,low,medium,high,xhigh,max"),
        ("{# <|channel|> #}{{ reasoning_effort }}", "low,low,low,medium,high,high,high"),
        (
            "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
            "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}",
            ",low,low,medium,xhigh,xhigh,xhigh",
        ),
        (
            "{{ 'high' if reasoning_effort == 'high' else 'max' }}",
            "max,high,high,high,high,max,max",
        ),
        (
            "{{ reasoning_effort if reasoning_effort in ('none', 'high') }}",
            "none,,,,high,high,high",
        ),
    ],
)
def test_effort_becomes_the_nearest_level_that_the_template_knows(start, levels):
    chat = ChatTemplate(tokenizer_with(template(start)))
    hello = [{"role": "user", "content": "U"}]
    requests = (Request(messages=hello, reasoning_effort=each) for each in SCRIPT["EFFORTS"])
    assert ",".join(chat.render(each, "").partition("<|")[0] for each in requests) == levels

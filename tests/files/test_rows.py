import json

import pytest

from blockq.producer.tables.prompts.template import Template
from blockq.protocol.errors import InvalidRequest, SetupError
from tests.files.reading import prompts, read


def test_row_overrides_flags_and_an_empty_cell_does_not(tmp_path):
    rows = read(tmp_path, "a.csv", "prompt,Max Tokens\na,3\nb,\n", defaults={"max_tokens": 9})
    assert [row.request.max_tokens for row in rows] == [3, 9]


def test_rows_are_bulk_unless_they_say_otherwise(tmp_path):
    rows = read(tmp_path, "a.csv", "prompt,priority\na,\nb,Interactive\n")
    assert [row.request.priority for row in rows] == ["bulk", "interactive"]


def test_wrong_flag_is_refused_once_and_not_for_each_row(tmp_path):
    with pytest.raises(InvalidRequest, match="top_p"):
        read(tmp_path, "a.txt", "a\nb", defaults={"top_p": 7.0})


@pytest.mark.parametrize("number", ["1.000", "1,200"])
def test_number_that_reads_in_two_ways_is_an_error_row(tmp_path, number):
    (row,) = read(tmp_path, "a.csv", f"prompt;max_tokens\na;{number}\n")
    assert "two ways" in row.result.error


def test_cells_hold_lists_and_either_kind_of_prompt(tmp_path):
    content = 'prompt\tmessages\tlabels\na\t\tyes,no\n\t[{"role": "user", "content": "b"}]\t\n'
    first, second = (row.request for row in read(tmp_path, "a.tsv", content))
    assert first.labels == ["yes", "no"]
    assert second.messages == [{"role": "user", "content": "b"}]


def test_misspelled_field_draws_a_warning_and_comes_back_as_a_column(tmp_path, caplog):
    (row,) = read(tmp_path, "a.csv", "prompt,max_token,topic\na,3,food\n")
    assert list(row.columns) == ["prompt", "max_token", "topic"]
    (warning,) = caplog.messages
    assert "'max_token'" in warning and "did you mean 'max_tokens'" in warning


def test_column_in_the_template_is_data_even_if_named_like_a_field(tmp_path):
    (row,) = read(tmp_path, "a.csv", "Title\nText,n\nbees,500\n", template="{n} words on {text}")
    assert (row.request.prompt, row.request.n) == ("500 words on bees", 1)
    assert list(row.columns) == ["Text", "n"]


def test_template_takes_lines_of_plain_text(tmp_path):
    assert prompts(read(tmp_path, "a.txt", "a\nb", template="Q: {line}")) == ["Q: a", "Q: b"]


def test_column_that_the_template_lacks_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"needs 'text'.*'body'"):
        read(tmp_path, "a.csv", "id,body\n1,a", template="{text}")
    rows = read(tmp_path, "a.jsonl", '{"text": "a"}\n{"body": "b"}', template="{text}!")
    assert prompts(rows) == ["a!", "invalid_request"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a} {b}", "{b} [1]"),
        ('Answer as {"x": {"y": 1}}: {b}', 'Answer as {"x": {"y": 1}}: [1]'),
        ("{{b}} is {b}", "{b} is [1]"),
        (r"\1 {} {b}", r"\1 {} [1]"),
    ],
)
def test_template_leaves_values_and_other_braces_alone(template, prompt):
    assert Template(template).fill({"a": "{b}", "b": [1]}) == prompt


def test_template_reaches_no_attributes():
    with pytest.raises(InvalidRequest, match="lacks"):
        Template("{a.__class__}").fill({"a": "x"})


def test_system_flag_makes_a_conversation(tmp_path):
    (row,) = read(tmp_path, "a.txt", "hi", system="Be brief.")
    assert [tuple(turn.values()) for turn in row.request.messages] == [
        ("system", "Be brief."),
        ("user", "hi"),
    ]


NESTED = {
    "turns": ["a", "b"],
    "doc": {"title": "T", "x y": [{"z": 1}]},
    "a.b": "flat",
    "a": {"b": 0},
}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{turns[0]} {turns[-1]} {turns.1}", "a b b"),
        ("{Doc.title} {doc[title]}", "T T"),
        ("{doc['x y'][0].z} {doc[\"x y\"]}", '1 [{"z": 1}]'),
        ("{a.b}", "flat"),
    ],
)
def test_template_reaches_into_nested_values(template, prompt):
    assert Template(template).fill(NESTED) == prompt


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{turns[2]}", "has 2 items"), ("{doc.name}", "has 'title', 'x y'"), ("{b}", "has 'turns'")],
)
def test_template_says_what_is_there_instead(template, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Template(template).fill(NESTED)


def test_template_reaches_into_json_in_a_cell(tmp_path):
    rows = read(tmp_path, "a.csv", 'id,turns\n1,"[""a"", ""b""]"', template="{turns[1]}")
    assert prompts(rows) == ["b"]


def test_sharegpt_conversation_is_answered_at_the_users_last_turn(tmp_path):
    said = [("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    turns = [{"from": speaker, "value": text} for speaker, text in said]
    rows = [{"conversations": turns}, {"conversations": [{"from": "cat", "value": "x"}]}]
    good, bad = read(tmp_path, "a.json", json.dumps(rows))
    assert [tuple(turn.values()) for turn in good.request.messages] == [
        *(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    assert good.columns == rows[0]
    assert "from 'cat'" in bad.result.error


def test_template_and_system_message_come_from_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.txt").write_bytes("Café:\r\n{line}\r\n".encode("utf-16"))
    (tmp_path / "s.txt").write_text("Be brief.\n")
    (row,) = read(tmp_path, "a.txt", "hi", template="@t.txt", system="@s.txt")
    assert [turn["content"] for turn in row.request.messages] == ["Be brief.", "Café:\nhi"]
    assert prompts(read(tmp_path, "a.txt", template="@{line} wrote")) == ["@hi wrote"]
    with pytest.raises(SetupError, match=r"no file 'gone\.txt'"):
        read(tmp_path, "a.txt", template="@gone.txt")


def test_limit_reads_only_the_first_rows(tmp_path):
    assert prompts(read(tmp_path, "a.json", '["a", "b",\noops', limit=2)) == ["a", "b"]

import json
import logging

import pytest
from msgspec.structs import replace

from blockq.protocol.errors import SetupError
from tests.files.reading import prompts, read

GOLD = "text,labels\nGreat,no\nDull,yes\n"
ASKED = {"template": "Good? {text}"}


def table(column, *values):
    return "\n".join([f"text;{column}", *(f"a;{value}" for value in values)])


@pytest.mark.parametrize(
    ("column", "values", "reason"),
    [
        ("labels", ["no", "yes"], "line 2 holds the single label 'no'"),
        ("priority", ["high", "low"], "cannot take"),
        ("temperature", [21.5, 18], "21.5, far above"),
        ("n", range(1, 6), "counts the rows"),
    ],
)
def test_column_that_may_be_data_stops_the_run_and_names_both_ways_out(
    tmp_path, column, values, reason
):
    with pytest.raises(SetupError, match=rf"'{column}' .*{reason}.*--data '?{column}.*--fields"):
        read(tmp_path, "a.csv", table(column, *values).replace("text", "prompt"))
    rows = read(tmp_path, "a.csv", data=column)
    assert rows[0].request.fields() == {"prompt": "a", "priority": "bulk"}
    assert rows[0].columns[column] == str(values[0])


@pytest.mark.parametrize("column", ["stop", "n", "labels", "Max Tokens", "seed", "tenant", "ttl"])
def test_under_a_template_a_column_is_data_whatever_its_name(tmp_path, column):
    (row,) = read(tmp_path, "a.csv", table(column, 3), **ASKED)
    assert row.request.fields() == {"prompt": "Good? a", "priority": "bulk"}
    assert row.columns[column] == "3"


def test_column_that_is_declared_a_field_overrides_the_flag(tmp_path):
    rows = read(tmp_path, "a.csv", GOLD, {"labels": ["yes", "no"]}, fields="Labels", **ASKED)
    assert [row.request.labels for row in rows] == [["no"], ["yes"]]


def test_columns_that_act_as_fields_come_back(tmp_path):
    content = "text,max_tokens,seed\na,3,1\nb,,1\nc,x,1\nd,4,1\n"
    rows = read(tmp_path, "a.csv", content, fields="max_tokens", **ASKED)
    assert [row.request and row.request.output_limit for row in rows] == [3, 256, None, 4]
    assert rows[0].columns == {"text": "a", "max_tokens": "3", "seed": "1"}


def test_only_a_slip_of_a_distinctive_name_gets_a_did_you_mean(tmp_path, caplog):
    read(tmp_path, "a.csv", "prompt,title,label,step,n_tokens,message,max_token\na,,,,,,\n")
    (warning,) = [record.message for record in caplog.records if "did you mean" in record.message]
    assert "'max_token'" in warning


def test_without_a_template_only_a_column_of_wrong_values_stops_the_run(tmp_path, caplog):
    caplog.set_level(logging.INFO, "blockq")
    with pytest.raises(SetupError, match="--data labels"):
        read(tmp_path, "a.csv", GOLD.replace("text", "prompt"))
    rows = read(tmp_path, "a.csv", "prompt,n\na,0\nb,0\nc,2\n", {"n": 3})
    assert prompts(rows) == ["invalid_request", "invalid_request", "c"]
    assert "act as request fields: 'n'" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "lables"}, "no such column; it has 'text', 'labels'"),
        ({"fields": "text"}, "no such field"),
        ({"data": "labels", "fields": "labels"}, "cannot be both"),
    ],
)
def test_wrong_declaration_is_refused(tmp_path, settings, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, "a.csv", GOLD, **ASKED, **settings)


def test_everyday_words_stay_data(tmp_path):
    content = "prompt,model,store,prediction,tools\na,Golf,Leeds,cat,hammer\n"
    (row,) = read(tmp_path, "a.csv", content)
    assert row.request.fields() == {"prompt": "a", "priority": "bulk"}
    assert len(row.columns) == 5


def test_row_in_openais_spelling_means_what_it_means_over_http(tmp_path):
    parts = [{"type": "text", "text": "Hi"}]
    spelled = {
        "model": "m",
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": parts},
        ],
        "max_completion_tokens": 2,
        "response_format": {"type": "json_object"},
        "logprobs": True,
        "top_logprobs": 3,
    }
    plain, refused = read(
        tmp_path,
        "a.jsonl",
        json.dumps(spelled) + '\n{"prompt": "a", "best_of": 3}',
        {"max_tokens": 9},
        system="Unused.",
    )
    call = {"custom_id": "a", "url": "/chat/completions", "body": spelled}  # as Azure spells it
    (batched,) = read(tmp_path, "b.jsonl", json.dumps(call))
    assert plain.request == replace(batched.request, model=None)  # as a column, it is data
    assert (plain.request.max_tokens, plain.request.logprobs) == (2, 3)
    assert refused.result.error_code == "unsupported"
    (cells,) = read(
        tmp_path, "a.csv", "prompt,Max Completion Tokens,best_of\na,2,1", {"max_tokens": 9}
    )
    assert cells.request.max_tokens == 2


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "Topic,Answers\nWhy?,a; b; c", {}, r"line 1 has 'Topic', 'Answers'\."),
        ("a.csv", "Topic\nred, green, blue", {}, r"line 1 has 'Topic'\."),
        ("a.csv", "My list\n\nTopic;Answer\na;b", {}, r"line 3 has 'Topic', 'Answer'\."),
        (
            "a.csv",
            "Topic,Answers\nWhy?,a; b; c",
            ASKED,
            r"line 1 has 'Topic', 'Answers'\. .*--header",
        ),
        ("a.jsonl", '{"q": "a", "x": 1}', {}, "only 'q', 'x'; --template"),
        ("a.jsonl", '{"promt": "a"}', {}, "did you mean 'prompt'"),
        ("a.jsonl", '{"q": "a"}\n{"x": 1}', ASKED, "needs 'text': it has 'q', 'x'"),
    ],
)
def test_error_lists_the_columns_that_are_there(tmp_path, name, content, settings, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, name, content, **settings)


def test_columns_of_an_earlier_output_are_not_taken_for_misspellings(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "text,prompt_tokens\na,3\n", template="{text}")
    assert rows[0].request.prompt == "a" and "did you mean" not in caplog.text

"""Answers that are rejected, and asked for again."""

import re
import threading

import pydantic
import pytest

from blockq.producer.tables.checks import Check
from blockq.producer.tables.prompts.read_steps import read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.protocol.errors import SetupError

ROW = [{"text": "x"}]


class Plain(pydantic.BaseModel):
    stars: int


class Even(Plain):
    @pydantic.field_validator("stars")
    @classmethod
    def is_even(cls, stars):
        if stars % 2:
            raise ValueError("must be even")
        return stars


class Nested(pydantic.BaseModel):
    reviews: list[Even]


def in_turn(engine, *answers):
    waiting = list(answers)
    engine.answer = lambda prompt, request: waiting.pop(0)


def by_seed(prompt, request):
    return f"seed {request.seed}"


@pytest.mark.parametrize(
    "check",
    [r"^A\d$", re.compile(r"a\d", re.IGNORECASE), lambda answer, row: answer == row["right"]],
)
def test_answer_is_asked_again_with_sampling_and_other_seeds(client, engine, check):
    in_turn(engine, "no", " ", "A1")
    rows = [{"text": "x", "right": "A1"}]
    out = client.table(rows, "{text}", check=check, temperature=0, top_k=1, seed=7)
    assert out == [rows[0] | {"answer": "A1"}]
    first, *later = engine.requests
    assert (first.temperature, first.seed) == (0, 7) and len({7, *(r.seed for r in later)}) == 3
    assert all(request.temperature > 0 and request.top_k is None for request in later)


def test_row_fails_after_its_last_try_with_the_reason_and_the_text(client, engine):
    in_turn(engine, "one", "two")
    (row,) = client.table(ROW, "{text}", check=r"\d", tries=2)
    assert (row["answer"], row["answer_partial_text"]) == (None, "two")
    assert row["answer_error_code"] == "check_failed" and r"\d" in row["answer_error"]


def test_unusable_answer_is_asked_again_only_with_tries(client, engine):
    in_turn(engine, "", "", "yes")
    assert client.table(ROW, "{text}")[0]["answer_error_code"] == "empty_answer"
    assert client.table(ROW, "{text}", tries=2)[0]["answer"] == "yes"


def test_labels_are_not_asked_again_as_they_would_score_the_same(client, engine):
    (row,) = client.table(ROW, "{text}", labels=["x", "y"], check="y")
    assert (row["answer_error_code"], engine.asked()) == ("check_failed", ["x"])


def test_validators_of_a_pydantic_class_are_a_check(client, engine):
    in_turn(engine, '{"stars": 1}', '{"stars": 2}', '{"stars": 3}')
    assert client.table(ROW, "{text}", json_schema=Even, spread=True)[0]["stars"] == 2
    (row,) = client.table(ROW, "{text}", response_format=Even, tries=1)
    assert row["answer_error"] == "the answer is not valid: stars: Value error, must be even"


def test_function_sees_earlier_answers_and_what_it_raises_is_the_reason(client, engine):
    steps = [
        {"column": "a", "template": "{text}"},
        {"column": "b", "template": "{text}!", "check": lambda b, row: int(row["a"]) > 0},
    ]
    good, bad = client.table([{"text": "1"}, {"text": "x"}], steps=steps)
    assert good["b"] == "1!" and "the check raised ValueError: invalid literal" in bad["b_error"]


def test_loop_around_resume_never_gets_a_rejected_answer_again(client, engine, tmp_path):
    engine.answer, seen = by_seed, []

    def check(answer, row):
        seen.append(answer)
        return len(set(seen)) >= 5

    def run():
        return client.table(ROW, "{text}", check=check, tries=2, resume=tmp_path / "kept")[0]

    assert [run()["answer"], run()["answer"]] == [None, None] and len(set(seen)) == len(seen) == 4
    assert run()["answer"] == run()["answer"] == seen[4] and len(engine.asked()) == 5


def test_stopped_run_goes_on_counting(client, engine, tmp_path):
    engine.answer, seen = by_seed, []

    def check(answer, row):
        seen.append(answer)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return False

    options = {"check": check, "tries": 4, "resume": tmp_path / "kept"}
    with pytest.raises(KeyboardInterrupt):
        client.table(ROW, "{text}", **options)
    assert "the last of 4 tries" in client.table(ROW, "{text}", **options)[0]["answer_error"]
    assert len(engine.asked()) == 4


def test_changed_check_judges_the_stored_answers(client, engine, tmp_path):
    def run(check):
        return client.table(ROW, "{text}", check=check, tries=1, resume=tmp_path / "kept")[0]

    in_turn(engine, "a", "b")
    assert [run(check)["answer"] for check in ("z", "a", "b", "b")] == [None, "a", "b", "b"]


def test_answer_that_a_lower_limit_cut_counts_as_no_try(client, engine, tmp_path):
    options = {"json_schema": {"type": "array"}, "temperature": 0, "resume": tmp_path / "kept"}
    for limit, answer in ((1, None), (9, "[1, 2]")):
        engine.answer = lambda prompt, request: prompt if request.max_tokens > 1 else "[1,"
        out = client.table([{"text": "[1, 2]"}], "{text}", max_tokens=limit, **options)
        assert out[0]["answer"] == answer
    assert engine.requests[1].temperature == 0


def test_slow_pattern_ends_and_lets_other_threads_run(monkeypatch):
    monkeypatch.setattr("blockq.producer.tables.checks.PATTERN_SECONDS", 0.1)
    check, faults, started = Check("(a|aa)+$"), [], threading.Event()

    def judge():
        started.set()
        faults.append(check.fault("a" * 90 + "b", dict))

    (thread := threading.Thread(target=judge)).start()
    started.wait()
    assert not faults
    thread.join()
    assert "takes too long" in faults[0]


@pytest.mark.parametrize(
    "pattern", ["a{999999999}", "((a{99}){99}){99}", "(?x) (a {999} #)\n) {999}", "(" * 5000]
)
def test_pattern_that_would_fill_the_memory_is_refused(pattern):
    with pytest.raises(SetupError, match=r"repeats too often|no regular expression"):
        Check(pattern)
    assert Check(r"^(\d{4}-){40}\w{1,100000}$").fault("1234-" * 40 + "a", dict) is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"check": str.isdigit}, "a function"), ({"json_schema": Nested}, "validators of Nested")],
)
def test_recipe_with_code_cannot_be_stored(keys, message):
    steps = read_steps([{"column": "a", "template": "{text}", **keys}], {})
    with pytest.raises(SetupError, match=f"step 'a': a kept job .* {message}"):
        Recipe(steps=steps, listed=True).to_json()


def test_recipe_goes_to_json_and_back():
    keys = {"column": "a", "template": "@@{text}", "check": "x", "when": {"k": 1}, "data": "k"}
    stored = Recipe(steps=read_steps([keys | {"json_schema": Plain}], {}), limit=3).to_json()
    steps = read_steps([keys | {"json_schema": Plain.model_json_schema()}], {})
    assert Recipe.from_json(stored) == Recipe(steps=steps, limit=3)
    with pytest.raises(SetupError, match="format 2, newer than 1"):
        Recipe.from_json(stored.replace(b'"format":1', b'"format":2'))

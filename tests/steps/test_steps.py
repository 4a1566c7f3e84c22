"""Rows with several steps: what each sees, what runs again, and where a failure goes."""

import itertools
import threading

import pandas as pd
import pytest

from blockq.producer.job.table.backend import QueueBackend
from blockq.producer.job.table.in_memory import frame_recipe, frame_records, frame_rows
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.options import TableOptions
from blockq.producer.job.table.run import TableRun, replay
from blockq.producer.tables.frames import as_frame
from blockq.protocol.result import error_result

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "big": {"type": "boolean"}}}


def step(column, template, **keys):
    return {"column": column, "template": template, **keys}


def texts(*values):
    return [{"text": value} for value in values]


def columns(rows, *names):
    return [tuple(row.get(name) for name in names) for row in rows]


def test_later_steps_read_earlier_answers_as_text(client, engine):
    steps = [step("a", "{text}", max_tokens=1), step("b", "{a} of {text}"), step("c", "{b}, {a}")]
    assert client.table(texts("{b} x", "y z"), steps=steps) == [
        {"text": "{b} x", "a": "{b}", "b": "{b} of {b} x", "c": "{b} of {b} x, {b}"},
        {"text": "y z", "a": "y", "b": "y of y z", "c": "y of y z, y"},
    ]


def test_when_skips_a_step_and_what_depends_on_it(client, engine):
    steps = [
        step("kind", "{text}", max_tokens=1),
        step("order", "order {text}", when={"kind": ["bad", "sad"]}),
        step("reply", "reply {order}"),
        step("stars", "stars {text}", when={"n_stars": 5}),
    ]
    rows = [{"text": "bad 1", "n_stars": 5.0}, {"text": "good 2", "n_stars": None}]
    out = client.table(rows, steps=steps, details=True)
    assert columns(out, "order", "reply", "stars", "reply_status", "reply_error") == [
        ("order bad 1", "reply order bad 1", "stars bad 1", "done", None),
        (None, None, None, "skipped", None),
    ]
    assert len(engine.asked()) == 5


def test_spread_fields_fill_templates_and_decide_when(client, engine):
    steps = [
        step("facts", "{text}", json_schema=SCHEMA, spread=True),
        step("visit", "see {city}, {facts.city}", when={"big": True}),
    ]
    rows = texts('{"city": "Rome", "big": true}', '{"city": "Ulm", "big": false}')
    out = client.table(rows, steps=steps)
    assert columns(out, "city", "big", "visit") == [
        ("Rome", True, "see Rome, Rome"),
        ("Ulm", False, None),
    ]


def test_failure_reaches_only_what_depends_on_it_with_its_cause(client, engine):
    engine.answer = lambda prompt, _: "" if prompt == "a x" else prompt
    steps = [step("a", "a {text}"), step("b", "b {a}"), step("c", "c {b}"), step("d", "d {text}")]
    failed, done = client.table(texts("x", "y"), steps=steps)
    assert columns([failed, done], "a", "b", "c", "d") == [
        (None, None, None, "d x"),
        ("a y", "b a y", "c b a y", "d y"),
    ]
    assert failed["c_error"] == f"it needs 'a', which failed: {failed['a_error']}"
    assert failed["c_error_code"] == "empty_answer" and "c_partial_text" not in failed


def test_step_has_its_own_model_and_fields_over_the_common_ones(client, engine, roles):
    other, _ = roles.extra_worker("other", engine=type(engine)())
    steps = [step("a", "{text}"), step("b", "b {a}", model="other", max_tokens=9)]
    steps.append({"column": "v", "embed": "{b}", "dimensions": 4})
    (row,) = client.table(texts("x y z"), steps=steps, max_tokens=2)
    assert (row["a"], row["b"], len(row["v"]), other.asked()) == ("x y", "b x y", 4, ["b x y"])


def test_independent_steps_run_side_by_side(client, engine):
    engine.holding = True
    engine.answer = lambda prompt, _: setattr(engine, "holding", prompt != "c b slow") or prompt
    steps = [step("a", "{text}"), step("b", "b {text}"), step("c", "c {b}")]
    assert client.table(texts("slow"), steps=steps, chat=False)[0]["a"] == "slow"


def test_next_step_does_not_wait_for_the_other_rows(client, engine):
    rows = texts(*(f"{number} {'word ' * 400}" for number in range(150)))
    steps = [step("a", "{text}a", max_tokens=1), step("b", "{text}b{a}", max_tokens=1)]
    client.table(rows, steps=steps)
    places = {}
    for place, prompt in enumerate(engine.prompts):
        places.setdefault(prompt.split()[0], []).append(place)
    assert max(second - first for first, second in places.values()) < 80


def test_equal_greedy_requests_of_any_step_are_computed_once(client, engine):
    steps = [step("a", "{text}", max_tokens=1), step("b", "b {a}"), step("c", "c {text}")]
    out = client.table(texts("x 1", "x 2", "x 1"), steps=steps, temperature=0)
    assert columns(out, "b", "c") == [("b x", "c x 1"), ("b x", "c x 2"), ("b x", "c x 1")]
    assert engine.asked() == ["b x", "c x 1", "c x 2", "x 1", "x 2"]


def test_edit_runs_only_that_step_and_the_prompts_that_it_changes(client, engine, tmp_path):
    def run(rows, middle):
        steps = [step("a", "a {text}"), middle, step("c", "c {b}"), step("d", "d {text} {a}")]
        client.table(texts(*rows), steps=steps, resume=tmp_path / "kept")
        return engine.asked()

    engine.answer = lambda prompt, _: "new" if prompt == "B a y" else prompt.lower()
    assert len(run("xy", step("b", "b {a}"))) == 8
    assert run("xy", step("b", "b {a}")) == []
    assert run("xy", step("b", "B {a}")) == ["B a x", "B a y", "c new"]
    assert run("wyx", step("b", "B {a}")) == ["B a w", "a w", "c b a w", "d w a w"]


def test_later_step_is_kept_when_an_earlier_one_reads_other_columns(client, engine, tmp_path):
    def run(template):
        steps = [step("a", template, max_tokens=1), step("b", "b {a}")]
        return columns(client.table(rows, steps=steps, resume=tmp_path / "kept"), "b")

    draws = itertools.count()
    engine.answer = lambda prompt, _: f"{next(draws)}" if prompt[0] == "b" else None
    rows = [{"x": f"a {at}", "y": f"{kind} y{at}"} for at, kind in enumerate("aac")]
    before, _ = run("{x}"), engine.asked()
    after = run("{y}")
    assert engine.asked() == ["a y0", "a y1", "b c", "c y2"]
    assert len(set(after[:2]) & set(before)) == 2
    assert run("{y}") == after and engine.asked() == []


def test_template_and_first_step_share_their_results(client, engine, tmp_path):
    client.table(texts("x"), "a {text}", resume=tmp_path / "kept")
    steps = [step("a", "a {text}"), step("b", "b {a}")]
    client.table(texts("x"), steps=steps, resume=tmp_path / "kept")
    assert engine.asked() == ["a x", "b a x"]


def test_equal_sampled_rows_each_keep_their_own_answers(client, engine, tmp_path):
    draws = itertools.count()
    engine.answer = lambda prompt, _: f"{next(draws)}" if prompt[0] == "b" else prompt[:3]
    steps = [step("a", "one {text}"), step("b", "b {a}")]
    rows = texts("x", "y", "x", "z")
    first = client.table(rows, steps=steps, resume=tmp_path / "kept")
    assert len({row["b"] for row in first}) == 4 and len(engine.asked()) == 8
    again = client.table(rows[1::2] + rows[::2], steps=steps, resume=tmp_path / "kept")
    assert again == first[1::2] + first[::2] and engine.asked() == []


def test_cell_that_cannot_be_pickled_goes_into_a_later_step(client, engine):
    frame = pd.DataFrame({"text": ["x"], "lock": [threading.Lock()]})
    out = client.table(frame, steps=[step("a", "{text}"), step("b", "{a} {lock}")])
    assert out["b"][0] == f"x {frame['lock'][0]}"


@pytest.mark.parametrize("marked", [False, True])
def test_replay_gives_what_a_held_run_has_finished(client, engine, marked):
    engine.answer = lambda prompt, _: "" if prompt == "b 1" else prompt
    frame, backend = as_frame(texts(*"0123")), QueueBackend(client._core)
    options = TableOptions(None, steps=[step("a", "{text}"), step("b", "b {a}")])
    recipe = frame_recipe(frame, options, backend)
    rows, journal, lines = frame_rows(frame_records(frame, recipe), recipe), Journal(None), []
    run = TableRun(rows, lambda *_: None, journal, backend)
    run.most_rows = 2
    while run.tally.finished < 2:
        run.turn()
    assert run.turn() + run.turn() > 0 and not run.done
    assert engine.asked() == ["0", "1", "b 0", "b 1"]
    assert [(each.done, each.failed) for each in run.tally.steps] == [(2, 0), (1, 1)]
    run.close()

    mark = error_result("", "cancelled", "not yet") if marked else None
    replay(rows, lambda finished, _: lines.extend(finished), journal, backend, mark)
    codes = [line.answers[1].result.error_code for line in lines]
    assert codes == [None, "empty_answer", *["cancelled"] * 2 * marked] and engine.asked() == []
    journal.close()

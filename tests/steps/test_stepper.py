"""Any recipe, with no Redis: results in any order give what step after step would."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from blockq.producer.job.steps.stepper import Stepper
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.resume import Ledger
from blockq.producer.job.table.tally import Tally
from blockq.producer.tables.prompts.read_steps import read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.records import Record
from blockq.protocol.catalog import Catalog
from blockq.protocol.result import Result

SAMPLES = Path(__file__).parents[1] / "samples/steps-1"
FAILED = "failed"


def model(prompt):
    """An array of up to two items, or now and then nothing."""
    draw = zlib.crc32(prompt.encode())
    return json.dumps([f"{draw}.{at}" for at in range(draw // 8 % 3)]) if draw % 8 else ""


def step_after_step(steps):
    lines = [{"text": "x"}]
    for step, needs in steps:
        longer = []
        for line in lines:
            needed = [line[name] for name in needs]
            if FAILED in needed or None in needed:
                answers = [FAILED if FAILED in needed else None]
            elif text := model(step["template"].format_map(line)):
                answers = json.loads(text) or [None] if step["explode"] else [text]
            else:
                answers = [FAILED]
            longer += [line | {step["column"]: answer} for answer in answers]
        lines = longer
    return [list(line.values())[1:] for line in lines]


@st.composite
def recipes(draw):
    steps = []
    for at in range(draw(st.integers(1, 6))):
        needs = [f"s{each}" for each in range(at) if draw(st.booleans())]
        template = f"{draw(st.integers(0, 9))} {at} " + "".join(
            f"{{{n}}}" for n in ["text", *needs]
        )
        keys = {"column": f"s{at}", "template": template, "explode": draw(st.booleans())}
        check = draw(st.sampled_from([None, lambda answer, row: True]))
        steps.append((keys | {"check": check, "tries": 1}, needs))
    return steps


@settings(max_examples=100)
@given(recipes(), st.randoms())
def test_order_of_results_changes_no_line(steps, random):
    recipe = Recipe(steps=read_steps([step for step, _ in steps], {}))
    rows = Rows("rows", lambda: iter([Record(1, {"text": "x"})]), recipe)
    backend = SimpleNamespace(catalog=lambda: Catalog({}), precision="")
    with closing(Journal(None)) as journal:
        stepper = Stepper(rows, Ledger(journal, backend), Tally.of(rows))
        state = stepper.begin(next(iter(rows)))
        while state.open:
            sent = state.unsent.pop(random.randrange(len(state.unsent)))
            stepper.land(state, Result(id=sent.id, status="done", text=model(sent.request.prompt)))
    lines = [
        [each and (FAILED if each.result.error else each.result.text) for each in line.answers]
        for line in stepper.lines(state)
    ]
    assert lines == step_after_step(steps) and not state.unsent


def test_stored_recipe_finds_its_stored_answers(client, engine):
    steps = Recipe.from_json((SAMPLES / "recipe.json").read_bytes()).plain()
    with closing(sqlite3.connect("kept")) as db:
        db.executescript((SAMPLES / "resume.sql").read_text())
    out = client.table([{"text": '["a", "b"]'}] * 2, steps=steps, resume="kept")
    assert [row["reply"] for row in out] == ["a 1", None] * 2 and engine.asked() == []

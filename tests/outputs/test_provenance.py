"""What was run."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from blockq.producer.job.provenance import Provenance
from blockq.protocol.errors import SetupError
from tests.cli.test_resume import OUT, RESUME_FILE, RUN, write
from tests.files.counting import Counting

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("name", ["o.jsonl", "o.parquet", "parts.csv.gz/"])
def test_every_output_says_what_was_run(blockq, command, roles, name):
    engine = Counting()
    engine.info = replace(
        engine.info,
        adapters=("legal",),
        identities={"blockq:echo": "base", "legal": "base+legal"},
        revision="abc123",
        precision="bfloat16, int8",
    )
    roles.aggregator()
    roles.worker(engine)
    write("one two", "three")
    words = ("--template", "{prompt}", "--no-chat", "--model", "legal", "--max-tokens", 9)
    secrets = ("--cache-salt", "secret", "--metadata", "secret")
    assert blockq("run", "a.csv", "-o", name, *words, *secrets).status == 0
    record = json.loads(command("about", name).out)
    assert record.pop("started_at") < record.pop("finished_at")
    sha256 = hashlib.sha256(Path("a.csv").read_bytes()).hexdigest()
    model = {"revision": "abc123", "adapter": "legal", "precision": "bfloat16, int8"}
    assert record == {
        "format": 1,
        "blockq": version("blockq"),
        "input": {"name": "a.csv", "rows": 2, "sha256": sha256},
        "steps": [{"template": "{prompt}", "chat": False, "model": "legal", "max_tokens": 9}],
        "models": [{"name": "blockq:echo", "identity": "base+legal", **model}],
        "prompt_tokens": 3,
        "cached_tokens": 0,
        "completion_tokens": 3,
    }


def test_record_counts_kept_answers_and_is_not_that_of_an_edited_file(blockq, command, engine):
    for prompts in ("a", "abc"):
        write(*prompts)
        blockq(*RUN)
    assert json.loads(command("about", OUT).out)["completion_tokens"] == 3
    OUT.write_text("mine\n")
    assert "has no record" in command("about", OUT).err
    assert "there is no output" in command("about", "absent.csv").err


def test_stored_record_still_opens_and_a_later_one_is_refused(command):
    shutil.copy(SAMPLES / "run-4/out.jsonl", OUT)
    with closing(sqlite3.connect(RESUME_FILE)) as db:
        db.executescript((SAMPLES / "run-4/resume.sql").read_text())
    stored = (SAMPLES / "provenance-1.json").read_bytes()
    assert Provenance.read(stored).input.rows == 3
    assert json.loads(command("about", OUT).out) == json.loads(stored)
    with pytest.raises(SetupError, match="upgrade blockq"):
        Provenance.read(json.loads(stored) | {"format": 2})

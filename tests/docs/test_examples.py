"""The manual's examples, run as a reader would run them, against one `blockq up`.

They share this file so that the models load once. What is asserted of an answer is decided by a
wide margin, and so holds in float32 and in bfloat16.
"""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from blockq import cli
from blockq.protocol.errors import Code
from blockq.protocol.fields import FIELDS
from blockq.protocol.result import Result
from blockq.settings.engine import ECHO_MODEL
from tests.docs.pages import DOCS, PAGES, ROOT, blocks, section
from tests.support.pictures import picture
from tests.support.programs import require
from tests.support.servers import RedisServer

TUTORIAL, COOKBOOK = DOCS / "tutorial.md", DOCS / "cookbook.md"

# A shell example runs if it has only these commands. Those of servers and installers are parsed.
RUNNABLE = re.compile(
    r"(\w+=\$\()?(redis-cli|curl|blockq (run|submit|result|cancel|prompt|dead|status))\b"
    r"(?!.*--watch)"
)
# The reference pages' examples get these in place of the longer files of examples/.
INPUTS = {
    "questions.jsonl": '{"prompt": "One, two,", "max_tokens": 4}\n',
    "questions.csv": "prompt,max_tokens\nWhat is a queue?,32\n",
    "reviews.csv": "text\nI loved it.\n",
    "scans.csv": "file\nreceipt.png\n",
    "letter.txt": "Say yes.",
}


def examples(language, pages):
    for page in pages:
        texts = [text for kind, text in blocks(page.read_text()) if kind == language]
        for number, text in enumerate(texts, 1):
            yield pytest.param(text, id=f"{page.name}-{number}")


def commands(script):
    return [line for line in script.replace("\\\n", " ").splitlines() if line[:1].isalpha()]


def reference_examples(language):
    """Those that stand alone. The tutorial's and the cookbook's build on each other."""
    return [
        example
        for example in examples(language, [p for p in PAGES if p not in (TUTORIAL, COOKBOOK)])
        if language == "python" or all(map(RUNNABLE.match, commands(example.values[0])))
    ]


class Reader:
    """Runs examples in a copy of examples/, with the ports of a deployment for the usual ones."""

    def __init__(self, folder, redis_port, http_port):
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
        shutil.copytree(ROOT / "examples", folder / "examples")  # as the README names them
        self.folder, self.redis_port, self.http_port = folder, redis_port, http_port

    def run(self, language, text, status=0):
        """Returns what the example printed, as `stdout` and `stderr`."""
        redis, http = (f"127.0.0.1:{port}" for port in (self.redis_port, self.http_port))
        text = re.sub(r"(localhost|127.0.0.1):6379", redis, text)
        text = re.sub(r"(localhost|127.0.0.1):8000", http, text)
        hosts = set(re.findall(r"://([\w.:-]+)", text))
        assert hosts <= {redis, http}, "it would call another server"
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(self.folder / "state"),
            "BLOCKQ_REDIS": f"redis://{redis}",
        }
        if language == "python":
            command = [sys.executable, "-c", text]
        else:
            command = ["bash", "-e", "-c", self._shell_functions() + text]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def follow(self, page, title, status=0):
        """Runs a section's examples in order, and returns all that they printed."""
        steps = [step for step in blocks(section(page, title)) if step[0] in ("sh", "python")]
        return "".join(each.stdout + each.stderr for each in (self.run(*s, status) for s in steps))

    def rows(self, name):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))

    def _shell_functions(self):
        return (
            f'redis-cli() {{ {require("redis-cli")} -e -p {self.redis_port} "$@"; }}\n'
            f'curl() {{ {require("curl")} --fail-with-body "$@"; }}\n'
        )


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    """Starts `blockq up` once for any flags, and returns Redis's port and the gateway's."""

    @cache
    def deploy(*flags):
        server = stack.enter_context(RedisServer(tmp_path_factory.mktemp("up") / "redis"))
        command = [sys.executable, "-m", "blockq", "up", "--redis", server.url, "--port", "0"]
        up = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True)
        stack.callback(stack.enter_context(up).terminate)
        return server.port, up.stdout.readline().split()[1].rpartition(":")[2]

    with ExitStack() as stack:
        yield deploy


def cookbook_flags():
    """The cookbook begins by starting the default model and an embedder."""
    _, text = blocks(COOKBOOK.read_text())[0]
    assert text.startswith("blockq up ")
    return shlex.split(text)[2:]


@pytest.fixture
def reader(deploy, tmp_path):
    return Reader(tmp_path, *deploy(*cookbook_flags()))


@pytest.fixture
def reference_reader(deploy, tmp_path, text):
    """The cookbook's models neither rerank nor see, so the echo model stands in for that."""
    echoes = re.search("rerank|--query|image", text)
    flags = ("--model", ECHO_MODEL, "--alias", "*") if echoes else cookbook_flags()
    reader = Reader(tmp_path, *deploy(*flags))
    for name, content in INPUTS.items():
        (tmp_path / name).write_text(content)
    picture(0).save(tmp_path / "receipt.png")
    return reader


def right_answers(output):
    return int(re.search(r"(\d+) of \d+ are right", output)[1])


def test_tutorial_leads_from_a_csv_file_to_a_checked_table(reader):
    def follow(title, status=0):
        return reader.follow(TUTORIAL, title, status)

    assert "2 requests, 0 failed" in follow("Ask about two rows")

    output = follow("Allow only two answers")
    assert "12 rows: 0 will fail" in output and "572 prompt tokens" in output
    assert {row["sentiment"] for row in reader.rows("labelled.csv")} <= {"positive", "negative"}
    assert right_answers(follow("Compare with the known answers")) <= 9
    assert right_answers(follow("Improve the prompt")) == 11

    assert "14 requests, 1 failed, 12 kept" in follow("Add rows, one of them bad", status=1)
    assert reader.rows("labelled.csv")[12]["error_code"] == "empty_prompt"

    output = follow("Mend the failed row")
    assert "14 requests, 0 failed, 13 kept" in output and right_answers(output) == 13


def test_recipe_labels_headlines_and_shows_the_doubtful_one(reader):
    lines = [line.split() for line in reader.follow(COOKBOOK, "Label").splitlines()]
    topics = [words[0] for words in lines[:5]]
    assert topics == ["sports", "business", "weather", "sports", "weather"]
    assert "airline" in min(lines, key=lambda words: int(words[1].rstrip("%")))


def test_recipe_extracts_fields_into_columns(reader):
    reader.follow(COOKBOOK, "Extract")
    found = [(row["city"], row["quantity"]) for row in reader.rows("extracted.csv")]
    assert found == [("Lisbon", "3"), ("Leeds", "12"), ("Osaka", "2")]


def test_recipe_generates_different_variants_of_each_row(reader):
    output = reader.follow(COOKBOOK, "Generate data")
    rows = reader.rows("generated.jsonl")
    assert [len({choice["text"] for choice in row["choices"]}) for row in rows] == [3, 3]
    assert re.search("^(kettle|backpack): .", output, re.M)


def test_recipe_evaluates_each_row_by_its_own_choices(reader):
    assert right_answers(reader.follow(COOKBOOK, "Evaluate")) >= 3
    rows = reader.rows("graded.jsonl")
    assert all(list(row["scores"]) == row["labels"] for row in rows)
    assert [row["text"] for row in rows[:3]] == [" Tokyo", " honey", " Jupiter"]


def test_recipe_extracts_only_from_the_messages_that_are_orders(reader):
    reader.follow(COOKBOOK, "Triage, then extract")
    found = [(row["city"], row["quantity"]) for row in reader.rows("triaged.csv")]
    assert found == [("Lisbon", "3"), ("", ""), ("Leeds", "12"), ("", "")]


def test_recipe_makes_two_judged_pairs_of_each_passage(reader):
    reader.follow(COOKBOOK, "Make questions and answers, with a judge")
    rows = reader.rows("pairs.csv")
    assert [row["id"] for row in rows] == list("112233")
    assert all(row["asked"].endswith("?") and row["verdict"] in ("Yes", "No") for row in rows)


def test_recipe_votes_and_compares_with_the_expected_answers(reader):
    assert "of 3 agree with 'expected'" in reader.follow(COOKBOOK, "Evaluate with votes")
    assert all(1 <= int(row["answer_votes"]) <= 5 for row in reader.rows("voted.csv"))


def test_recipe_embeds_rows_and_finds_one_by_its_meaning(reader):
    assert "tent: Roomy" in reader.follow(COOKBOOK, "Embed")
    assert np.load(reader.folder / "vectors.npy").shape == (12, 384)


def test_recipe_answers_a_chat_and_a_job_with_one_model(reader):
    output = reader.follow(COOKBOOK, "Serve beside a night's job")
    reply, _ = json.JSONDecoder().raw_decode(output)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert [row["status"] for row in reader.rows("replies.csv")] == ["done"] * 12


@pytest.mark.parametrize("text", reference_examples("python"))
def test_python_example_runs(reference_reader, text):
    assert reference_reader.run("python", text).stdout.strip() or "print(" not in text


@pytest.mark.parametrize("text", reference_examples("sh"))
def test_shell_example_runs(reference_reader, text):
    # The request that an example cancels may have finished.
    lenient = 'blockq() { command blockq "$@" || [ "$1$?" = cancel1 ]; }\n'
    assert "error_code" not in reference_reader.run("sh", lenient + text).stdout


def test_every_command_in_an_example_parses():
    lines = [line for example in examples("sh", PAGES) for line in commands(example.values[0])]
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("blockq ")]
    assert calls
    for _, name, *words in calls:
        end = next((at for at, word in enumerate(words) if word in "<>|&"), len(words))
        parser = cli.load(name)[1]
        arguments = parser.parse(words[:end])
        for group in parser.settings:
            arguments.given(group)


def test_every_field_and_error_code_is_documented():
    page = (DOCS / "requests.md").read_text()
    assert not [
        name for name in (*FIELDS, *Result.__struct_fields__, *Code) if f"`{name}`" not in page
    ]

import json
import logging
import runpy
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from blockq.cli import COMMANDS, load, logs
from blockq.protocol.fields import FIELDS
from blockq.settings.commands import RequestSettings
from blockq.settings.engine import EngineSettings
from blockq.settings.variables import as_variables, flag

ROOT = Path(__file__).parents[2]


def engine_settings(*words):
    return load("worker")[1].parse(list(words)).read(EngineSettings)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_a_declared_setting_and_so_has_a_variable(command, name):
    outcome = command(name, "--help")
    declared = {flag(each.name) for group in load(name)[1].settings.values() for each in group}
    listed = {line.split()[0].strip(",") for line in outcome.out.splitlines() if line[:4] == "  --"}
    assert outcome.status == 0
    assert {"--redis", "--queue"} <= listed <= declared


def test_every_request_field_is_a_flag():
    flags = {declared.name for declared in fields(RequestSettings)}
    assert flags == FIELDS.keys() - {"encoding_format"}  # a command decodes a vector of any form


def test_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("BLOCKQ_THREADS", "3")
    monkeypatch.setenv("BLOCKQ_PROMPT_CACHE_RO", "Yes")
    assert engine_settings() == EngineSettings(threads=3, prompt_cache_ro=True)
    assert engine_settings("--threads=5", "--no-prompt-cache-ro") == EngineSettings(threads=5)


def test_settings_reach_another_process_unchanged(monkeypatch):
    monkeypatch.setenv("BLOCKQ_THREADS", "3")
    settings = EngineSettings(model="a b", prefix_reuse=False, kv_memory_mb=0.1, dtype="float32")
    for name, value in as_variables(settings).items():
        monkeypatch.setenv(name, value)
    assert engine_settings() == settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rnu", "did you mean 'run'"),
        ("run --max-token 3", "did you mean '--max-tokens'"),
        ("run --prompt a --max-tokens many", "--max-tokens must be a whole number"),
        ("run --prompt a --top-p 7", "top_p"),
        ("run --prompt a --dtype int4", "must be one of"),
        ("run --prompt a --block-size 0", "--block-size must be at least 1"),
        ("run --prompt a --window-ms nan", "--window-ms"),
        ("run --prompt a --queue {x}", "queue name"),
        ("run --prompt a --redis http://x", "URL is not valid"),
        ("run --prompt a --redis unix://no.sock/no.sock", "cannot reach Redis"),
        ("run --prompt a a.jsonl", "not for a FILE"),
        ("run missing.jsonl", "missing.jsonl: No such file"),
        ("run .", "holds no file of a known format"),
        ("submit a b", "too many arguments"),
        ("submit", "give a prompt"),
        ("result", "ID"),
        ("prompt add name", "usage: blockq prompt add NAME FILE"),
    ],
)
def test_mistake_gets_one_line_and_status_2(command, tmp_path, words, message):
    outcome = command(*words.replace("no.sock/", f"{tmp_path}/").split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err.splitlines()[-1]
    assert "Traceback" not in outcome.err


def test_wrong_variable_is_named(command, monkeypatch):
    monkeypatch.setenv("BLOCKQ_MAX_TOKENS", "many")
    assert "BLOCKQ_MAX_TOKENS must be" in command("run", "--prompt", "a").err


def test_misspelled_flag_does_not_repeat_its_secret(command):
    assert "hunter2" not in command("worker", "--upstream-apikey=hunter2").err


def record(message):
    try:
        raise ValueError("bad\x1b[2J")
    except ValueError:
        extra = {"request_id": "r\x07"}
        log = logging.getLogger("blockq.test")
        return log.makeRecord(
            log.name, logging.ERROR, "", 0, message, (), sys.exc_info(), extra=extra
        )


def test_text_log_cannot_forge_a_line_or_drive_the_terminal():
    first, *rest = logs._Text().format(record("a\nb\x1b[0m")).split("\n")
    assert first.endswith(r"error: a\nb\x1b[0m (request r\x07)")
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_json_log_is_one_line_with_the_request_id():
    (line,) = logs._Json().format(record("a\nb\u2028")).splitlines()
    entry = json.loads(line)
    assert (entry["level"], entry["message"], entry["request_id"]) == (
        "error",
        "a\nb\u2028",
        "r\x07",
    )
    assert "ValueError" in entry["traceback"]


def test_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts/settings_page.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == page, "run `make docs`"

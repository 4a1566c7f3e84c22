"""Child processes, and the tokenizing and publishing that they do beside an engine on a GPU."""

import dataclasses
import logging
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
from transformers import AutoTokenizer

from blockq.protocol.errors import InvalidRequest
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.store.queue import claims
from blockq.worker.engine.factory import build_engine
from blockq.worker.engine.subprocesses import Subprocess, SubprocessDied, try_offload
from blockq.worker.engine.text.encoder import PromptEncoder
from tests.engine.driving import task
from tests.support.servers import eventually

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "prefix_text": "Be brief."}
# It has no guard for its `__main__`, and leaves its child in a call that never ends.
PARENT = """
import functools
from blockq.worker.engine.subprocesses import Subprocess
print("started", flush=True)
Subprocess(functools.partial, exec)("import time; print('called', flush=True); time.sleep(600)", {})
"""


@pytest.fixture
def evaluate():
    with closing(Subprocess(partial, eval)) as child:
        yield lambda code: child(code, {})


def test_results_exceptions_and_log_records_arrive_whatever_the_child_prints(evaluate, caplog):
    assert evaluate("print('noise', flush=True) or __import__('os').getppid()") == os.getpid()
    with pytest.raises(ZeroDivisionError):
        evaluate("1 / 0")
    evaluate("__import__('logging').getLogger('blockq.child').error('%d apples', 3)")
    assert caplog.record_tuples == [("blockq.child", logging.ERROR, "3 apples")]


def test_crash_is_raised_with_its_signal(evaluate):
    for code in ("__import__('signal').raise_signal(15)", "'and so is each later call'"):
        with pytest.raises(SubprocessDied) as death:
            evaluate(code)
        assert death.value.status == -signal.SIGTERM


def test_child_imports_from_added_folders_and_not_from_the_current_one(tmp_path, monkeypatch):
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "wanted.py").touch()
    (tmp_path / "stray.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path, str(tmp_path / "added")])
    with closing(Subprocess(partial, exec)) as execute:
        execute("import wanted", {})
        with pytest.raises(ModuleNotFoundError):
            execute("import stray", {})


def test_child_starts_although_the_current_folder_is_deleted(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with closing(Subprocess(partial, abs)) as child:
        assert child(-1) == 1


@pytest.mark.parametrize("module", ["engine.text.encoder", "engine.schemas.sandbox", "publisher"])
def test_work_of_a_child_needs_no_torch(evaluate, module):
    evaluate(f"bool(__import__('blockq.worker.{module}'))")
    assert not evaluate("'torch' in __import__('sys').modules")


def test_child_in_a_call_ends_with_its_killed_parent_and_never_runs_its_script(tmp_path):
    (script := tmp_path / "parent.py").write_text(PARENT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as parent:
        printed = [parent.stdout.readline() for _ in range(2)]
        parent.kill()
        rest, _ = parent.communicate(timeout=60)  # the pipe is open for as long as the child lives
    assert (printed, rest) == (["started\n", "called\n"], "")


def test_work_that_no_child_can_take_stays_with_the_caller(caplog):
    assert try_offload("counting", partial, lambda: "cannot be pickled") is None
    assert "falling back to counting in the engine's process" in caplog.text


def test_child_tokenizes_as_the_worker_does_until_it_is_killed(llama, monkeypatch, caplog):
    given = AutoTokenizer.from_pretrained(llama), 259, 60, "the context"
    expected = PromptEncoder(*given).encode(task(**CHAT))
    encoder = PromptEncoder(*given, offload=True)
    with monkeypatch.context() as patch:
        patch.setattr(PromptEncoder, "_encode", None)  # which the child does not see
        assert encoder.encode(task(**CHAT)) == expected
        with pytest.raises(InvalidRequest, match="only 60 fit") as refusal:
            encoder.encode(task(prompt="a" * 70))
        assert (refusal.value.field, refusal.value.error_code) == (
            "prompt",
            "context_length_exceeded",
        )
    os.kill(encoder._child._child.pid, 9)
    assert encoder.encode(task(**CHAT)) == expected
    assert "falling back to tokenizing in the engine's process" in caplog.text


def test_child_publishes_pieces_and_results_and_ends_claims(roles, client, link, monkeypatch):
    monkeypatch.setattr(claims, "commit", None)  # which the child does not see
    engine = build_engine(EngineSettings(model=ECHO_MODEL))
    engine.info = dataclasses.replace(engine.info, device="cuda:0")
    roles.aggregator()
    roles.worker(engine)
    prompts = [f"prompt number {at}" for at in range(100)]
    assert [result.text for result in client.map(prompts)] == prompts
    assert "".join(client.submit("one two three", stream=True).stream()) == "one two three"
    assert client.generate("a", metadata={"kept": 1}).metadata == {"kept": 1}
    assert client.generate("a").identity == ECHO_MODEL
    eventually(lambda: not link.call("HLEN", link.keys["holders"]))

import logging
import os
import signal
import subprocess
import sys

import pytest

from blockq.cli import main
from tests.cli.shell import Outcome, Started


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.startswith("BLOCKQ_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and undoes what it did to logging and signals."""

    def run(*words):
        root, ours = logging.getLogger(), logging.getLogger("blockq")
        handlers, levels = root.handlers[:], (root.level, ours.level)
        signals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        root.handlers.clear()
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        finally:
            root.handlers[:] = handlers
            root.setLevel(levels[0])
            ours.setLevel(levels[1])
            logging.captureWarnings(False)
            logging.raiseExceptions = True
            for number, handler in signals.items():
                signal.signal(number, handler)
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def on_queue(redis_url, queue):
    return "--redis", redis_url, "--queue", queue


@pytest.fixture
def blockq(command, on_queue):
    """Runs a command on the test's queue."""
    return lambda *words: command(*words, *on_queue)


@pytest.fixture
def start(tmp_path):
    """Starts a command as a process of its own."""
    started = []

    def launch(*words, program=(sys.executable, "-m", "blockq"), **options):
        log = tmp_path / f"stderr-{len(started)}"
        with log.open("w") as stderr:
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
            started.append(Started([*program, *map(str, words)], log, stderr=stderr, **options))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()

"""Keeps processes running, and leaves none behind."""

import logging
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from blockq.protocol.errors import SetupError
from blockq.settings.process_group import ProcessGroup, ending
from blockq.supervisor.child import Child

log = logging.getLogger(__name__)

_SETUP_STATUS = 2
_TRIES_TO_START = 3
_LOOK_SECONDS = 0.1


class Supervisor:
    """`leftovers` is a temporary folder to remove if this process is killed."""

    def __init__(self, leftovers: Path | None = None) -> None:
        self.children: list[Child] = []
        self.settled = False  # until then, a child that keeps dying is a set-up error
        self.failed = threading.Event()
        self._failure = ""
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._group = ProcessGroup(leftovers)
        threading.Thread(target=self._watch, name="blockq-supervisor", daemon=True).start()

    def add(self, child: Child) -> None:
        with self._lock:
            self.children.append(child)
            child.start(self._group.id)

    def check(self) -> None:
        if self.failed.is_set():
            raise SetupError(self._failure)

    def close(self, stages: Sequence[tuple[Sequence[Child], float]]) -> None:
        """Stop each stage in turn, with the seconds that it may take. Then kill what is left."""
        try:
            with self._lock:
                self._closing.set()
            for children, seconds in stages:
                _stop([child.process for child in children if child.process], seconds)
        finally:
            self._group.kill()
            for child in self.children:
                if child.process:
                    child.process.kill()
                    child.process.wait()
                    child.reap()

    def _watch(self) -> None:
        while not (self._closing.wait(_LOOK_SECONDS) or self.failed.is_set()):
            with self._lock:
                try:
                    if not self._closing.is_set():
                        self._group.tend()
                        for child in self.children:
                            self._tend(child)
                except (SetupError, OSError) as error:
                    self._failure = str(error)
                    self.failed.set()

    def _tend(self, child: Child) -> None:
        if (status := child.reap()) is not None:
            cause = f"the {child.name} {ending(status)}"
            if status == _SETUP_STATUS:
                raise SetupError(child.last_words or cause)
            if status > 0 and child.last_words:
                cause += f": {child.last_words}"
            if not self.settled and child.deaths >= _TRIES_TO_START:
                raise SetupError(f"cannot start: {cause}")
            log.warning("%s; starting it again", cause)
        if child.process is None and time.monotonic() >= child.start_at:
            child.start(self._group.id)


def _stop(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()

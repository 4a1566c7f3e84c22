"""A worker process whose echo engine misbehaves when a prompt says so.

Each request that it starts is noted in a file, so that tests can see what ran twice.
"""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from blockq.settings.engine import EngineSettings
from blockq.settings.queue import WorkerSettings
from blockq.store.link import Link
from blockq.worker.engine.echo import EchoEngine
from blockq.worker.service import Worker


class FragileEngine(EchoEngine):
    """In a streamed prompt, the word `poison` kills the process. Until the file `go` exists,
    `pause` holds up its own request, and `hang` the whole engine."""

    def __init__(self, folder):
        super().__init__(EngineSettings())
        self._folder = folder

    def prepare(self, task):
        with (self._folder / "started").open("a") as started:
            print(task.request.id, file=started)
        return super().prepare(task)

    def add(self, block):
        self._running |= {echo.task.key: echo for echo in block}

    def step(self):
        held_up, go = {}, (self._folder / "go").exists()
        for key, echo in list(self._running.items()):
            word = "".join(echo.words[echo.sent[0] :][:1]).strip()
            if word == "poison":
                os.kill(os.getpid(), signal.SIGKILL)
            elif word == "hang" and not go:
                threading.Event().wait()
            elif word == "pause" and not go:
                held_up[key] = self._running.pop(key)
        events = super().step()
        self._running |= held_up
        if not events:
            time.sleep(0.01)
        return events


def main(url, queue, folder, lease_seconds, stall_seconds):
    logging.basicConfig(level=logging.INFO)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    settings = WorkerSettings(
        lease_seconds=float(lease_seconds), stall_seconds=float(stall_seconds)
    )
    Worker(Link(url, queue), FragileEngine(Path(folder)), settings).run(stop)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Roles as real processes, to be killed."""

import subprocess
import sys
from pathlib import Path

from blockq.settings.engine import ECHO_MODEL
from blockq.store.link import Link
from blockq.store.queue.roster import live_aggregators, live_runners, live_workers
from tests.support.servers import eventually


class Processes:
    """Each method returns once the role is at work. All logs go to one file."""

    def __init__(self, url, queue, folder):
        self.link = Link(url, queue)
        self.log = folder / "roles.log"
        self._url, self._queue, self._folder = url, queue, folder
        self._place = ("--redis", url, "--queue", queue)
        self._all = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            process.kill()
            process.wait()
        self.link.close()

    def aggregator(self, *flags):
        process = self._start("blockq", "aggregator", *self._place, *flags)
        self._until(lambda: f":{process.pid}:" in str(live_aggregators(self.link)), process)
        return process

    def worker(self, lease_seconds=1, stall_seconds=300, fragile=True):
        """With the echo engine; fragile_worker.py says what prompts do to a fragile one."""
        if fragile:
            args = (self._url, self._queue, self._folder, lease_seconds, stall_seconds)
            process = self._start("tests.support.fragile_worker", *args)
        else:
            flags = ("--model", ECHO_MODEL, "--lease-seconds", lease_seconds)
            process = self._start("blockq", "worker", *self._place, *flags)
        self._until(lambda: process.pid in [w.pid for w in live_workers(self.link)], process)
        return process

    def runner(self, *flags):
        process = self._start("blockq", "jobs", *self._place, *flags)
        self._until(lambda: f":{process.pid}:" in str(live_runners(self.link)), process)
        return process

    def go(self):
        (self._folder / "go").touch()

    def starts(self, request_id):
        """How many times a worker has taken this request on."""
        started = self._folder / "started"
        return started.read_text().split().count(request_id) if started.exists() else 0

    def _start(self, module, *args):
        with self.log.open("a") as log:
            command = [sys.executable, "-m", module, *map(str, args)]
            self._all.append(subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[2]))
        return self._all[-1]

    def _until(self, is_live, process):
        eventually(lambda: process.poll() is not None or self.link.retry_until_back(is_live, 30))

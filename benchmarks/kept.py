"""A kept job against an attached run, and a large kept job against a small one, with `blockq:echo`.

python -m benchmarks.kept --rows 200000 --large-rows 20000000
"""

import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds, take_turns
from benchmarks.common.memory import peak_megabytes
from blockq.settings.engine import ECHO_MODEL
from blockq.store.queue.roster import live_runners
from tests.support.processes import Processes
from tests.support.servers import RedisServer, eventually


class Deployment:
    """Each role is a process of its own, and so is each command."""

    def __init__(self, server, runner, folder, rows):
        self.server, self.runner, self._folder = server, runner, folder
        with (folder / "rows.csv").open("w") as file:
            file.write("text,stars\n")
            file.writelines(f"review {at * 7919 % rows} is short,{at % 5}\n" for at in range(rows))

    def attached(self):
        self._blockq("run", "rows.csv", "--template", "{text}", "-o", "run.jsonl", "--overwrite")

    def kept(self):
        self._blockq("run", "rows.csv", "--template", "{text}", "--detach", "--name", "night")
        self._blockq("job", "wait", "night")

    def get(self):
        self._blockq("job", "get", "night", "-o", "got.jsonl", "--overwrite")

    def remove(self):
        self._blockq("job", "rm", "night")

    def _blockq(self, *words):
        command = [sys.executable, "-m", "blockq", *words, "--redis", self.server.url]
        subprocess.run(
            [*command, "--log-level", "error"], cwd=self._folder, stdout=subprocess.PIPE, check=True
        )


@contextmanager
def deployment(rows):
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(folder := Path(name), "--stream-node-max-bytes", "512") as server,
        Processes(server.url, "default", folder) as processes,
    ):
        processes.aggregator()
        processes.worker(lease_seconds=15, fragile=False)
        flags = ["--redis", server.url, "--job-store", folder / "jobs", "--log-level", "error"]
        with subprocess.Popen([sys.executable, "-m", "blockq", "jobs", *flags]) as runner:
            try:
                eventually(lambda: live_runners(processes.link))
                yield Deployment(server, runner, folder, rows)
            finally:
                runner.kill()


def against_attached(bench):
    rows = bench.scaled(bench.arguments.rows)
    with deployment(rows) as roles:

        def kept():
            times = seconds(roles.kept), seconds(roles.get)
            roles.remove()
            return times

        attached, pairs = take_turns(bench.rounds, lambda: seconds(roles.attached), kept)
    to_its_end, with_get = median(pair[0] for pair in pairs), median(map(sum, pairs))
    what = f"a kept job of {rows:,} rows / an attached run, time"
    yield Figure.ratio(what, to_its_end, median(attached))
    yield Figure.ratio(f"{what} with `job get`", with_get, median(attached))


class Cost(NamedTuple):
    microseconds: float  # for each row
    redis_megabytes: float
    runner_megabytes: float


def cost(rows):
    """Memory is the highest that was seen."""
    used, over = [], threading.Event()
    with deployment(rows) as roles:

        def watch():
            while not over.wait(0.1):
                memory = roles.server.admin.info("memory")
                used.append(memory["used_memory"] / 1e6)

        (watcher := threading.Thread(target=watch)).start()
        began = time.perf_counter()
        try:
            roles.kept()
        finally:
            over.set()
            watcher.join()
        each = (time.perf_counter() - began) / rows * 1e6
        return Cost(each, max(used), peak_megabytes(roles.runner.pid))


def growth(bench):
    sizes = [bench.scaled(size) for size in (bench.arguments.rows, bench.arguments.large_rows)]
    small, large = map(cost, sizes)
    what = "{1:,} rows against {0:,}".format(*sizes)
    yield Figure.ratio(f"{what}, time a row", large.microseconds, small.microseconds, "µs")
    yield Figure.ratio(
        f"{what}, Redis's memory", large.redis_megabytes, small.redis_megabytes, "MB"
    )
    peaks = large.runner_megabytes, small.runner_megabytes
    basis = "{:.0f} MB - {:.0f} MB".format(*peaks)
    yield Figure(f"{what}, a runner's further memory in MB", peaks[0] - peaks[1], basis)


def sizes(parser):
    parser.set_defaults(model=ECHO_MODEL)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--large-rows", type=int, default=1_000_000)


if __name__ == "__main__":
    run_parts(__doc__.splitlines()[0], against_attached, growth, own_flags=sizes)

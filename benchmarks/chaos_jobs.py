"""Kill runners, workers and Redis during kept jobs and batches, and compare their output.

    python -m benchmarks.chaos_jobs --kills 200 --seed 1

Each piece of work first runs undisturbed. Then it is started again and again until the kills are
over, and each time it must give that same output, from the same number of requests.
"""

import argparse
import itertools
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.chaos import LEASE_SECONDS, PATIENCE_SECONDS
from benchmarks.chaos_requests import words
from blockq import Client
from blockq.store import leases
from blockq.store.jobs.records import Jobs
from tests.http.services import CHAT, Services, await_batch, lines, row, start_batch
from tests.support.processes import Processes
from tests.support.servers import RedisServer, eventually

TARGETS = ("runner", "worker", "Redis", "runner")
STEPS = [
    {"column": "first", "template": "{text}", "check": r"\.3\b", "tries": 2, "temperature": 0},
    {"column": "second", "template": "{first} again", "n": 2, "explode": True, "seed": 1},
]
BAD_FIELDS = {
    1: {"n": 0},
    2: {"logprobs": True},
}  # the runner refuses one, and the worker the other
# They differ between any two runs.
VOLATILE = {"id", "request_id", "created", "cached_tokens"}
_MOVING_SECONDS = 20  # for which a kill waits for the work to move, so that it hits a live runner


class KeptJob:
    def __init__(self, client, texts, **options):
        self._rows = [{"number": at, "text": text} for at, text in enumerate(texts)]
        self._client, self._options = client, options

    def start(self):
        self._job = self._client.start(self._rows, **self._options)
        return self._job.status().id

    def output(self):
        table = self._job.table(timeout=PATIENCE_SECONDS)
        self._job.remove()
        return list(map(steady, table))


class Batch:
    def __init__(self, api, rows, endpoint):
        self._api, self._rows, self._endpoint = api, rows, endpoint

    def start(self):
        self._batch = start_batch(self._api, self._rows, endpoint=self._endpoint)
        return self._batch.id

    def output(self):
        batch = await_batch(self._api, self._batch)
        files = batch.output_file_id, batch.error_file_id
        written = [steady(line) for each in files for line in lines(self._api, each)]
        for each in filter(None, (*files, batch.input_file_id)):
            self._api.files.delete(each)
        return [batch.status, batch.request_counts, batch.usage.total_tokens, *written]


def steady(value):
    if isinstance(value, dict):
        return {name: steady(each) for name, each in value.items() if name not in VOLATILE}
    return list(map(steady, value)) if isinstance(value, list) else value


def make_work(client, api, count, chance):
    """Its rows have shared starts, which a plan reorders, and copies; and some fail."""

    def texts(name, count):
        made = [f"{name} {words(n % 7, 8)} {words(n, chance.randint(1, 9))}" for n in range(count)]
        return [made[n - 1] if name == "table" and n % 10 == 9 else made[n] for n in range(count)]

    plain = [None if n % 100 == 50 else text for n, text in enumerate(texts("table", count))]
    chained = [words(n, 3 if n % 20 == 0 else 5) for n in range(count // 4)]
    chats = [
        row(str(n), text, model=None, **BAD_FIELDS.get(n % 100, {}))
        for n, text in enumerate(texts("chat", count))
    ]
    vectors = [
        {
            "custom_id": text,
            "url": "/v1/embeddings",
            "body": {"input": text.split()[-3:], "dimensions": 8},
        }
        for text in texts("vector", count // 6)
    ]
    return {
        "table": KeptJob(client, plain, template="{text}", temperature=0),
        "steps": KeptJob(client, chained, steps=STEPS),
        "chat batch": Batch(api, chats, CHAT),
        "embeddings batch": Batch(api, vectors, "/v1/embeddings"),
    }


class JobChaos:
    def __init__(self, server, processes, store, work, chance, spares):
        self.server, self.link, self.work, self.chance = server, processes.link, work, chance
        self.happened, self.problems = Counter(), Counter({"outputs that differ": 0})
        self.starters = {
            "worker": partial(processes.worker, LEASE_SECONDS, fragile=False),
            "runner": partial(processes.runner, "--job-store", store),
        }
        processes.aggregator()
        self.roles = {
            role: [start() for _ in range(1 + spares)] for role, start in self.starters.items()
        }
        self.running, self.expected, self.requests = {}, {}, {}
        for name, each in work.items():
            before, job_id = self.results(), each.start()
            eventually(lambda: self.job(job_id).ended, PATIENCE_SECONDS)  # noqa: B023
            self.expected[name], self.requests[name] = each.output(), self.results() - before
        self.results_due = self.results()

    def job(self, job_id):
        return self.link.retry(partial(Jobs(self.link).get, job_id))

    def results(self):
        counts = self.link.retry(
            partial(self.link.call, "HMGET", self.link.keys["stats"], "done", "error")
        )
        return sum(int(count or 0) for count in counts)

    def start_what_has_ended(self):
        self.audit()
        for name in self.work.keys() - self.running.keys():
            self.running[name] = self.work[name].start()
            self.results_due += self.requests[name]

    def audit(self):
        for name in [name for name, job_id in self.running.items() if self.job(job_id).ended]:
            del self.running[name]
            output, expected = self.work[name].output(), self.expected[name]
            self.happened[f"runs of the {name}"] += 1
            self.problems["outputs that differ"] += output != expected
            for found, wanted in itertools.zip_longest(output, expected):
                if found != wanted:
                    print(f"the {name} has {found}, and not {wanted}", file=sys.stderr)
                    break

    def await_movement(self):
        before, until = self.results(), time.monotonic() + _MOVING_SECONDS
        while self.results() == before and time.monotonic() < until:
            self.start_what_has_ended()
            time.sleep(0.02)
        time.sleep(self.chance.choice([0, 0.1, 0.5, 2]) * self.chance.random())

    def kill(self, target):
        self.happened[f"kills of {target}"] += 1
        holders = str(self.link.retry(partial(leases.holders, self.link, [*self.running.values()])))
        self.happened["kills while a runner held work"] += ":" in holders
        if target == "Redis":
            self.server.restart()
            return
        alive = self.roles[target]
        victim = self.chance.choice([each for each in alive if f":{each.pid}:" in holders] or alive)
        victim.kill()
        victim.wait()
        alive[alive.index(victim)] = self.starters[target]()

    def close_books(self):
        until = time.monotonic() + PATIENCE_SECONDS
        while self.running and time.monotonic() < until:
            self.audit()
            time.sleep(0.1)
        self.problems["never ended"] = len(self.running)
        self.problems["requests that ran twice, or never"] = abs(self.results() - self.results_due)
        self.problems["results left over"] = len(self.link.call("KEYS", self.link.keys.out("*")))


def run(rows, kills, seed, folder, spares=1):
    """Returns what happened, and what went wrong. `spares` are further workers and runners."""
    chance = random.Random(seed)
    with (
        # With `everysec`, a kill may undo results that a job has read, which then run again.
        RedisServer(folder / "redis", "--appendonly", "yes", "--appendfsync", "always") as server,
        Processes(server.url, "default", folder) as processes,
        Services(server.url, "default") as services,
        Client(server.url) as client,
    ):
        work = make_work(client, services.gateway().api(), rows, chance)
        chaos = JobChaos(server, processes, folder / "jobs", work, chance, spares)
        targets = list(itertools.islice(itertools.cycle(TARGETS), kills))
        for turn, target in enumerate(chance.sample(targets, kills)):
            chaos.await_movement()
            chaos.kill(target)
            print(f"{turn + 1} of {kills} kills", end="\r", file=sys.stderr)
        chaos.close_books()
        chaos.problems["roles that crashed"] = processes.log.read_text().count("Traceback")
    return chaos.happened, chaos.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000, help="of each job and batch")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keeps the logs, the store and Redis's data")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        counts = run(
            arguments.rows, arguments.kills, arguments.seed, arguments.folder or Path(folder)
        )
    for counter in counts:
        print(", ".join(f"{name}: {count}" for name, count in sorted(counter.items())))
    return int(any(counts[1].values()))


if __name__ == "__main__":
    sys.exit(main())

"""Kill and stop roles and Redis servers at random, and account for every request.

    python -m benchmarks.chaos --requests 1000000 --faults 1000 --seed 1

The requests and faults are divided among one Redis server, a Cluster and a group of Sentinels.
Nothing is sent twice once Redis, and its replica if it has one, has accepted it. So a loss cannot
be hidden.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.chaos_requests import Case, make_case, verdict
from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.store.queue.results import forget
from tests.support.processes import Processes
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster, SentinelGroup

ROLE_FAULTS = {"kill worker": 8, "stop worker": 4, "kill aggregator": 4, "stop aggregator": 1}
SERVERS = {
    "single": (RedisServer, {"restart Redis": 3}),
    "cluster": (Cluster, {"kill master": 1, "freeze master": 1}),
    "sentinel": (SentinelGroup, {"kill master": 1, "freeze master": 1, "stop Sentinel": 1}),
}
# What a queue keeps when it is empty. None of these grows with the number of requests.
BOOKKEEPING = {"in", "in:interactive", "in:bulk", "signals", "meta", "stats", "history", "recent"}
BOOKKEEPING |= {"workers", "loads", "roster", "counted", "aggregators", "warm", "models", "offers"}
ROLES = {"worker": 3, "aggregator": 2}
LEASE_SECONDS = 2
MOST_WAITING = 10_000
PATIENCE_SECONDS = 300  # with no new result, after which the waiting requests count as lost


class Chaos:
    def __init__(self, servers, processes: Processes, chance: random.Random) -> None:
        self.servers, self.processes, self.chance = servers, processes, chance
        self.link, self.replicas = processes.link, int(not isinstance(servers, RedisServer))
        self.sender = Sender(self.link, self.replicas)
        self.happened: Counter[str] = Counter()
        self.problems = Counter({"lost": 0})
        self.waiting: list[Case] = []
        self.starters = {"worker": partial(processes.worker, LEASE_SECONDS)}
        self.starters["aggregator"] = processes.aggregator
        self.roles = {role: [self.starters[role]() for _ in range(n)] for role, n in ROLES.items()}

    def redis(self, commands: list) -> list:
        with self.link.replicated(self.replicas):
            return self.link.retry_until_back(
                partial(self.link.pipeline, commands), PATIENCE_SECONDS
            )

    def send(self, cases: list[Case]) -> None:
        self.happened["requests"] += len(cases)
        self.happened["bad requests"] += sum(case.error is not None for case in cases)
        raw = [case.sent for case in cases if isinstance(case.sent, dict)]
        self.redis([("XADD", self.link.keys["in"], "*", *sum(each.items(), ())) for each in raw])
        if any(self.sender.send([case.sent for case in cases if isinstance(case.sent, Outgoing)])):
            raise RuntimeError("a request was refused")
        self.waiting += cases

    def audit(self, leave: int) -> None:
        """Check and delete results, until at most `leave` requests still wait."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self.waiting) > leave and time.monotonic() < deadline:
            self.replace_dead_workers()
            keys = [self.link.keys.out(case.id) for case in self.waiting]
            replies = self.redis([("XRANGE", key, "-", "+") for key in keys])
            verdicts = list(map(verdict, self.waiting, replies))
            self.problems.update(each for each in verdicts if each not in (None, "right"))
            ended = [case.id for case in itertools.compress(self.waiting, verdicts)]
            self.waiting = [c for c, each in zip(self.waiting, verdicts, strict=True) if not each]
            if ended:
                with self.link.replicated(self.replicas):
                    self.link.retry_until_back(partial(forget, self.link, ended), PATIENCE_SECONDS)
                deadline = time.monotonic() + PATIENCE_SECONDS
            if len(self.waiting) > leave:
                time.sleep(0.5)

    def replace_dead_workers(self) -> None:
        for index, worker in enumerate(self.roles["worker"]):
            if worker.poll() is not None:
                self.happened["workers killed by a request"] += 1
                self.roles["worker"][index] = self.starters["worker"]()

    def strike(self, fault: str) -> None:
        self.happened[fault] += 1
        self.happened["faults with requests in flight"] += self.unfinished() > 0
        action, target = fault.split()
        if target == "Redis":
            self.servers.restart()
        elif target == "master":
            self.servers.fail_over(frozen=action == "freeze").bring_back()
            self.servers.master()
        elif target == "Sentinel":
            self.stop_for_a_while(self.chance.choice(self.servers.sentinels).process)
        elif action == "stop":
            self.stop_for_a_while(self.chance.choice(self.roles[target]))
        else:
            index = self.chance.randrange(len(self.roles[target]))
            self.roles[target][index].kill()
            self.roles[target][index].wait()
            self.roles[target][index] = self.starters[target]()

    def stop_for_a_while(self, process) -> None:
        process.send_signal(signal.SIGSTOP)
        threading.Timer(self.chance.uniform(0.2, 5), process.send_signal, [signal.SIGCONT]).start()

    def unfinished(self) -> int:
        names = ("records", "blocks", "arrivals")
        return sum(self.redis([("HLEN", self.link.keys[name]) for name in names]))

    def close_books(self) -> None:
        keys = self.link.keys
        self.audit(leave=0)
        self.problems["lost"] = len(self.waiting)
        time.sleep(2)  # for workers to end their last claims, and for a second result to show
        # Redis counts each result that it writes, and a second one would also leave its key.
        counts, lost_leases, names, *inboxes = self.redis(
            [
                ("HMGET", keys["stats"], "done", "error"),
                ("HGET", keys["stats"], "leases_lost"),
                ("KEYS", "*"),
                *(("XLEN", key) for key in keys.inboxes),
            ]
        )
        results = sum(int(count or 0) for count in counts)
        self.problems["doubled"] = abs(results + len(self.waiting) - self.happened["requests"])
        self.happened["leases lost"] = int(lost_leases or 0)
        left = {name.decode().removeprefix(keys.prefix) for name in names} - BOOKKEEPING
        self.problems["keys left over"] = len(left - {"dead"}) + sum(inboxes)
        self.problems.update(f"left over: {name}" for name in sorted(left - {"dead"})[:10])
        self.problems["roles that crashed"] = self.processes.log.read_text().count("Traceback")


def run(
    total: int, faults: int, seed: int, folder: Path, servers: str = "single"
) -> tuple[Counter[str], Counter[str]]:
    """Returns what happened, and what went wrong."""
    chance = random.Random(f"{servers} {seed}")
    start, server_faults = SERVERS[servers]
    weights = ROLE_FAULTS | server_faults
    with (
        start(folder / "redis", "--appendonly", "yes") as started,
        Processes(started.url, "default", folder) as processes,
    ):
        chaos = Chaos(started, processes, chance)
        for turn, fault in enumerate(chance.choices([*weights], [*weights.values()], k=faults)):
            numbers = range(total * turn // faults, total * (turn + 1) // faults)
            chaos.replace_dead_workers()
            chaos.audit(leave=MOST_WAITING)
            chaos.send([make_case(number, chance) for number in numbers])
            time.sleep(chance.uniform(0, 0.06))
            chaos.strike(fault)
            print(f"{servers}: {turn + 1} of {faults} faults", end="\r", file=sys.stderr)
        chaos.close_books()
    return chaos.happened, chaos.problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    arguments = parser.parse_args()
    shares = [-(-each // len(arguments.servers)) for each in (arguments.requests, arguments.faults)]
    failed = False
    for servers in arguments.servers:
        with tempfile.TemporaryDirectory() as folder:
            counts = run(*shares, arguments.seed, Path(folder), servers)
        for counter in counts:
            figures = ", ".join(f"{name}: {count}" for name, count in sorted(counter.items()))
            print(f"{servers}: {figures}", flush=True)
        failed |= any(counts[1].values())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Each role's memory and rate behind a small and a large backlog, and Redis's memory for each.

python -m benchmarks.scale --backlogs 100000 1000000
"""

import argparse
import random
import string
import time
from functools import partial
from pathlib import Path

from benchmarks.common.memory import peak_megabytes, print_growth
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing, Sender
from tests.support.processes import Processes
from tests.support.servers import RedisServer, eventually


def measure(backlog: int, folder: Path, drained: int, prompt_bytes: int) -> dict[str, float]:
    text = "".join(random.Random(0).choices(string.ascii_lowercase + " " * 5, k=2 * prompt_bytes))
    figures = {}
    with (
        RedisServer(folder, "--stream-node-max-bytes", "512") as server,
        Processes(server.url, "default", folder) as processes,
    ):
        link, sender = processes.link, Sender(processes.link)

        def waiting() -> int:
            return int(link.call("HLEN", link.keys["records"]))

        def redis_bytes() -> int:
            return int(server.admin.info("memory")["used_memory"])

        def redis_seconds() -> float:
            cpu = server.admin.info("cpu")
            return float(cpu["used_cpu_sys"] + cpu["used_cpu_user"])

        empty, started = redis_bytes(), time.monotonic()
        for first in range(0, backlog, BATCH_REQUESTS):
            numbers = range(first, min(first + BATCH_REQUESTS, backlog))
            prompts = (text[number % prompt_bytes :][:prompt_bytes] for number in numbers)
            sender.send([Outgoing.of({"prompt": prompt, "max_tokens": 8}) for prompt in prompts])
        figures["sent a second"] = backlog / (time.monotonic() - started)

        aggregator = processes.aggregator()
        started, before = time.monotonic(), waiting()
        eventually(lambda: waiting() == backlog, seconds=3600)
        figures["sealed a second"] = (backlog - before) / (time.monotonic() - started)
        full, spent = redis_bytes(), redis_seconds()
        figures["Redis, bytes a waiting request"] = (full - empty) / backlog

        worker = processes.worker(lease_seconds=15, fragile=False)
        started, before = time.monotonic(), waiting()
        eventually(lambda: waiting() <= backlog - drained, seconds=3600)
        figures["finished a second"] = (before - waiting()) / (time.monotonic() - started)
        figures["producer, MB"] = peak_megabytes("self")
        figures["aggregator, MB"] = peak_megabytes(aggregator.pid)
        figures["worker, MB"] = peak_megabytes(worker.pid)
        worker.terminate()
        worker.wait()
        left = waiting()
        results = redis_bytes() - empty - (full - empty) * left / backlog
        figures["Redis, bytes a result"] = results / (backlog - left)
        each = spent / backlog + (redis_seconds() - spent) / (backlog - left)
        figures["Redis, CPU microseconds a request"] = each * 1e6
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backlogs", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--prompt-bytes", type=int, default=400)
    arguments = parser.parse_args()
    drained = min(arguments.backlogs) * 4 // 5
    run = partial(measure, drained=drained, prompt_bytes=arguments.prompt_bytes)
    print_growth(run, arguments.backlogs, "waiting")


if __name__ == "__main__":
    main()

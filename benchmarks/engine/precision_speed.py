"""Speed and memory of int8 and of a GGUF file, as ratios to the model in its default precision.

    python -m benchmarks.engine.precision_speed --model M --gguf FILE [--rows N]

The file must hold the same model. One worker runs at a time, so a large model fits.
"""

import argparse
import logging
import sys
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common.figures import print_table
from benchmarks.common.harness import Bench
from benchmarks.common.memory import peak_megabytes
from blockq.bench.timing import time_queue
from blockq.settings.engine import DEFAULT_MODEL
from blockq.supervisor.plan import Plan


def measure(bench, workloads, **settings):
    """Seconds for each workload, seconds a token for one request, and the peak MB until then."""
    # Speculation gains more on some outputs than on others, and each precision has its own.
    with bench.subject.pipeline(Plan.of(speculate="off", **settings)) as (pipeline, client):
        times = time_queue(client, bench.seeded.fixed(1, 32, 32)).times_between_tokens()
        memory = peak_megabytes(pipeline.pids["worker"])
        return [time_queue(client, rows).seconds for rows in workloads], times[0], memory


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", default=["squad", "math"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", type=Path, action="append", default=[])
    parser.add_argument("--workloads", type=Path, help="a folder with squad.jsonl and the others")
    parser.add_argument("--rows", type=int, default=24, help="of each workload")
    parser.set_defaults(rounds=1, scale=1)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    bench = Bench(arguments)
    workloads = [bench.cold(bench.rows(shape)[: arguments.rows]) for shape in arguments.shapes]
    variants = {
        "default": {"model": arguments.model},
        "int8": {"model": arguments.model, "quantize": "int8"},
        **{path.name: {"model": str(path)} for path in arguments.gguf},
    }
    results = {}
    for name, settings in variants.items():
        print(f"measuring {name}", file=sys.stderr)
        results[name] = measure(bench, workloads, **settings)
    usual, table = results["default"][0], []
    for name, (seconds, token, memory) in results.items():
        gain = geometric_mean(before / after for before, after in zip(usual, seconds, strict=True))
        times = [f"{own:.1f} s" for own in seconds]
        table.append([name, *times, f"{gain:.2f}", f"{token * 1000:.1f} ms", f"{memory:.0f} MB"])
    header = ["throughput / default", "a token of one request", "peak memory by then"]
    print_table(bench.setup, ["weights", *arguments.shapes, *header], table)


if __name__ == "__main__":
    main()

"""Each process's peak memory while `blockq run` embeds a small and a large file of short rows.

python -m benchmarks.embedding.memory --rows 100000 1000000
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.common.memory import peak_megabytes, print_growth
from blockq.settings.engine import ECHO_MODEL


def family(pid):
    yield pid
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in (task / "children").read_text().split():
            yield from family(child)


def role(pid):
    command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
    roles = {"-server": "Redis", " aggregator": "aggregator", " worker": "worker", " run ": "run"}
    return next((name for word, name in roles.items() if word in command), None)


def measure(rows, folder, model, suffix):
    with (folder / "rows.txt").open("w") as file:
        file.writelines(f"This is short row number {number}.\n" for number in range(rows))
    command = [sys.executable, "-m", "blockq", "run", "rows.txt", "--embed", "{text}"]
    command += ["--model", model, "-o", f"vectors.{suffix}", "--log-level", "warning"]
    figures, started = {}, time.monotonic()
    with subprocess.Popen(command, cwd=folder) as run:
        while run.poll() is None:
            with suppress(OSError, IndexError):  # a process has just ended
                for pid in family(run.pid):
                    if name := role(pid):
                        name += ", MB"
                        figures[name] = max(figures.get(name, 0), peak_megabytes(pid))
            time.sleep(0.5)
    if run.returncode:
        sys.exit("the run failed")
    return figures | {"rows a second": rows / (time.monotonic() - started)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--model", default=ECHO_MODEL)
    parser.add_argument("--format", default="npy", choices=["npy", "parquet", "jsonl"])
    arguments = parser.parse_args()
    run = partial(measure, model=arguments.model, suffix=arguments.format)
    print_growth(run, arguments.rows, "rows")


if __name__ == "__main__":
    main()

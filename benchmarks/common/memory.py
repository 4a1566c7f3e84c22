"""The memory of processes, and how it grows with the size of a job."""

import re
import tempfile
from pathlib import Path

from blockq.bench.report import table


def peak_megabytes(pid):
    """Resident, since the process began. Raises OSError or IndexError if it has ended."""
    return _megabytes(pid, "VmHWM")


def resident_megabytes(pid):
    return _megabytes(pid, "VmRSS")


def _megabytes(pid, name):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+)", status)[0]) * 1024 / 1e6


def print_growth(measure, sizes, unit):
    """`measure` takes one of the two sizes and an empty folder, and returns figures by name."""
    runs = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(measure(size, Path(folder)))
    small, large = runs
    header = ["", *(f"{size:,} {unit}" for size in sizes), "ratio"]
    print(table(header, [(n, small[n], large[n], large[n] / small[n]) for n in small]))

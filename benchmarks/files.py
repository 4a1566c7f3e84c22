"""The memory that `blockq run` takes for small files that expand to gigabytes."""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pyarrow as pa

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts
from blockq.settings.engine import ECHO_MODEL
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from tests.files import swollen as s

# A process starts with its parent's peak, so a small one stands between. Its limit keeps a reader
# that has no bound from taking the machine with it.
_MEASURED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, used.ru_maxrss, used.ru_utime + used.ru_stime)
"""
_ENDINGS = {0: "answered", 1: "answered, with failed rows", 2: "refused"}
_NO_MEMORY = "ran out of memory"


def _write_files(scale):
    def n(size):
        return max(round(size * scale), 2)

    def sharing(length, rows):
        texts = ("a", "x" * length)
        cells = {(row, at): texts[at] for row in range(1, n(rows)) for at in (0, 1)}
        return {(0, 0): "prompt", (0, 1): "more"} | cells

    table, ods_table = s.column("prompt", "a"), [s.ods_row("prompt"), s.ods_row("a")]
    s.parquet("0-plain.parquet", pa.array(["a"]))
    s.xlsx("stray-cell.xlsx", Rows=table | {(1_048_575, n(100)): "x"})
    s.xlsx("shared-text-30k.xlsx", Rows=sharing(30_000, 20_000))
    s.xlsx("shared-text-32k.xlsx", Rows=s.column("prompt", *["x" * 32_767] * n(200_000)))
    s.xls("stray-cell.xls", Rows=table, Notes=s.column("notes") | {(65_535, 255): "x"})
    s.ods(
        "stray-cell-in-another-sheet.ods", Rows=ods_table, Notes=[s.ods_row("a"), *s.ods_stray("x")]
    )
    s.ods("repeated-text.ods", Rows=[*ods_table, s.ods_row("x" * 30_000, times=n(200_000))])
    s.parquet("dictionary-100-rows.parquet", s.one_value(n(10_000_000), 100))
    s.parquet("dictionary-300-rows.parquet", s.one_value(n(10_000_000), 300))
    s.parquet("list-of-nulls.parquet", s.list_of_nulls(n(60_000_000)))
    s.parquet("list-of-nulls-among-rows.parquet", s.list_of_nulls(n(60_000_000), among=10_000))
    s.arrow("list-of-nulls.arrow", s.list_of_nulls(n(600_000_000)))
    s.arrow("run-of-one-text.arrow", pa.RunEndEncodedArray.from_arrays([300], ["x" * n(10**7)]))
    s.arrow("one-large-batch.arrow", pa.repeat("x" * n(1_000_000), 1000))
    s.gzipped("empty-lists.jsonl.gz", '"a"\n{"prompt": "a", "more": [', ("[],", n(10**7)), "1]}")
    s.gzipped("open-quote.csv.gz", 'prompt,more\na,b\n"a', ("\n", n(3_000_000)))


def _run(url, file):
    """Its peak in MB with that of its trials, its CPU time, and how it ended."""
    command = [sys.executable, "-c", _MEASURED, "-m", "blockq", "run", file.name, "--redis", url]
    ended = subprocess.run(command, cwd=file.parent, capture_output=True, text=True, check=True)
    status, kibibytes, seconds = map(float, ended.stdout.split())
    ending = _ENDINGS.get(status, _NO_MEMORY)
    return kibibytes * 1024 / 1e6, seconds, _NO_MEMORY if "Traceback" in ended.stderr else ending


def expansion(bench):
    with tempfile.TemporaryDirectory() as folder, Pipeline(Plan.of(model=ECHO_MODEL)) as pipeline:
        with chdir(folder):
            _write_files(bench.arguments.scale)
        plain, *files = sorted(Path(folder).iterdir())
        usual = _run(pipeline.url, plain)[0]
        for file in files:
            peak, seconds, ending = _run(pipeline.url, file)
            yield Figure(
                f"peak memory for `{file.name}`, over that for one row",
                peak / usual,
                f"{peak:.0f} MB / {usual:.0f} MB; {file.stat().st_size / 1000:,.0f} KB, "
                f"{ending} in {seconds:.1f} s of CPU",
                failed=ending == _NO_MEMORY,
            )


if __name__ == "__main__":
    run_parts(__doc__, expansion)

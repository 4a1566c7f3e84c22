"""A format is an entry in a table of formats, and a reader or a writer."""

import gzip
import subprocess
import sys

READER = """
import tomllib
from blockq.producer.tables.read.records import Record

def open_reader(source, settings, needed):
    with source.open() as file:
        rows = tomllib.loads(file.read())["rows"]
    return lambda: (Record(number, row) for number, row in enumerate(rows, 1))
"""
PROGRAM = """
from blockq.producer.tables import read
from blockq.settings.formats import INPUT_FORMATS, InputFormat

read.__path__.append(".")
INPUT_FORMATS["toml"] = InputFormat("toml_reader", (".tml",))

from blockq.cli import load
from blockq.producer.tables.read.inputs import Input
from blockq.settings.commands import InputSettings

for origin, *flags in (["folder"], ["rows", "--input-format=toml"]):
    with Input(origin, load("run")[1].parse(flags).read(InputSettings)) as table:
        print(*(record.values["prompt"] for record in table.reader([])()))
"""


def test_new_format_is_found_by_its_suffix_and_by_the_flag(tmp_path):
    (tmp_path / "toml_reader.py").write_text(READER)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/rows.tml").write_text('rows = [{prompt = "a"}, {prompt = "b"}]')
    (tmp_path / "rows").write_text('rows = [{prompt = "c"}]')
    command = [sys.executable, "-c", PROGRAM]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert outcome.stdout == "a b\nc\n", outcome.stderr


WRITER = """
class TextWriter:
    def __init__(self, export):
        self.count = export.rows.count

    def add(self, finished, model):
        return "".join(f"{line.answers[0].result.text}\\n" for line in finished).encode()

    def end(self):
        return [b"%d rows" % self.count]
"""
WRITING = """
from blockq.producer.tables import write
from blockq.settings.formats import OUTPUT_FORMATS, OutputFormat

write.__path__.append(".")
OUTPUT_FORMATS["log"] = OutputFormat("text_writer:TextWriter")

from blockq.cli import main

for flags in (["-o", "a.log.gz"], ["--output-format=log"]):
    assert main(["run", "rows.txt", "--model=blockq:echo", *flags]) == 0
"""


def test_new_output_format_is_found_by_its_suffix_and_by_the_flag(tmp_path):
    (tmp_path / "text_writer.py").write_text(WRITER)
    (tmp_path / "rows.txt").write_text("a\nb\n")
    command = [sys.executable, "-c", WRITING]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert outcome.stdout == b"a\nb\n2 rows", outcome.stderr
    assert gzip.decompress((tmp_path / "a.log.gz").read_bytes()) == outcome.stdout

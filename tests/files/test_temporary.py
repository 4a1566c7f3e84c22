import errno
import os
import subprocess
import sys
import tempfile

import pytest

from blockq.producer.tables.read.inputs import Input
from blockq.protocol.errors import SetupError
from blockq.settings.commands import InputSettings
from blockq.settings.temporary import TemporaryFolder

HOLDER = """
from blockq.settings.temporary import TemporaryFolder
print(TemporaryFolder().path, flush=True)
input()
"""


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_next_run_clears_the_folder_of_a_killed_one_and_no_other(tmp_path):
    users = tmp_path / "blockq-checkout"
    users.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as run, TemporaryFolder() as own:
        theirs = tmp_path / run.stdout.readline().strip()
        with Input(b"a row", InputSettings()):
            assert set(tmp_path.iterdir()) == {users, own, theirs}
        run.kill()
        run.wait()
        with Input(b"a row", InputSettings()):
            assert set(tmp_path.iterdir()) == {users, own}
    assert list(tmp_path.iterdir()) == [users]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_full_disk_is_named_for_the_copy_of_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    reading, writing = os.pipe()
    os.write(writing, b"a row")
    os.close(writing)
    with pytest.raises(SetupError, match=f"disk of {tmp_path} is full.*copy of.*TMPDIR"):
        Input(f"/dev/fd/{reading}", InputSettings())
    os.close(reading)


def test_full_disk_is_named_for_the_copy_of_a_url(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (tmp_path / "rows.txt").write_text("a row")
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.get_file", no_room)
    with pytest.raises(SetupError, match=f"disk of {tmp_path} is full.*copy of file://"):
        Input(f"file://{tmp_path}/rows.txt", InputSettings())
    assert [each.name for each in tmp_path.iterdir()] == ["rows.txt"]

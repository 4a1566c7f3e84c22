"""Commands, and the processes that they start."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json_lines(self.out)


class Started(subprocess.Popen):
    def __init__(self, command, log, **options):
        super().__init__(command, text=True, **options)
        self._log = log

    @property
    def err(self):
        return self._log.read_text()

    def ready(self):
        """The HTTP address and the Redis URL that `up` prints."""
        word, *addresses = self.stdout.readline().split() or [self.err]
        assert word == "ready"
        return addresses


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def children(pid):
    """Each child's process id, with its command line."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = _state_and_parent(folder.name)
            if int(parent) == pid and state != "Z":
                found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
    return found


def child(pid, word):
    return next((pid for pid, command in children(pid).items() if word in command), None)


def alive(pid):
    try:
        return _state_and_parent(pid)[0] != "Z"
    except OSError:
        return False


def _state_and_parent(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]

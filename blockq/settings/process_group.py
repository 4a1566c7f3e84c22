"""A group of processes that ends when its maker does."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

# The members share their group with this script. Its input is a pipe from the maker, which the
# kernel closes however the maker ends, `kill -9` included. Being a group of their own also keeps
# a terminal's Ctrl-C from them, so that the maker can stop them in order.
_WARDEN = """
trap '' HUP INT TERM
read -r _
kill -TERM 0
sleep 1
[ -z "$LEFTOVERS" ] || rm -rf -- "$LEFTOVERS"
kill -KILL 0
"""


class ProcessGroup:
    """A process joins by `process_group=group.id`.

    `leftovers` is a temporary folder to remove if this process is killed.
    """

    def __init__(self, leftovers: Path | None = None) -> None:
        self._leftovers = leftovers
        self._warden = self._start_warden(0)
        self.id = self._warden.pid

    @property
    def alive(self) -> bool:
        """Until `kill`. After that, its number may be another group's."""
        return self._warden.stdin is not None and not self._warden.stdin.closed

    def tend(self) -> None:
        """Replace a warden that somebody has killed."""
        if self._warden.poll() is not None:
            self._warden.communicate()
            try:
                self._warden = self._start_warden(self.id)
            except PermissionError:  # the whole group has been killed
                self._warden = self._start_warden(0)
                self.id = self._warden.pid

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.id, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self._warden.communicate()

    def _start_warden(self, group: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN],
            env={"PATH": os.defpath, "LEFTOVERS": str(self._leftovers or "")},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=group,
        )


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"

"""One supervised process, and the relay of what it logs."""

import json
import logging
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_STEADY_SECONDS = 10.0  # a process that has lived this long starts its back-off afresh


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] | None = field(default=None, repr=False)
    inherits: Sequence[int] = ()
    plain_level: int = logging.WARNING  # of output that is not a JSON log line
    muted: Collection[str] = ()  # messages not to pass on

    process: subprocess.Popen[bytes] | None = None
    deaths: int = 0
    last_words: str = ""
    start_at: float = 0.0
    _started_at: float = 0.0
    _pause: float = _FIRST_PAUSE
    _relay: threading.Thread | None = None
    _final: bool = False

    def start(self, process_group: int) -> None:
        self.last_words, self._final = "", False
        self._started_at = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self.inherits,
            process_group=process_group,
        )
        self._relay = threading.Thread(target=self._read, args=[self.process.stdout], daemon=True)
        self._relay.start()

    def reap(self) -> int | None:
        """The exit status, once, if the process has ended. It also sets the time of a restart."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        if self._relay:
            self._relay.join(1.0)
        now = time.monotonic()
        if now - self._started_at > _STEADY_SECONDS:
            self._pause = _FIRST_PAUSE
        self.process, self.start_at = None, now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self.deaths += 1
        return status

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                if line := raw.decode(errors="replace").rstrip():
                    self._pass_on(line)

    def _pass_on(self, line: str) -> None:
        try:
            entry = json.loads(line)
            logger, message = logging.getLogger(entry["logger"]), entry["message"]
            level = logging.getLevelNamesMapping()[entry["level"].upper()]
        except (ValueError, TypeError, KeyError):
            entry, logger, message, level = {}, log, line, self.plain_level
        if (not entry or level >= logging.ERROR) and not self._final:
            self.last_words, self._final = message, level >= logging.CRITICAL
        # A critical message is the cause of an exit, which the supervisor reports itself.
        if level < logging.CRITICAL and logger.isEnabledFor(level) and message not in self.muted:
            extra = {"role": self.name, "request_id": entry.get("request_id")}
            record = logger.makeRecord(logger.name, level, "", 0, message, (), None, extra=extra)
            record.exc_text = entry.get("traceback")
            logger.handle(record)

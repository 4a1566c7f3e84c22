"""Logs on standard error, as lines to read or as JSON."""

import json
import logging
import re
import sys
import time
from datetime import UTC, datetime

from blockq.settings.commands import LogSettings

# Control characters and those that reorder text: either could forge a line or drive a terminal.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_LABELS = ("role", "request_id")  # what `extra` may carry


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def start_logging(settings: LogSettings) -> None:
    handler = _Handler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries say too much at `info`, and httpx would log URLs that hold secrets.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("blockq").setLevel(level)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a role outlives a closed standard error


class _Handler(logging.Handler):
    """Looks up standard error each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = escaped(record.getMessage())
        if record.levelno >= logging.CRITICAL:  # what ends the command
            return f"blockq: error: {message}"
        line = time.strftime("%H:%M:%S ", time.localtime(record.created))
        if role := getattr(record, "role", None):
            line += f"[{role}] "
        if record.levelno != logging.INFO:
            line += f"{record.levelname.lower()}: "
        line += message
        if request_id := getattr(record, "request_id", None):
            line += f" (request {escaped(str(request_id))})"
        return "\n    ".join([line, *map(escaped, _traceback(self, record).splitlines())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _LABELS},
            "traceback": _traceback(self, record) or None,
        }
        present = {name: value for name, value in entry.items() if value is not None}
        return json.dumps(present, default=str)


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    return formatter.formatException(record.exc_info) if record.exc_info else record.exc_text or ""

"""Reads what vLLM prints: how far it has loaded, and why it has ended."""

import logging
import re
import time

logger = logging.getLogger(__name__)

# As in "(EngineCore pid=7) ERROR 01-31 12:00:00 [core.py:12] ".
_PREFIX = re.compile(
    r"(\([\w :-]*pid=\d+\) *)?((?P<level>[A-Z]+) [\d-]+ [\d:.]+ (\[\S+\] ?)?)?(\[rank\d+\]: ?)?"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PROGRESS = re.compile(r"(down|\b)load(ing|ed)|compil(ing|e took)|capturing|warming|kv cache size")
_ERROR = re.compile(r"(?:[\w.]*\.)?(?P<kind>\w*(?:Error|Exception)): .*|.*?\berror: (?P<usage>.*)")
_COMPLAINT = re.compile(r"\[?(ERROR|CRITICAL|FATAL)\b")  # in the log, with no exception
# What the outer processes say when an inner one has failed.
_ECHO = re.compile(r"[Ss]ee (root cause|stack trace)|initialization failed|EngineDeadError")
_PRECISION = re.compile(r"\bdtype=torch\.(\w+)")
_PAUSE_SECONDS = 3.0  # between two lines of one progress bar
_LONGEST_CAUSE = 600


class ServerOutput:
    """All of it is logged at the level `debug`."""

    def __init__(self) -> None:
        self.loading = True  # afterwards, a line may quote a request
        self.dtype = ""
        self.error_kind = ""
        self._error = self._complaint = self._last = ""
        self._continues = False
        self._bar_at = 0.0

    @property
    def cause(self) -> str:
        return " ".join((self._error or self._complaint or self._last).split())[:_LONGEST_CAUSE]

    def read(self, raw: str) -> None:
        line = _COLOUR.sub("", raw).rstrip()
        prefix = _PREFIX.match(line)
        assert prefix  # all its parts are optional
        if not (text := line[prefix.end() :]):
            return
        self._last = text.strip()
        if prefix["level"] != "WARNING":
            self._look_for_error(text)
        if _COMPLAINT.match(prefix["level"] or text) and not _ECHO.search(text):
            self._complaint = text
        if not self.dtype and (found := _PRECISION.search(text)):
            self.dtype = found[1]
        if self.loading and prefix["level"] in (None, "INFO") and self._is_progress(text):
            logger.info("vLLM: %s", text[:200])
        else:
            logger.debug("vLLM: %s", line)

    def _look_for_error(self, text: str) -> None:
        """The last one counts: those before it may have been caught."""
        if (found := _ERROR.fullmatch(text)) and not _ECHO.search(text):
            self._error, self.error_kind = found["usage"] or text, found["kind"] or ""
            self._continues = "validation error" in text
        elif self._continues and "[type=" in text:  # pydantic's reason has a line of its own
            self._error = text.partition(" [type=")[0].strip().removeprefix("Value error, ")
            self._continues = False

    def _is_progress(self, text: str) -> bool:
        if text[0].isspace() or _ERROR.fullmatch(text) or len(text) > 300:
            return False
        if re.search(r"\d%", text):
            due = time.monotonic() >= self._bar_at
            self._bar_at = time.monotonic() + _PAUSE_SECONDS if due else self._bar_at
            return due
        return bool(_PROGRESS.search(text.lower()))

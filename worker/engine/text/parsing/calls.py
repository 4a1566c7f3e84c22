"""Parts a reply's calls from its text."""

import hashlib
import string

from blockq.protocol.chat import ToolCall, tool_call
from blockq.protocol.request import Request
from blockq.worker.engine.text.parsing.formats import CallFormat
from blockq.worker.engine.text.parsing.marks import first_mark, undecided_from

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates refuse any other
_ENDS_TRIED = 8  # an argument may hold a mark, so a span does not always end at the first
_STARTS_TRIED = 32  # and thoughts may name the mark, or draft calls, before the real ones


def call_id(request: Request, index: int, ordinal: int) -> str:
    """The same on every worker, so that a stream which another takes over keeps its ids."""
    key = f"{request.id}/{len(request.messages or ())}/{index}/{ordinal}"
    digest = hashlib.blake2b(key.encode(), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


class CallReader:
    """Passes text through, and holds back whatever may turn out to be a call.

    A call that does not parse, or is to a tool that was not offered, stays text. The outcome does
    not depend on how the text is cut into pieces.
    """

    def __init__(self, format: CallFormat, request: Request, index: int = 0) -> None:
        self.calls: list[ToolCall] = []
        self._format, self._request, self._index = format, request, index
        self._tools = request.callable_tools
        self._bare = format.bare if self._tools else ()  # emptied once the answer has begun
        self._held = ""
        self._opening = ""  # of the span with which `_held` starts, if it does
        self._searched = self._tried = 0  # within that span
        self._space = ""  # after the last text; it is dropped if only calls follow
        self._spoken = False

    @property
    def full(self) -> bool:
        """Whether the reply has the one call that it may have. What follows is dropped."""
        return bool(self.calls) and not self._request.parallel_tool_calls

    @property
    def openings(self) -> tuple[str, ...]:
        return self._format.openings if self._tools else ()

    @property
    def span(self) -> str:
        """What may be the start of a call."""
        return self._held if self._opening else ""

    def calls_from(self, text: str) -> int:
        """Where the calls begin with which `text` ends; else its length. They are not taken."""
        start = 0
        for _ in range(_STARTS_TRIED):
            if not (found := first_mark(text, self.openings, start)):
                break
            reader = CallReader(self._format, self._request)
            if not reader.feed(text[found[0] :], final=True).strip() and reader.calls:
                return found[0]
            start = found[0] + 1
        return len(text)

    def feed(self, piece: str, final: bool = False) -> str:
        """The text that is now known to be no call. The `final` piece ends the reply."""
        self._held += piece
        said = []
        while not self.full:
            before = len(self._held), self._opening
            said.append(self._read_span(final) if self._opening else self._read_text(final))
            if (len(self._held), self._opening) == before:
                break
        return "".join(said) + (self._space if final and not self.calls else "")

    def _read_text(self, final: bool) -> str:
        held, format = self._held, self._format
        if self._bare:
            start = held.lstrip()
            if opening := next((each for each in self._bare if start.startswith(each)), ""):
                return self._open(len(held) - len(start), opening)
            if not final and any(each.startswith(start) for each in self._bare):
                return ""
            self._bare = ()
        marks = (*format.openings, *format.dropped)
        if not (found := first_mark(held, marks)):
            return self._say(len(held) if final else undecided_from(held, marks))
        at, mark = found
        if mark in format.openings:
            return self._open(at, mark)
        text = self._say(at)
        self._held = self._held[len(mark) :]
        return text

    def _open(self, at: int, opening: str) -> str:
        self._opening, self._searched, self._tried, self._bare = opening, len(opening), 0, ()
        return self._say(at)

    def _read_span(self, final: bool) -> str:
        held, format = self._held, self._format
        marks = (*format.closings, *format.openings)
        while self._tried < _ENDS_TRIED and (found := first_mark(held, marks, self._searched)):
            at, mark = found
            self._searched, self._tried = at + len(mark), self._tried + 1
            if self._take(self._searched if mark in format.closings else at):
                return ""
        if self._tried < _ENDS_TRIED:
            if not final:
                self._searched = max(self._searched, len(held) - max(map(len, marks), default=0))
                return ""
            if self._take(len(held)):
                return ""
        opening, self._opening = self._opening, ""
        return self._say(len(opening))

    def _take(self, end: int) -> bool:
        """Take the calls out of `_held`, if a span that ends there holds valid ones."""
        names = {tool["function"]["name"] for tool in self._tools}
        try:
            found = self._format.parse(self._held[:end], self._tools)
            if not all(name in names and isinstance(given, dict) for name, given in found):
                return False
            self.calls += [
                tool_call(call_id(self._request, self._index, ordinal), name, given)
                for ordinal, (name, given) in enumerate(found, len(self.calls))
            ]
        except (ValueError, RecursionError):
            return False
        if self.full:
            del self.calls[1:]
        self._held, self._opening = self._held[end:], ""
        return True

    def _say(self, length: int) -> str:
        text, self._held = self._space + self._held[:length], self._held[length:]
        if self.calls and not self._spoken:
            text = text.lstrip()
        said = text.rstrip()
        self._space, self._spoken = text[len(said) :], self._spoken or bool(said)
        return said

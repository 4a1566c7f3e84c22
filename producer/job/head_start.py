"""Which rows go to the workers while a large job is still being read."""

from bisect import insort

from blockq.producer.job.order import Entry

# A row that runs before the rest of its group costs the group's start a second time. So nothing
# runs early unless the reading is long, and then only a small share.
_AFTER_SECONDS = 2.0
_ROWS_READ_FOR_EACH = 128
_MOST = 16_384
_CANDIDATES = 128


class HeadStart:
    """It picks the alphabetically first of the rows so far, since those belong to few groups."""

    def __init__(self, now: float) -> None:
        self._opens_at = now + _AFTER_SECONDS
        self._read = self._picked = 0
        self._candidates: list[Entry] = []
        self._answers: set[str] = set()

    def offer(self, entry: Entry) -> None:
        self._read += 1
        if len(self._candidates) < _CANDIDATES or entry < self._candidates[-1]:
            insort(self._candidates, entry)
            del self._candidates[_CANDIDATES:]

    def pick(self, most: int, now: float) -> list[int]:
        """The numbers of the rows to send now."""
        allowed = min(self._read // _ROWS_READ_FOR_EACH, _MOST) if now >= self._opens_at else 0
        numbers: list[int] = []
        while self._candidates and len(numbers) < min(most, allowed - self._picked):
            entry = self._candidates.pop(0)
            if not (entry.answer and entry.answer in self._answers):
                self._answers.add(entry.answer)
                numbers.append(entry.number)
        self._picked += len(numbers)
        return numbers

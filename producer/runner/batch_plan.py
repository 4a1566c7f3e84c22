"""Plans a batch, and reads its rows in the plan's order.

In a planned batch, a `Place` is one in that order: its row is the position, and its chunk and
offset count the bytes of the rows before.
"""

import codecs
from collections.abc import Iterable, Iterator

from blockq.producer.job.order import Entry, Order, best_cut
from blockq.producer.runner.input_file import InputLine
from blockq.protocol.request import Request
from blockq.store.batch_api.batches import Place
from blockq.store.batch_api.files import CHUNK_BYTES
from blockq.store.batch_api.plans import Plans, Spot

_COPY = 2**32 - 1  # as a row's `shared`: it follows its original


class BatchPlanner:
    def __init__(self) -> None:
        self._order = Order()
        self._refused: list[bytes] = []
        self._end = 0

    def add(self, line: InputLine, request: Request | None) -> None:
        """Each row in turn, with no request if it is a bad one."""
        start, self._end = self._end, line.after.chunk * CHUNK_BYTES + line.after.offset
        spot = Spot(line.row, line.number, start, self._end - start, 0).packed()
        if request:
            self._order.add(Entry.of(line.row, request), spot)
        else:
            self._refused.append(spot)

    def plan(self) -> bytes:
        """Empty if the file's own order is as good."""
        self._order.sort()
        packed, changed, before = bytearray().join(self._refused), self._order.copy_count > 0, -1
        for step in self._order.steps():
            changed, before = changed or step.number < before, step.number
            packed += Spot.unpack(step.content)._replace(shared=step.shared).packed()
            for _, copy in self._order.copies(step.number):
                packed += Spot.unpack(copy)._replace(shared=_COPY).packed()
        return bytes(packed) if changed else b""

    def close(self) -> None:
        self._order.close()


def planned_lines(plans: Plans, start: Place, end: int) -> Iterator[InputLine]:
    spots = list(plans.spots(start.row, end))
    for spot, content, after in zip(spots, plans.read(spots), _places(start, spots), strict=True):
        line = content.removesuffix(b"\n").rpartition(b"\n")[2].removeprefix(codecs.BOM_UTF8)
        yield InputLine(spot.row, spot.line, line, after)


def planned_places(plans: Plans, start: Place, most: int, total: int) -> Iterator[Place]:
    """The places after the next rows. They end with a group, if they can."""
    spots = list(plans.spots(start.row, min(start.row + most + 1, total)))
    if len(spots) > most > 0:
        most = best_cut([spot.shared for spot in spots])
    return _places(start, spots[:most])


def _places(place: Place, spots: Iterable[Spot]) -> Iterator[Place]:
    for spot in spots:
        chunks, offset = divmod(place.offset + spot.size, CHUNK_BYTES)
        place = Place(place.row + 1, spot.line + 1, place.chunk + chunks, offset)
        yield place

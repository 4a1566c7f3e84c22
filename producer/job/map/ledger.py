"""`map(resume=)`: its requests go through the journal, as those of a table do."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from blockq.producer.job.plan import Item
from blockq.producer.job.table.backend import QueueBackend
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.resume import Asked, Ledger
from blockq.producer.sdk.core import Core
from blockq.protocol.errors import SetupError
from blockq.protocol.request import Request
from blockq.protocol.result import Result

_Note = tuple[str, Request, str]  # the key in the journal, what is sent, and the row's own id


class MapLedger(Ledger):
    """Its journal is open until `cleanup`."""

    def __init__(self, core: Core, path: str | os.PathLike[str], cleanup: ExitStack) -> None:
        journal = cleanup.enter_context(closing(Journal(Path(path))))
        cleanup.enter_context(journal.explained())
        super().__init__(journal, QueueBackend(core))
        self.open(())
        self._has_recalled = False

    def item(self, request: Request) -> Item[_Note] | Result:
        name = request.id or ""
        found = self.look_up(Asked(replace(request, id=None), name))
        for stored in reversed(found.earlier):
            if stored.result.status == "done":
                self._has_recalled = True
                return _named(stored.result, name)
        outgoing = self.outgoing(found.request, found.request_id)
        if isinstance(outgoing, Result):
            return _named(outgoing, name)
        return Item((found.key, found.request, name), outgoing)

    def finish(self, note: _Note, result: Result) -> Result:
        key, request, name = note
        self.note(key, request, result)
        return _named(result, name)

    def settle(self, all_finished: bool) -> None:
        """Rows may be a stream, so unlike a table it cannot start over for another model."""
        if not self.bears_out():
            if self._has_recalled:
                raise SetupError(
                    "the queue's model is not the one that the resume file has answers of; "
                    "call `map` again to have the new model answer every row"
                )
            self.confirmed = True
        self.store()
        if all_finished:
            self.end()


def _named(result: Result, name: str) -> Result:
    return replace(result, id=name) if name else result

"""Whether a run may write to a place, and which answers it starts from."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from blockq.producer.job.output import earlier
from blockq.producer.job.output.place import COMPLETE, Place, output_beside, sidecar
from blockq.producer.job.output.written import Written
from blockq.producer.job.provenance import Provenance
from blockq.producer.job.table.journal import Journal
from blockq.producer.tables.read.inputs import Input
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    place: Place
    journal: Journal  # the place's own, which may be new
    source: Input
    provenance: Provenance
    circumstances: Callable[[], str]  # its tenant and server, which a result's key leaves out
    form: str  # two outputs of one run differ in this
    grows: bool  # whether the output is there from the run's start
    resumes: bool  # whether the journal has the answers, and not only what was written

    def make(self, overwrite: bool) -> None:
        """Raises SetupError rather than touch a file that is not this input's own output."""
        place, journal = self.place, self.journal
        files, origin = place.files(), place.origin(self.source)
        occupied = [name for name, size in files.items() if size]
        is_new, same_input = journal.source is None, self._has_same_input(journal)
        # A missing output has been deleted or moved, unless it was not to appear before the end.
        expected = bool(files) or not (self.grows or journal.was_complete)
        own = same_input and expected and (not occupied or Written(journal).covers(place, occupied))
        if not (own or overwrite):
            if occupied:
                self._adopt_moved(is_new, same_input)
            elif is_new and (others := place.other_files()):
                raise self._refusal(f"holds other files, such as {listed(others, 3)}")
        if not files and (renamed := earlier.new_name(place, journal)):
            with closing(Journal(sidecar(renamed))) as other:
                other.take_over(journal, with_output=True)
        is_moved = bool(occupied) and not overwrite
        # With --overwrite, an interrupted run still goes on, if its answers are its own.
        is_replaced = overwrite and (journal.was_complete or journal.noted("borrowed"))
        if is_replaced if own else not is_moved:
            self._clear(occupied)
            journal.restart()
            if is_new and self.resumes and not overwrite:
                self._borrow()
        inputs = " ".join(self._inputs)
        journal.note(output=place.address, form=self.form, inputs=inputs)
        if fresh := journal.is_empty():
            journal.note(circumstances=self.circumstances())
        journal.note(fresh=fresh)
        journal.mark_begun(origin)

    def remember(self) -> None:
        """So that other outputs can find its answers, once it has any."""
        journal, now = self.journal, self.circumstances()  # its worker may have come only now
        unmixed = journal.noted("fresh") or journal.noted("circumstances") == now
        journal.note(circumstances=now if unmixed else None)
        earlier.remember(self.place, self._inputs)

    @property
    def _inputs(self) -> list[str]:
        """A run's is known by its place and by its content, as either may have changed."""
        names, used = [self.source.identity()], self.provenance.input
        names += [(used.sha256 or used.rows_sha256).encode()] * self.resumes
        return list(map(digest, names))

    def _has_same_input(self, journal: Journal) -> bool:
        noted = (journal.noted("inputs") or "").split()
        return journal.source == self.place.origin(self.source) or bool({*noted} & {*self._inputs})

    def _adopt_moved(self, is_new: bool, same_input: bool) -> None:
        """Or else refuse."""
        for writer in earlier.writers_of(self.place, self._inputs):
            if self._has_same_input(writer):
                self.journal.take_over(writer, with_output=True)
                old = writer.path and output_beside(writer.path)
                log.info("%s was written as %s", self.place.name, writer.noted("output") or old)
                if old and not old.exists():
                    writer.discard()
                writer.close()
                return
        if is_new:
            raise self._refusal("exists, and is not the output of an earlier run")
        what = "lines" if self.place.file else "shards"
        edited = f"has {what} that blockq did not write"
        raise self._refusal(edited if same_input else "is the output of another input")

    def _borrow(self) -> None:
        asked = self._inputs, self.provenance, self.circumstances()
        if other := earlier.other_format(self.place, self.form, *asked):
            with closing(other):
                self.journal.take_over(other, with_output=False)
                self.journal.note(borrowed=1)
                log.info(
                    "starting from the answers in %s; for fresh ones, give --overwrite",
                    other.noted("output"),
                )

    def _clear(self, names: list[str]) -> None:
        place = self.place
        if place.path and place.file:
            if names:
                os.truncate(place.path, 0)  # which keeps its permissions
            return
        for name in names if place.file else (COMPLETE, *names):
            place.folder.remove(name)

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(f"{self.place.name} {cause}; give another name, or --overwrite")

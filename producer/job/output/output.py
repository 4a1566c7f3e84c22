"""An output from its opening to its end, for `run` and for `job get`."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from blockq.producer.job.output.claim import Claim
from blockq.producer.job.output.contents import OneFile, Part, ending_of, shards_of
from blockq.producer.job.output.files import GrowingFile, Stream, WholeFiles
from blockq.producer.job.output.place import Place, prepare_runs_dir, runs_dir
from blockq.producer.job.output.written import Written
from blockq.producer.job.provenance import Provenance
from blockq.producer.job.table.journal import InUse, Journal
from blockq.producer.tables.prompts.rows import Finished, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.write.writers import choose_format
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.protocol.request import Request
from blockq.settings.commands import OutputSettings
from blockq.settings.temporary import is_full_disk

log = logging.getLogger(__name__)


class Output:
    """Within `with output.opened()`, give `add` all finished rows in order.

    `provenance` is kept as it stands at the end of that block. Making an Output touches nothing,
    and raises SetupError if its format cannot hold these rows.
    """

    journal: Journal  # while it is open

    def __init__(
        self,
        settings: OutputSettings,
        rows: Rows,
        source: Input,
        provenance: Provenance,
        circumstances: Callable[[], object] = tuple,
    ) -> None:
        """It starts from another output's answers only if those had the same `circumstances`."""
        tenants = {asker.defaults.get("tenant", Request().tenant) for asker in rows.steps}
        self._circumstances = lambda: digest(ascii([sorted(tenants), circumstances()]).encode())
        self._settings, self._source, self._provenance = settings, source, provenance
        name = settings.output or "-"
        self._to_stdout, path = name in ("-", "/dev/stdout"), Path(name)
        is_device = path.exists() and not (path.is_file() or path.is_dir())  # or a pipe
        self._place = None if self._to_stdout or is_device else Place(name)
        self.name = self._place.name if self._place else name
        if self._to_stdout:
            self.name = "standard output"
        self._unremembered: Claim | None = None
        self.expect(rows)

    def expect(self, rows: Rows) -> None:
        """Take these rows instead, if none has been added yet."""
        kind = shards_of(self._settings) if self._place and not self._place.file else OneFile
        self._contents = kind(self._settings, rows, self._source, self._provenance)
        self._row_count = rows.count

    @contextmanager
    def opened(self, resumes: bool = True) -> Iterator[None]:
        """Unless it `resumes`, the answers come from elsewhere, and not from its `journal`."""
        opening = self._at(self._place, resumes) if self._place else self._as_stream(resumes)
        with opening, closing(self._target):
            yield
            with self._explained():
                self._write(self._contents.end())
                self._target.finish()

    def add(self, finished: Finished, model: str) -> None:
        if self._unremembered:
            self._unremembered.remember()
            self._unremembered = None
        with self._explained():
            self._write(self._contents.add(finished, model))

    def _write(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, bytes):
                self._target.write(part)
            else:
                assert isinstance(self._target, WholeFiles)
                self._target.publish(part)

    @contextmanager
    def _at(self, place: Place, resumes: bool) -> Iterator[None]:
        settings = self._settings
        place.check(self._source)
        grows = bool(place.path and place.file and not choose_format(settings).whole)
        form = "url" * (not place.path) + "shards" * (not place.file) + ending_of(settings)
        existed = bool(place.path and place.path.exists())
        with self._explained():
            if not place.path:
                prepare_runs_dir()
            self.journal = journal = Journal(place.journal_path)
        with closing(journal), journal.explained():
            is_new = journal.source is None
            try:
                with self._explained():
                    claim = Claim(
                        place,
                        journal,
                        self._source,
                        self._provenance,
                        self._circumstances,
                        form,
                        grows,
                        resumes,
                    )
                    claim.make(settings.overwrite)
                    self._unremembered = claim
                    self._publish_record(place)
                    self._target: Stream | GrowingFile | WholeFiles = (
                        GrowingFile(place.path, Written(journal))
                        if grows and place.path
                        else WholeFiles(place, Written(journal))
                    )
                yield
            except SetupError:
                if is_new:
                    _leave_nothing(place, journal, existed)
                raise
            with self._explained():
                self._publish_record(place)
            journal.note(provenance=self._provenance.to_json(), size=sum(place.files().values()))
            journal.mark_complete(self._row_count)

    def _publish_record(self, place: Place) -> None:
        """Before the work, this shows whether the store takes a file."""
        if not place.path:
            with place.folder.draft() as draft:
                draft.write(self._provenance.to_json())
                place.folder.publish(draft, place.record_name)

    @contextmanager
    def _as_stream(self, resumes: bool) -> Iterator[None]:
        """Its journal goes once the run is complete, so that the same command runs anew."""
        with ExitStack() as cleanup:
            file = sys.stdout.buffer
            if not self._to_stdout:
                file = cleanup.enter_context(open(self.name, "wb", buffering=0))
            self._target = Stream(file)
            self.journal = journal = _stream_journal(self._source) if resumes else Journal(None)
            complete = False
            try:
                with journal.explained():
                    yield
                complete = True
            except BrokenPipeError:  # the reader has all that it wants
                complete = True
                raise
            finally:
                (journal.discard if complete else journal.close)()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_full_disk(error):
                raise
            drafted = self._place and not self._place.path
            raise SetupError(
                f"cannot write {self.name}: {'TMPDIR' if drafted else 'the disk'} is full "
                f"({error.strerror}); make room, and the same command goes on"
            ) from None


def _stream_journal(source: Input) -> Journal:
    try:
        prepare_runs_dir()
        return Journal(runs_dir() / digest(source.identity()))
    except (OSError, InUse) as error:
        log.warning("this run cannot be resumed: %s", error)
        return Journal(None)


def _leave_nothing(place: Place, journal: Journal, existed: bool) -> None:
    """Of a first run that has been refused, or that could not start."""
    if journal.source is not None:
        if not journal.is_empty() or journal.in_flight() or any(place.files().values()):
            return
        with suppress(OSError, SetupError):
            if not place.path:
                place.folder.remove(place.record_name)
            elif not existed:
                (place.path.unlink if place.file else place.path.rmdir)()
    journal.discard()

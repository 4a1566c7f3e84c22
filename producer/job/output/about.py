"""Reads the record of what was run from an output of any format."""

from contextlib import closing, suppress

from blockq.producer.job.output.earlier import writers_of
from blockq.producer.job.output.place import Place
from blockq.producer.job.output.written import Written
from blockq.producer.job.provenance import PARQUET_KEY, Provenance
from blockq.producer.job.table.journal import Journal
from blockq.protocol.errors import SetupError
from blockq.settings.extras import require_extra


def provenance_of(name: str) -> Provenance:
    place = Place(name)
    if not (files := place.files()):
        raise SetupError(f"there is no output {place.name}")
    stored = _in_parquet(place, min(files)) or _beside(place, list(files))
    for journal in () if stored else writers_of(place):
        stored = stored or journal.noted("provenance")
    if not stored:
        raise SetupError(
            f"{place.name} has no record of what was run: blockq has not written it, "
            "it has been edited, or its resume file is gone"
        )
    return Provenance.read(stored)


def _in_parquet(place: Place, name: str) -> bytes | None:
    with place.folder.open(name) as file:
        if file.read(4) != b"PAR1":
            return None
        require_extra("tables", "reading the format parquet", "pyarrow")
        import pyarrow as pa
        import pyarrow.parquet as pq

        with suppress(pa.ArrowException):
            return (pq.read_schema(file).metadata or {}).get(PARQUET_KEY)
    return None


def _beside(place: Place, names: list[str]) -> bytes | None:
    if not place.path:
        if place.folder.size(place.record_name) is None:
            return None
        with place.folder.open(place.record_name) as file:
            return file.read()
    if not place.journal_path.exists():
        return None
    with closing(Journal(place.journal_path)) as journal, journal.explained():
        return journal.noted("provenance") if Written(journal).covers(place, names) else None

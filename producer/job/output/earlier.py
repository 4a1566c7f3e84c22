"""Finds the journal of an output that was moved, or that holds the same run in another format.

Answers lie only beside their outputs. The user's state folder has just links to those journals,
named by their inputs, and nothing but reuse is lost without them.
"""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from blockq.producer.job.output.place import Place, sidecar
from blockq.producer.job.output.written import Written
from blockq.producer.job.provenance import Provenance
from blockq.producer.job.table.journal import Journal
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.settings.folders import make_private, state_dir

_LINKS = 2000


class _Candidate(NamedTuple):
    same_stem: bool
    answered_at: str  # equal for outputs of which one has all its answers from the other
    form: str
    path: Path


def remember(place: Place, inputs: Iterable[str]) -> None:
    """`inputs` are names for its input, by which the other functions here look it up."""
    with suppress(OSError, SetupError):  # a container may have nowhere to write
        folder = make_private(_links_dir())
        for name in inputs:
            link = folder / f"{name}-{digest(os.fsencode(place.journal_path))}"
            link.unlink(missing_ok=True)
            link.symlink_to(place.journal_path)
        if len(links := os.listdir(folder)) > _LINKS:
            links.sort(key=lambda name: (folder / name).lstat().st_mtime)
            for name in links[: -_LINKS * 3 // 4]:
                (folder / name).unlink(missing_ok=True)


def writers_of(place: Place, inputs: Iterable[str] = ("*",)) -> Iterator[Journal]:
    """The journals of other names that have written what lies here. Each is open in its turn."""
    files = place.files()
    beside = _matching(place.path.parent, ".*.blockq") if place.path else []
    for journal in _opened([*beside, *_linked(inputs)], place):
        with closing(journal):
            # Of a finished output, a part that a user has cut out is the user's.
            whole = not journal.was_complete or journal.noted("size") in (None, sum(files.values()))
            if files and whole and Written(journal).covers(place, files):
                yield journal


def new_name(place: Place, journal: Journal) -> Path | None:
    """That which this missing output has been given within its folder."""
    if not (place.path and place.file and (size := journal.noted("size"))):
        return None
    with suppress(OSError):
        for name in [name for name, each in place.folder.sizes().items() if each == size]:
            path = place.path.with_name(name)
            free = path.is_file() and not (path.is_symlink() or sidecar(path).exists())
            if free and Written(journal).covers(Place(str(path)), [name]):
                return path
    return None


def other_format(
    place: Place, form: str, inputs: Iterable[str], provenance: Provenance, circumstances: str
) -> Journal | None:
    """The journal of the run that a new output is to show in another form.

    It is that of the same name with another ending, or else the last that asked the same. If that
    run has this form already, the user wants another one, perhaps for other samples.
    """
    inputs, stem, found = list(inputs), _stem(place.address), []
    pattern = f".{glob.escape(os.path.basename(stem))}*.blockq"
    beside = _matching(place.path.parent, pattern) if place.path else []
    for journal in _opened([*beside, *_linked(inputs)], place):
        with closing(journal), suppress(SetupError):
            stored = journal.noted("provenance")
            if not stored or (journal.is_empty() and not journal.in_flight()):
                continue
            if journal.noted("circumstances") != circumstances:
                continue
            earlier, same_stem = Provenance.read(stored), _stem(journal.noted("output")) == stem
            same_input = not set(inputs).isdisjoint(journal.noted("inputs").split())
            if same_input and (same_stem or earlier.asks_the_same(provenance)):
                assert journal.path
                when = earlier.finished_at or earlier.started_at
                found.append(_Candidate(same_stem, when, journal.noted("form"), journal.path))
    if not found:
        return None
    best = max(found)
    forms = {each.form for each in found if each.answered_at == best.answered_at}
    return next(_opened([best.path], place), None) if best.same_stem or form not in forms else None


def _links_dir() -> Path:
    return state_dir() / "outputs"


def _linked(inputs: Iterable[str]) -> Iterator[Path]:
    for link in (link for name in inputs for link in _matching(_links_dir(), f"{name}-*")):
        with suppress(OSError):
            if link.exists():
                yield link.readlink()
            else:
                link.unlink()


def _matching(folder: Path, pattern: str) -> list[Path]:
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def _opened(paths: Iterable[Path], place: Place) -> Iterator[Journal]:
    """Not those that are in use, nor another user's, who could have put any answers into them."""
    for path in dict.fromkeys(paths):
        try:
            found = path.lstat()
            if path == place.journal_path or found.st_uid != os.getuid() or not found.st_size:
                continue
            journal = Journal(path, patience=0)
        except (OSError, SetupError):
            continue
        yield journal


def _stem(address: str) -> str:
    return os.path.splitext(address.removesuffix(".gz"))[0]

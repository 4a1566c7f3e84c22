"""All that a client hands over: the records, the recipe, and the image files that they name."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, Self

import msgspec

from blockq.producer.job.scratch import Scratch
from blockq.producer.job.table.backend import RunBackend, can_chat
from blockq.producer.kept import values
from blockq.producer.kept.fetch import Waiting, fetch
from blockq.producer.kept.journal import KeptJournal
from blockq.producer.kept.spool import Spool
from blockq.producer.sdk.image_files import images_from, read_image, with_image_data
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.prompts.template import InputTemplates
from blockq.producer.tables.read.records import Record
from blockq.protocol.errors import Code, InvalidRequest, SetupError, bad_field, shown
from blockq.store.kept.parts import RESULTS, Parts

FOR_RUNNING = ("manifest", "records", "images")
SERIES = (*FOR_RUNNING, "arrow", "form")  # these two are for originals.py

Through = Callable[[Iterable[Any]], Iterator[Any]]  # passes items on, and may rest between them

_SPARE_DEPTH = 2  # a record lies deeper in its segment than when it is packed


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    source: str  # what messages call the input
    recipe: bytes


class Content:
    """In temporary files, a spool for each series."""

    def __init__(self) -> None:
        self.spools = {name: Spool() for name in SERIES}
        self._images = Scratch("CREATE TABLE images (name BLOB PRIMARY KEY, image BLOB);")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._images.close()
        for spool in self.spools.values():
            spool.close()

    @property
    def size(self) -> int:
        return sum(spool.size for spool in self.spools.values())

    @property
    def longest(self) -> int:
        """About the bytes of its longest row."""
        return self.spools["records"].longest + self.spools["images"].longest

    @property
    def manifest(self) -> Manifest:
        (fields,) = self.spools["manifest"]
        return Manifest(**fields)

    def set_manifest(self, manifest: Manifest) -> None:
        self.spools["manifest"].add(values.pack(msgspec.structs.asdict(manifest)))

    def digest(self) -> str:
        """Equal for jobs that ask the same, wherever their files lie and however urgent."""
        recipe = Recipe.from_json(self.manifest.recipe)
        steps = [sorted((step | {"priority": None}).items()) for step in recipe.plain()]
        whole = hashlib.sha256(values.pack([recipe.embeds_prompts, *map(dict, steps)]))
        for name in ("records", "images"):
            whole.update(self.spools[name].digest.digest())
        return whole.hexdigest()

    def add_records(self, records: Iterable[Record], recipe: Recipe) -> int:
        """As many as the recipe takes. Returns their number, without the blank ones."""
        templates = [InputTemplates("-", {}, "prompt", s.image) for s in recipe.steps if s.image]
        add, pack, count = self.spools["records"].add, values.packer(), 0
        with images_from(self._keep_image):
            for record in records:
                add(_packed(record, pack))
                for template in templates:
                    with suppress(InvalidRequest):
                        _open_images(template.fill(record.values)["messages"])
                if not templates:
                    _open_images(record.values.get("messages"))
                if (count := count + (not _is_blank(record))) == recipe.limit:
                    break
        return count

    def records(self, keep_blank: bool = False) -> Iterator[Record]:
        """`keep_blank` is as for `Input.reader`."""
        for line, cells, problem, *kind in self.spools["records"]:
            record = Record(line, cells, problem and InvalidRequest(*problem), *kind)
            if keep_blank or not _is_blank(record):
                yield record

    def recipe(self, backend: RunBackend) -> Recipe:
        about_the_run = {"models": backend.names(), "can_chat": partial(can_chat, backend)}
        return Recipe.from_json(self.manifest.recipe, **about_the_run)

    def rows(
        self,
        backend: RunBackend,
        recipe: Recipe | None = None,
        keep_blank: bool = False,
        through: Through = iter,
    ) -> Rows:
        recipe = recipe or self.recipe(backend)
        keep_blank |= recipe.embeds_prompts
        return Rows(self.manifest.source, lambda: through(self.records(keep_blank)), recipe)

    def download(
        self,
        parts: Parts,
        series: Iterable[str],
        journal: KeptJournal,
        waiting: Waiting,
        through: Through = iter,
    ) -> None:
        """These series, and into the journal, the results that there are now."""
        ledger, unsealed = parts.link.retry(parts.snapshot)
        if ledger is None:
            raise SetupError("the job has been removed")
        for name in series:
            self.spools[name].extend(through(fetch(parts, ledger.names(name), waiting)))
        for item in through(self.spools["images"]):
            self._images.run("INSERT INTO images VALUES (?, ?)", item[0], values.pack(item))
        with closing(Spool()) as results:
            results.extend(through(fetch(parts, ledger.names(RESULTS), waiting)))
            results.extend([unsealed])
            journal.load(through(results))

    def image(self, field: str, name: str) -> bytes:
        """An `ImageReader`, with the content or the error that the client has met."""
        found = self._images.select("SELECT image FROM images WHERE name = ?", values.pack(name))
        for (packed,) in islice(found, 1):
            _, content, problem, code = values.unpack(packed)
            if problem:
                raise bad_field(field, problem, code)
            return bytes(content)
        raise bad_field(field, f"names {shown(name)}, which was not handed over with the job")

    def _keep_image(self, field: str, name: str) -> bytes:
        key = values.pack(name)
        if self._images.run("INSERT OR IGNORE INTO images VALUES (?, NULL)", key):
            try:
                item = values.pack([key, read_image("", name), "", ""])
            except InvalidRequest as error:
                problem = str(error).removeprefix(str(bad_field("", "")))
                item = values.pack([key, b"", problem, error.error_code])
            self.spools["images"].add(item)
        return b""


def _open_images(messages: Any) -> None:
    """Have the reader see each file that these name. What is wrong shows when the row runs."""
    for turn in messages if isinstance(messages, list | tuple) else ():
        parts = turn.get("content") if isinstance(turn, dict) else None
        for part in parts if isinstance(parts, list | tuple) else ():
            with suppress(InvalidRequest):
                with_image_data({"messages": [{"content": [part]}]})


def _is_blank(record: Record) -> bool:
    problem = record.problem
    return bool(problem and problem.error_code == Code.EMPTY_PROMPT and not record.values)


def _packed(record: Record, pack: Callable[[Any], bytes]) -> bytes:
    line, cells, error, is_text, typed, unit, _ = record
    problem = error and [str(error), error.error_code, error.field]
    try:
        return pack([[[line, cells, problem, is_text, typed, unit]]])[_SPARE_DEPTH:]
    except InvalidRequest as unfit:  # a picture
        error = unfit
    except (ValueError, RecursionError):
        error = InvalidRequest("a column is nested too deeply", Code.MALFORMED)
    plain = {name: cell if isinstance(cell, str | float) else None for name, cell in cells.items()}
    return _packed(record._replace(values=plain, problem=error), pack)

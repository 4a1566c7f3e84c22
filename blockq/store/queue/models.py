"""Which models are served behind a queue's name."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec

from blockq.protocol import codec
from blockq.protocol.catalog import Catalog, Model
from blockq.store.keys import place_of
from blockq.store.link import Link
from blockq.store.model_link import link_at
from blockq.store.queue.roster import WorkerReport, live_workers
from blockq.store.queue.script import script


class _Record(Model, frozen=True):
    """The offer of a queue's newest worker, and those of its other workers that differ."""

    others: tuple[Model, ...] = ()

    def merged(self) -> Model:
        offers = (self, *self.others)
        adapters = dict.fromkeys(name for offer in offers for name in offer.adapters)
        aliases = dict.fromkeys(name for offer in offers for name in offer.aliases)
        # Workers may spell the model's name differently, as two paths to the same weights do.
        aliases |= {offer.name: None for offer in offers if offer.name != self.name}
        identities = {k: value for offer in offers[::-1] for k, value in offer.identities.items()}
        return Model(self.name, self.kinds, tuple(adapters), tuple(aliases), identities, self.chat)


def read_catalog(link: Link) -> Catalog:
    meta = link_at(link, "").keys["meta"]
    flat, first = link.pipeline([("HGETALL", link.keys["models"]), ("HGET", meta, "model")])
    return catalog_of(flat, (first or b"").decode())


def catalog_of(flat: Sequence[bytes], first: str) -> Catalog:
    """From the `models` hash, and the model that the first queue's `meta` names."""
    return _catalog(tuple(flat), first)


@lru_cache(16)
def _catalog(flat: tuple[bytes, ...], first: str) -> Catalog:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    records = {place.decode(): msgspec.json.decode(raw, type=_Record) for place, raw in pairs}
    for record in records.values():
        codec.check_format(record.format)
    models = {place: record.merged() for place, record in records.items()}
    if first and ("" not in models or first not in (models[""].name, *models[""].aliases)):
        models[""] = Model(first, ("generate",))  # its worker is of the first release
    return Catalog(models)


def workers_by_place(link: Link, catalog: Catalog) -> dict[str, list[WorkerReport]]:
    return {place: live_workers(link_at(link, place)) for place in catalog.places}


def all_workers(link: Link) -> list[WorkerReport]:
    return [each for some in workers_by_place(link, read_catalog(link)).values() for each in some]


def add_model(
    link: Link, name: str, adapters: Sequence[str] = (), aliases: Sequence[str] = ()
) -> str:
    """Requests for it wait from now on, while it loads. Returns its place."""
    if name == read_catalog(link).first:
        return ""
    loading = Model(name, (), tuple(adapters), tuple(aliases))
    link.call("HSETNX", link.keys["models"], place_of(name), msgspec.json.encode(loading))
    return place_of(name)


@script
def remove_model(link: Link, even_if_served: bool) -> Literal["", "workers", "backlog"]:
    """Take the extra model of this queue off the catalog, or else say what keeps it there."""

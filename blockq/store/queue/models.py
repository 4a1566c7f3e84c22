"""Which models are served behind a queue's name."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec

from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog, ServedModel
from blockq.store.keys import extra_partition
from blockq.store.link import Link
from blockq.store.queue.script import script


class _StoredModel(ServedModel, frozen=True):
    """The offer of a partition's newest worker, and those of its other workers that differ."""

    others: tuple[ServedModel, ...] = ()

    def merged(self) -> ServedModel:
        offers = (self, *self.others)
        adapters = dict.fromkeys(name for offer in offers for name in offer.adapters)
        aliases = dict.fromkeys(name for offer in offers for name in offer.aliases)
        # Workers may spell the model's name differently, as two paths to the same weights do.
        aliases |= {offer.name: None for offer in offers if offer.name != self.name}
        identities = {k: value for offer in offers[::-1] for k, value in offer.identities.items()}
        names = tuple(adapters), tuple(aliases)
        precision = " or ".join(sorted({offer.precision for offer in offers} - {""}))
        return ServedModel(
            self.name, self.kinds, *names, identities, self.chat, self.revision, precision
        )


def read_catalog(link: Link) -> Catalog:
    return catalog_of(link.call("HGETALL", link.keys["models"]))


def catalog_of(flat: Sequence[bytes]) -> Catalog:
    """From the `models` hash, which some scripts give along with the requests that need it."""
    return _catalog(tuple(flat))


@lru_cache(16)
def _catalog(flat: tuple[bytes, ...]) -> Catalog:
    models = {}
    for partition, raw in zip(flat[::2], flat[1::2], strict=True):
        record = msgspec.json.decode(raw, type=_StoredModel)
        codec.check_format(record.format)
        models[partition.decode()] = record.merged()
    return Catalog(models)


def list_model(link: Link, partition: str, model: ServedModel) -> None:
    """Put a model into the catalog, unless the partition's workers have said what they serve."""
    link.call("HSETNX", link.keys["models"], partition, msgspec.json.encode(model))


def add_model(
    link: Link, name: str, adapters: Sequence[str] = (), aliases: Sequence[str] = ()
) -> str:
    """Requests for it wait from now on, while it loads. Returns its partition."""
    if name == read_catalog(link).default_name:
        return DEFAULT_PARTITION
    partition = extra_partition(name)
    list_model(link, partition, ServedModel(name, (), tuple(adapters), tuple(aliases)))
    return partition


@script
def remove_model(
    link: Link, partition: str, even_if_served: bool
) -> Literal["", "workers", "backlog"]:
    """Take its model off the catalog, or else say what keeps it there."""

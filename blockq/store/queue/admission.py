"""Lets workers of different engines share a partition, though each samples weights its own way."""

from blockq.protocol.catalog import ServedModel
from blockq.store.link import Link
from blockq.store.queue.models import read_catalog


def identity_of_same_files(link: Link, partition: str, offer: ServedModel) -> str | None:
    """That by which the partition admits workers, if its model has the very files of `offer`."""
    admitted: bytes | None = link.call("HGET", link.keys.of(partition, "meta"), "identity")
    served = read_catalog(link).models.get(partition)
    same = served and served.identities.get(served.name) == offer.identities[offer.name]
    return admitted.decode() if admitted and same else None

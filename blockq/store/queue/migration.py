"""Brings a queue that an earlier release stored up to date. Aggregators and workers start here."""

from contextlib import suppress

from blockq.protocol.catalog import DEFAULT_PARTITION, ServedModel
from blockq.protocol.errors import QueueFull
from blockq.store.link import Link
from blockq.store.queue.models import list_model


def migrate(link: Link) -> None:
    """A queue without a catalog has one model, which generates, and only `meta` names it."""
    if name := link.call("HGET", link.keys["meta"], "model"):
        # The role must start on a full Redis, to drain it. A worker lists its model even there.
        with suppress(QueueFull):
            list_model(link, DEFAULT_PARTITION, ServedModel(name.decode(), ("generate",)))

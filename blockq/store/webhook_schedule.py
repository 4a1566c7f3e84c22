"""The webhooks that have yet to arrive, and when each is tried next. Each host has its own list.

Every call is safe to repeat, and works on a full server.
"""

from typing import NamedTuple

import msgspec

from blockq.store.batch_api import catalog
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

LEASE_MS = 30_000  # longer than a try takes. After this, a killed runner's webhook is due again

_HOSTS = "webhooks:hosts"


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    format: int = catalog.FORMAT
    id: str
    host: str  # with its port
    url: str
    body: str  # the result itself, since the tries may outlast its ttl
    description: str  # for logs, so it holds neither the URL nor the body
    failures: int = 0


class _HostSchedule(NamedTuple):
    host: str
    hosts: Key  # all that have webhooks
    due: Key  # this host's ids, scored by the time of their next try
    records: Key


@script
def _add_webhook(
    link: Link, schedule: _HostSchedule, id: str, record: bytes, delay_ms: int, entry: str
) -> None:
    """With an `entry` of the stream of webhooks, only if this call is the one that deletes it."""


@script
def _take_webhook(link: Link, schedule: _HostSchedule, lease_ms: int) -> bytes:
    """The record of the one that has been due the longest, which is put off by `lease_ms`."""


@script
def _settle_webhook(
    link: Link, schedule: _HostSchedule, id: str, record: bytes, delay_ms: int
) -> None:
    """Replace its record and put it off, if it is still there. With no record, remove it."""


def add(link: Link, webhook: Webhook, delay: float = 0, entry: str = "") -> None:
    """`entry` is that of the `DueWebhook` which it replaces. Of several runners, one adds it."""
    record = msgspec.json.encode(webhook)
    _add_webhook(link, _of(link, webhook.host), webhook.id, record, int(delay * 1000), entry)


def due_counts(link: Link) -> dict[str, int]:
    """For each host, how many webhooks could be taken now."""
    hosts = [host.decode() for host in link.call("SMEMBERS", link.keys[_HOSTS])]
    if not hosts:
        return {}
    now_ms = link.now_ms()
    counting = [("ZCOUNT", _of(link, host).due, "-inf", now_ms) for host in hosts]
    return dict(zip(hosts, link.pipeline(counting), strict=True))


def take(link: Link, host: str) -> Webhook | None:
    """One that is due. It comes again after `LEASE_MS`, unless it is put off or removed."""
    record = _take_webhook(link, _of(link, host), LEASE_MS)
    return catalog.decode(record, Webhook) if record else None


def put_off(link: Link, webhook: Webhook, delay: float) -> None:
    record = msgspec.json.encode(webhook)
    _settle_webhook(link, _of(link, webhook.host), webhook.id, record, int(delay * 1000))


def remove(link: Link, webhook: Webhook) -> None:
    _settle_webhook(link, _of(link, webhook.host), webhook.id, b"", 0)


def _of(link: Link, host: str) -> _HostSchedule:
    keys = link.keys
    return _HostSchedule(host, keys[_HOSTS], keys[f"webhooks:due:{host}"], keys["webhooks:records"])

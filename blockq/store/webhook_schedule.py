"""The webhooks that have yet to arrive, and when each is tried next.

Every change of the schedule is safe to repeat, and works on a full server.
"""

from typing import NamedTuple

import msgspec

from blockq.store.batch_api import catalog
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

LEASE_MS = 30_000  # longer than a try takes. After this, a killed runner's webhook is due again

FORMAT = 2

_LANES, _SIZES = "webhooks:hosts", "webhooks:sizes"


class WebhookLane(NamedTuple):
    """The webhooks that wait in one line."""

    host: str  # with its port
    tenant: str = ""  # none is known of those that earlier releases stored
    size: str = ""  # "large" for those that take much memory while they are sent

    @property
    def name(self) -> str:
        return "\t".join(self).rstrip("\t")


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    host: str  # with its port
    url: str
    body: str  # the result itself, since the tries may outlast its ttl. Or else empty
    description: str  # for logs, so it holds neither the URL nor the body
    failures: int = 0
    tenant: str = ""
    request_id: str = ""  # whose result is read at each try, if there is no `body`
    is_large: bool = False

    @property
    def lane(self) -> WebhookLane:
        return WebhookLane(self.host, self.tenant, "large" if self.is_large else "")


class _LaneSchedule(NamedTuple):
    lane: str
    tenant: str
    lanes: Key  # all that have webhooks
    sizes: Key  # the bytes of each tenant's records
    due: Key  # this lane's ids, scored by the time of their next try
    records: Key


@script
def _add_webhook(
    link: Link, schedule: _LaneSchedule, id: str, record: bytes, delay_ms: int, entry: str
) -> None:
    """With an `entry` of the stream of webhooks, only if this call is the one that deletes it."""


@script
def _take_webhook(link: Link, schedule: _LaneSchedule, lease_ms: int) -> bytes:
    """The record of the one that has been due the longest, which is put off by `lease_ms`."""


@script
def _settle_webhook(
    link: Link, schedule: _LaneSchedule, id: str, record: bytes, delay_ms: int
) -> None:
    """Replace its record and put it off, if it is still there. With no record, remove it."""


def add(link: Link, webhook: Webhook, delay: float = 0, entry: str = "") -> None:
    """`entry` is that of the `DueWebhook` which it replaces. Of several runners, one adds it."""
    record = msgspec.json.encode(webhook)
    _add_webhook(link, _of(link, webhook.lane), webhook.id, record, int(delay * 1000), entry)


def stored_bytes(link: Link, tenant: str) -> int:
    return int(link.call("HGET", link.keys[_SIZES], tenant) or 0)


def charge_failed(link: Link, tenant: str, size: int, seconds: int) -> int:
    """Count one that is kept after its last try. Returns the bytes of those in this period."""
    key = link.keys[f"webhooks:failed:{tenant}"]
    return int(link.pipeline([("SET", key, 0, "NX", "EX", seconds), ("INCRBY", key, size)])[1])


def due_counts(link: Link) -> dict[WebhookLane, int]:
    """For each lane, how many webhooks could be taken now."""
    names = link.call("SMEMBERS", link.keys[_LANES])
    if not (lanes := [WebhookLane(*name.decode().split("\t")) for name in names]):
        return {}
    now_ms = link.now_ms()
    counting = [("ZCOUNT", _of(link, lane).due, "-inf", now_ms) for lane in lanes]
    return dict(zip(lanes, link.pipeline(counting), strict=True))


def take(link: Link, lane: WebhookLane) -> Webhook | None:
    """One that is due. It comes again after `LEASE_MS`, unless it is put off or removed."""
    record = _take_webhook(link, _of(link, lane), LEASE_MS)
    return catalog.decode(record, Webhook, FORMAT) if record else None


def put_off(link: Link, webhook: Webhook, delay: float) -> None:
    record = msgspec.json.encode(webhook)
    _settle_webhook(link, _of(link, webhook.lane), webhook.id, record, int(delay * 1000))


def remove(link: Link, webhook: Webhook) -> None:
    _settle_webhook(link, _of(link, webhook.lane), webhook.id, b"", 0)


def _of(link: Link, lane: WebhookLane) -> _LaneSchedule:
    names = _LANES, _SIZES, f"webhooks:due:{lane.name}", "webhooks:records"
    return _LaneSchedule(lane.name, lane.tenant, *(link.keys[name] for name in names))

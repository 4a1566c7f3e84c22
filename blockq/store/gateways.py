"""The heavy work that gateways have in hand, which is in no queue and which a status shows."""

from collections.abc import Sequence

import msgspec

from blockq.store.link import Link

FORMAT = 1
_VALID_MS = 3000  # a gateway repeats its report, so one that is killed is forgotten


class TenantWork(msgspec.Struct, frozen=True):
    tenant: str
    running: int  # large calls that are being checked, or whose replies are being written
    waiting: int  # calls that wait for their turn, or for the tenant's earlier calls to end


class _Report(msgspec.Struct):
    format: int
    until_ms: int = 0
    work: msgspec.Raw = msgspec.Raw(b"[]")


def report_work(link: Link, gateway: str, work: Sequence[TenantWork]) -> None:
    key = link.keys["gateways"]
    if not work:
        link.call("HDEL", key, gateway)
        return
    report = {"format": FORMAT, "until_ms": link.now_ms() + _VALID_MS, "work": work}
    link.pipeline(
        [("HSET", key, gateway, msgspec.json.encode(report)), ("PEXPIRE", key, _VALID_MS)]
    )


def gateway_work(link: Link) -> list[TenantWork]:
    """Of all gateways, with an entry for each tenant at each. Later formats are passed over."""
    stored = link.call("HVALS", link.keys["gateways"])
    reports = [msgspec.json.decode(report, type=_Report) for report in stored]
    now_ms = link.now_ms() if reports else 0
    valid = (one for one in reports if one.format <= FORMAT and one.until_ms > now_ms)
    return [work for one in valid for work in msgspec.json.decode(one.work, type=list[TenantWork])]

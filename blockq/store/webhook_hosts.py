"""Which hosts a queue's webhooks may go to, and how those answer."""

import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from blockq.protocol.errors import Code, InvalidRequest, SetupError, bad_field, shown
from blockq.protocol.request import Request
from blockq.settings.http import listed
from blockq.store.link import Command, Link

_KEEP_SECONDS = 5 * 3600  # longer than the last pause between two tries
_PORTS = {"http": 80, "https": 443}


class AllowedHosts:
    """The value of `--webhook-hosts`. Raises SetupError."""

    def __init__(self, text: str | None) -> None:
        self.text = ",".join(listed(text))
        self._hosts = set(map(_entry, listed(text)))

    def check(self, url: str) -> str:
        """Its host, with the port. Raises InvalidRequest, which names no more of the URL."""
        host, port = address_of(url)
        if self._hosts.isdisjoint({(host, None), (host, port)}):
            problem = (
                f"goes to {shown(f'{host}:{port}')}, which is not in --webhook-hosts: "
                "only `blockq up` and `blockq jobs` send webhooks, to the hosts in that flag"
            )
            raise bad_field("webhook", problem, Code.UNSUPPORTED)
        return f"{host}:{port}"


def publish(link: Link, hosts: AllowedHosts) -> None:
    """It outlives the job runner, so that producers know the hosts while that restarts."""
    link.call("SET", link.keys["webhooks:allowed"], hosts.text)


def refusals(link: Link, requests: Sequence[Request]) -> dict[int, InvalidRequest]:
    """Of the requests whose webhooks would not be delivered, by their positions.

    Roles start in any order, so until the first job runner has come, any host may be allowed.
    """
    urls = {at: request.webhook for at, request in enumerate(requests) if request.webhook}
    if not urls:
        return {}
    published = link.call("GET", link.keys["webhooks:allowed"])
    check = address_of if published is None else AllowedHosts(published.decode()).check
    found = {}
    for at, url in urls.items():
        try:
            check(url)
        except InvalidRequest as error:
            found[at] = error
    return found


class FailingHost(NamedTuple):
    host: str  # with its port
    failures: int  # tries, since the last that succeeded
    since_ms: int
    reason: str


def failing_hosts(link: Link) -> list[FailingHost]:
    """The hosts whose last webhook did not arrive."""
    index = link.keys["webhooks:failing"]
    hosts = [host.decode() for host in link.call("ZRANGEBYSCORE", index, time.time(), "+inf")]
    reads = [("HMGET", _key(link, host), *FailingHost._fields[1:]) for host in hosts]
    return [
        FailingHost(host, int(failures), int(since_ms), reason.decode())
        for host, (failures, since_ms, reason) in zip(hosts, link.pipeline(reads), strict=True)
        if failures and since_ms and reason
    ]


def note_delivery(link: Link, host: str) -> None:
    index = link.keys["webhooks:failing"]
    link.pipeline([("DEL", _key(link, host)), ("ZREM", index, host), _count(link, "delivered")])


def note_failure(link: Link, host: str, reason: str) -> None:
    key, index, now = _key(link, host), link.keys["webhooks:failing"], time.time()
    link.pipeline(
        [
            ("HINCRBY", key, "failures", 1),
            ("HSETNX", key, "since_ms", int(now * 1000)),
            ("HSET", key, "reason", reason),
            ("EXPIRE", key, _KEEP_SECONDS),
            ("ZADD", index, now + _KEEP_SECONDS, host),
            ("ZREMRANGEBYSCORE", index, "-inf", now),
            _count(link, "failed"),
        ]
    )


def note_drop(link: Link) -> None:
    link.call(*_count(link, "dropped"))


def address_of(url: str) -> tuple[str, int]:
    """Parsed by the library that connects, so that the two cannot disagree on the host."""
    import httpx  # slow to import, and few programs send webhooks

    try:
        target = httpx.URL(url)
        host = target.raw_host.decode().lower()
        port = _PORTS[target.scheme] if target.port is None else target.port
        if host and "%" not in host and 0 < port < 2**16:
            return host, port
    except (httpx.InvalidURL, KeyError, ValueError):
        pass
    raise bad_field("webhook", "is not a URL with a valid host and port")


def _entry(entry: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry and not {"@", "*"} & set(entry):
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise SetupError(f"--webhook-hosts takes HOST or HOST:PORT, not {shown(entry)}")


def _key(link: Link, host: str) -> str:
    return link.keys[f"webhooks:failing:{host}"]


def _count(link: Link, outcome: str) -> Command:
    return ("HINCRBY", link.keys["stats"], f"webhooks_{outcome}", 1)

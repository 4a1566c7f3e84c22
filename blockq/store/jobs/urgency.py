"""Which of a tenant's jobs with a deadline could use the workers at this moment."""

import msgspec

from blockq.protocol.fields import Priority
from blockq.store.link import Link

FORMAT = 1
VALID_MS = 1500  # so a job that is killed, or stuck, holds no other back


class Urgency(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    name: str
    deadline: float
    priority: Priority
    partitions: frozenset[str]  # of the models that it uses; empty while they are not known
    until_ms: int = 0


class _Versioned(msgspec.Struct):
    format: int
    until_ms: int


def declare(link: Link, tenant: str, urgency: Urgency) -> None:
    key, stamped = (
        _key(link, tenant),
        msgspec.structs.replace(urgency, until_ms=link.now_ms() + VALID_MS),
    )
    link.pipeline(
        [("HSET", key, urgency.id, msgspec.json.encode(stamped)), ("PEXPIRE", key, VALID_MS)]
    )


def retract(link: Link, tenant: str, job_id: str) -> None:
    link.call("HDEL", _key(link, tenant), job_id)


def declared(link: Link, tenant: str) -> list[Urgency]:
    """Those of a later format are passed over."""
    flat = link.call("HGETALL", _key(link, tenant))
    now_ms, found = link.now_ms() if flat else 0, []
    for job_id, record in zip(flat[::2], flat[1::2], strict=True):
        version = msgspec.json.decode(record, type=_Versioned)
        if version.until_ms < now_ms:
            retract(link, tenant, job_id.decode())
        elif version.format <= FORMAT:
            found.append(msgspec.json.decode(record, type=Urgency))
    return found


def _key(link: Link, tenant: str) -> str:
    return link.keys[f"jobs:urgent:{tenant}"]

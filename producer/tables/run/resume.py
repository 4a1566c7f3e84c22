"""Which rows an earlier run has answered, and under which id the others go into the queue."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from blockq import codec
from blockq.producer.tables.run.journal import Journal
from blockq.request import Request
from blockq.result import Result

# These say how a request travels, not what it asks, so changing them repeats no row.
_DELIVERY = ("priority", "tenant", "timeout", "ttl", "stream")
_PLAIN_DELIVERY = {name: getattr(Request(), name) for name in _DELIVERY}
_USUAL_LIMIT = Request().output_limit


class Standing(NamedTuple):
    key: str  # in the journal
    request_id: str
    earlier: Result | None


def look_up(journal: Journal, request: Request, name: str, prefix_digest: str) -> Standing:
    """Call once for each row, in the file's order. `name` is the row's own id, if it has one."""

    def content(fingerprint: str) -> str:
        return codec.digest(msgspec.json.encode((fingerprint, prefix_digest, name)))

    plain = replace(request, **_PLAIN_DELIVERY)
    # The key leaves out `max_tokens`, so that an answer which ended by itself outlasts a change.
    unlimited = codec.fingerprint(replace(plain, max_tokens=_USUAL_LIMIT))
    key = journal.key(content(unlimited))
    stored = journal.earlier(key)
    usable = [result for result, limit in stored if _holds(result, limit, request.output_limit)]
    identity: list[object] = [key, request.output_limit]

    if journal.has_format_1:  # whose keys cover `max_tokens`, and not the order of a schema's keys
        unordered, _, order = codec.fingerprint(replace(plain, model=None)).partition(".")
        old_key = journal.key(content(unordered), counted_apart=True)
        old = [result for result, limit in journal.earlier(old_key) if limit is None]
        usable += [result for result in old if _keeps_order(result, request.json_schema)]
        if not order:
            identity = [old_key]

    # The same again after a kill, so that a queue that still has the request runs it once.
    delivery = [journal.nonce, *identity, *(getattr(request, field) for field in _DELIVERY)]
    if failures := sum(result.status != "done" for result, _ in stored):
        delivery.append(failures)  # the queue keeps a failure for its webhook, under the last id
    request_id = f"row-{codec.digest(msgspec.json.encode(delivery))}"
    return Standing(key, request_id, usable[-1] if usable else None)


def is_cut_off(result: Result) -> bool:
    reasons = [choice["finish_reason"] for choice in result.choices or ()]
    return "length" in (result.finish_reason, *reasons)


def _holds(result: Result, limit: int | None, new_limit: int) -> bool:
    """Whether an answer made under one `max_tokens` is also the answer under another."""
    limit = _USUAL_LIMIT if limit is None else limit
    if result.status != "done" or limit == new_limit:
        return result.status == "done"
    lengths = [choice["completion_tokens"] for choice in result.choices or ()]
    fits = new_limit > limit or max(lengths or [result.completion_tokens]) < new_limit
    return fits and not is_cut_off(result)


def _keeps_order(result: Result, schema: dict[str, Any] | None) -> bool:
    """False if an object in the answer has its keys in another order than the schema's."""
    declared = (part.get("properties") for part in _objects(schema))
    orders = [list(names) for names in declared if isinstance(names, dict)]
    try:
        answer = msgspec.json.decode(result.text) if orders else None
    except (msgspec.DecodeError, RecursionError):
        return True
    for found in _objects(answer):
        fitting = [order for order in orders if found.keys() <= set(order)]
        if fitting and list(found) not in ([key for key in o if key in found] for o in fitting):
            return False
    return True


def _objects(value: object) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value

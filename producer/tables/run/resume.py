"""Which rows an earlier run has answered, and under which id the others go into the queue."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from blockq.producer.tables.run.journal import Journal, Stored
from blockq.producer.tables.run.unusable import judged
from blockq.protocol import codec
from blockq.protocol.request import PROMPT_MAX_TOKENS, Request
from blockq.protocol.result import Result

# These say how a request travels, not what it asks, so changing them repeats no row.
_DELIVERY = ("priority", "tenant", "timeout", "ttl", "stream")
_PLAIN_DELIVERY = {name: getattr(Request(), name) for name in _DELIVERY}


class Standing(NamedTuple):
    key: str  # in the journal
    request_id: str
    earlier: Result | None


def look_up(
    journal: Journal,
    request: Request,
    *,
    name: str,
    prefix_digest: str,
    identity: str,
    overruled_model: str | None,
) -> Standing:
    """Call once for each row, in the file's order.

    `name` is the row's own id, if it has one, and `identity` that of the weights that would answer
    it, if they are known.
    """

    def content(fingerprint: str) -> str:
        return codec.digest(msgspec.json.encode((fingerprint, prefix_digest, name)))

    def same_weights(stored: Stored) -> bool:
        if stored.identity is None:
            return True
        return identity in stored.identity.split("\n") if identity else journal.has_one_model

    plain = replace(request, model=overruled_model or request.model, **_PLAIN_DELIVERY)
    # The key leaves out `max_tokens`, so that an answer which ended by itself outlasts a change.
    key = journal.key(content(codec.fingerprint(replace(plain, max_tokens=None))))
    stored, limit = journal.earlier(key), request.output_limit
    usable = [each for each in stored if _holds(each.result, each.max_tokens, limit)]
    asked: list[object] = [key, limit]

    if journal.has_format_1:  # whose keys cover `max_tokens`, and not the order of a schema's keys
        unordered, _, order = codec.fingerprint(replace(plain, model=None)).partition(".")
        old_key = journal.key(content(unordered), counted_apart=True)
        old = [each for each in journal.earlier(old_key) if each.max_tokens is None]
        if request.open_ended:  # then as now without `max_tokens`, but then that meant 256
            old = [each for each in old if not is_cut_off(each.result)]
        usable += [each for each in old if _keeps_order(each.result, request.json_schema)]
        if not order and not request.open_ended:
            asked = [old_key]

    # The same again after a kill, so that a queue that still has the request runs it once.
    delivery = [journal.nonce, *asked, *(getattr(request, field) for field in _DELIVERY)]
    if overruled_model:
        delivery.append(request.model)
    # The queue keeps a result for its webhook, under the last id.
    spent = sum(each.result.status != "done" or not same_weights(each) for each in stored)
    if spent and request.webhook:
        delivery.append(spent)
    request_id = f"row-{codec.digest(msgspec.json.encode(delivery))}"
    results = (judged(request, each.result) for each in reversed(usable) if same_weights(each))
    return Standing(key, request_id, next((r for r in results if r.status == "done"), None))


def is_cut_off(result: Result) -> bool:
    reasons = [choice["finish_reason"] for choice in result.choices or ()]
    return "length" in (result.finish_reason, *reasons)


def _holds(result: Result, limit: int | None, new_limit: int) -> bool:
    """Whether an answer made under one `max_tokens` is also the answer under another."""
    limit = PROMPT_MAX_TOKENS if limit is None else limit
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

"""Which rows an earlier run has answered, and under which id the others go into the queue."""

import msgspec

from blockq.producer.job.table.content import DELIVERY, RowContent
from blockq.producer.job.table.journal import Journal, Stored
from blockq.producer.tables.unusable import is_cut_off, judged
from blockq.protocol import codec
from blockq.protocol.result import Result


def look_up(journal: Journal, content: RowContent, identity: str) -> tuple[str, str, Result | None]:
    """The row's key in the journal, its id in the queue, and any earlier answer that holds.

    Call once for each row, in the file's order. `identity` is that of the weights that would
    answer the row, if they are known.
    """

    def same_weights(stored: Stored) -> bool:
        if stored.identity is None:
            return True
        return identity in stored.identity.split("\n") if identity else journal.has_one_model

    request, key = content.sent, journal.key(content.digest())
    stored, limit = journal.earlier(key), request.output_limit
    usable = [each for each in stored if _holds(each.result, each.max_tokens, limit)]
    # The same again after a kill, so that a queue that still has the request runs it once.
    delivery = [journal.nonce, key, limit, *(getattr(request, field) for field in DELIVERY)]
    if content.overruled_model:
        delivery.append(request.model)
    # The queue keeps a result for its webhook, under the last id.
    spent = sum(each.result.status != "done" or not same_weights(each) for each in stored)
    if spent and request.webhook:
        delivery.append(spent)
    request_id = f"row-{codec.digest(msgspec.json.encode(delivery))}"
    results = (judged(request, each.result) for each in reversed(usable) if same_weights(each))
    return key, request_id, next((r for r in results if r.status == "done"), None)


def _holds(result: Result, limit: int, new_limit: int) -> bool:
    """Whether an answer made under one `max_tokens` is also the answer under another."""
    if result.status != "done" or limit == new_limit:
        return result.status == "done"
    lengths = [choice["completion_tokens"] for choice in result.choices or ()]
    fits = new_limit > limit or max(lengths or [result.completion_tokens]) < new_limit
    return fits and not is_cut_off(result)

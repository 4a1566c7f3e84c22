"""What an aggregator does besides sealing: reclaim blocks, expire requests, notice losses."""

from collections.abc import Sequence

from blockq import codec
from blockq.errors import Code, InvalidRequest
from blockq.request import Request
from blockq.store.endings import Withdrawal, expiry, failure, withdraw
from blockq.store.link import Link
from blockq.store.script import Script

_TEND = Script("tend")


def tend(link: Link, name: str, max_backlog: int, tokenizer_in_use: str) -> tuple[str, bool]:
    """Returns the digest of the queue's tokenizer, and whether any request was ended."""
    args = [name, codec.FORMAT, max_backlog, tokenizer_in_use]
    format, tokenizer, overdue, lost = link.run(_TEND, args)
    codec.check_format(int(format))
    if overdue:
        _expire(link, overdue)
    if lost:
        error = "the request was removed from Redis before an aggregator had read it"
        requests = [Request(id=request_id.decode()) for request_id in lost]
        withdrawals = [Withdrawal(each, failure(each, Code.LOST, error)) for each in requests]
        withdraw(link, withdrawals, only_lost=True)
    return tokenizer.decode(), bool(overdue or lost)


def _expire(link: Link, ids: Sequence[bytes]) -> None:
    withdrawals = []
    for request_id in ids:  # one by one, as each may be large
        try:
            sealed = codec.decode_sealed(
                link.call("HGET", link.keys["requests"], request_id) or b""
            )
        except InvalidRequest:  # it has just finished, or its worker will report the damage
            link.call("ZREM", link.keys["deadlines"], request_id)
        else:
            request = codec.salvage(sealed.request.fields())
            withdrawals.append(Withdrawal(request, expiry(sealed.request)))
    withdraw(link, withdrawals)

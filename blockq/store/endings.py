"""How results are handed to the scripts, and how a request is ended from outside its worker."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockq import codec
from blockq.errors import Code
from blockq.request import Request
from blockq.result import Result, error_result
from blockq.store.link import Link
from blockq.store.script import Script

_WITHDRAW = Script("withdraw")


def ending(request: Request, result: Result) -> list[Any]:
    """The arguments that `ending()` in common.lua reads."""
    fields = codec.encode_result(result)
    return [
        result.status,
        math.ceil(request.ttl * 1000),
        request.webhook or "",
        len(fields),
        *fields,
    ]


def failure(request: Request, error_code: str, error: str) -> Result:
    return error_result(request.id or "", error_code, error, request.metadata)


def expiry(request: Request) -> Result:
    return failure(request, Code.EXPIRED, f"not done within its timeout of {request.timeout:g} s")


class Withdrawal(NamedTuple):
    request: Request
    result: Result
    unsealed: tuple[str, int, bytes] | tuple[()] = ()  # fingerprint, inbox number and entry id


def withdraw(link: Link, withdrawals: Sequence[Withdrawal], only_lost: bool = False) -> list[bool]:
    """Replies for each request whether this call ended it."""
    args: list[Any] = [int(only_lost), len(withdrawals)]
    for request, result, unsealed in withdrawals:
        args += result.id, len(unsealed), *unsealed, *ending(request, result)
    keys = [link.keys.out(withdrawal.result.id) for withdrawal in withdrawals]
    return [bool(ended) for ended in link.run(_WITHDRAW, args, keys)]

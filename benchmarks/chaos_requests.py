"""What the chaos benchmark sends, and the result that each request must get."""

import random
from typing import NamedTuple

from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec
from blockq.protocol.fields import PRIORITIES
from blockq.store.keys import RESULT_ENTRY, entry_id

ODD_EVERY, POISON_EVERY = 500, 25_000


class Case(NamedTuple):
    id: str
    sent: Outgoing | dict[str, str]  # a dict goes by plain XADD, past the SDK's checks
    error: str | None = None  # the code that it must end with; else it is echoed


def make_case(number: int, chance: random.Random) -> Case:
    fields = {
        "id": str(number),
        "prompt": words(number, chance.randint(1, 30)),
        "stream": chance.random() < 0.2,
        "priority": chance.choice(PRIORITIES),
        "tenant": chance.choice("abc"),
    }
    if number % POISON_EVERY == ODD_EVERY // 2:  # it kills each worker that runs it
        poison = {"prompt": "a poison", "stream": True}
        return Case(fields["id"], Outgoing.of(fields | poison), "worker_crashed")
    if number % ODD_EVERY:
        return Case(fields["id"], Outgoing.of(fields))
    odd = [
        ({"n": 128}, None),
        ({"metadata": "m" * 300_000}, None),
        ({"prompt": words(number, 20_000), "max_tokens": 20_000, "stream": False}, None),
        ({"prompt": "x" * 900_000, "n": 128, "stream": False}, "too_large"),
        ({"json_schema": {"enum": list(range(10_000))}, "stream": False}, "unsupported"),
    ]
    raw = [
        ({"max_tokens": "many"}, "invalid_request"),
        ({"colour": "red"}, "unknown_field"),
        ({"json_schema": "[" * 100_000}, "too_large"),
        ({"prefix": "missing"}, "unknown_prefix"),
    ]
    at = number // ODD_EVERY % (len(odd) + len(raw))
    change, error = (odd + raw)[at]
    if at < len(odd):
        return Case(fields["id"], Outgoing.of(fields | change), error)
    return Case(fields["id"], {"id": fields["id"], "prompt": "x"} | change, error)


def words(number: int, count: int) -> str:
    return " ".join(f"w{number}.{place}" for place in range(count))


def verdict(case: Case, entries: list) -> str | None:
    """Of a result key's entries: "right", what is wrong with them, or None if it has no result."""
    if not entries or entry_id(entries[-1][0]) != RESULT_ENTRY:
        return None
    result = codec.decode_result(entries[-1][1])
    if result.error_code != case.error:
        return f"ended with {result.error_code} instead of {case.error}"
    if case.error:
        return "right"
    request = case.sent.request
    texts = [choice["text"] for choice in result.choices] if result.choices else [result.text]
    if texts != [request.prompt] * request.n:
        return "wrong text"
    streamed = [""] * request.n
    for _, flat in entries[:-1]:
        piece = codec.decode_piece(flat)
        streamed[piece.index] += piece.text
    if streamed != [request.prompt if request.stream else ""] * request.n:
        return "wrong stream"
    return "right" if result.metadata == request.metadata else "wrong metadata"

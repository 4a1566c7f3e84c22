"""Long lists that stay JSON. Decoded whole, a result would take six times its bytes.

And one call that decodes or encodes all of it would hold the GIL, and so stop every other thread.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from blockq.protocol import codec
from blockq.protocol.result import Result

_LARGE_BYTES = 1 << 20
_AT_A_TIME = 32


class EncodedItems(list[Any]):
    """It holds `msgspec.Raw`, which an encoder copies. A loop over it gets them decoded."""

    def __iter__(self) -> Iterator[Any]:
        return map(msgspec.json.decode, super().__iter__())


def encoded(items: Iterable[object]) -> msgspec.Raw:
    """A list for a reply, made a few items at a time."""
    content, rest = bytearray(b"["), iter(items)
    while some := list(islice(rest, _AT_A_TIME)):
        content += b"," * (len(content) > 1) + msgspec.json.encode(some)[1:-1]
    content += b"]"
    return msgspec.Raw(content)


def joined(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Two lists of one result."""
    if isinstance(first, EncodedItems):
        return EncodedItems(first + (second if isinstance(second, EncodedItems) else []))
    return [*first, *second]


def decode_result(flat: codec.Flat) -> Result:
    """With the log-probabilities of a large one as `EncodedItems`."""
    if sum(map(len, flat)) < _LARGE_BYTES:
        return codec.decode_result(flat)
    stored = dict(zip(flat[::2], flat[1::2], strict=True))
    lists: dict[str, Any] = {
        name: _items(stored.pop(name.encode()))
        for name in ("logprobs", "prompt_logprobs")
        if name.encode() in stored
    }
    if choices := stored.pop(b"choices", None):
        lists["choices"] = [
            {k: _items(v) if k == "logprobs" else msgspec.json.decode(v) for k, v in one.items()}
            for one in msgspec.json.decode(choices, type=list[dict[str, msgspec.Raw]])
        ]
    rest = codec.decode_result([part for pair in stored.items() for part in pair])
    return msgspec.structs.replace(rest, **lists)


def _items(content: bytes | msgspec.Raw) -> EncodedItems:
    return EncodedItems(msgspec.json.decode(content, type=list[msgspec.Raw]))

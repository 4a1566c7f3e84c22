"""Most packed requests differ from an earlier one only in their id and their texts.

No check of the other fields depends on what a short text says, so those are checked only once.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from blockq.protocol import limits

_MOST_BYTES = 64 << 10  # far below every limit on a text, or on the number of messages
_MOST_SHARED_BYTES = 16 << 10  # since it is remembered

_Id = Annotated[str, Meta(pattern=r"\A[ -~]+\Z", max_length=limits.NAME_BYTES)]
_Text = Annotated[str, Meta(min_length=1)]
_Turn = Annotated[dict[Literal["role", "content"], str], Meta(min_length=2)]
_ROLES = ("system", "user", "assistant")

_raw_fields = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_text = msgspec.msgpack.Decoder(_Text).decode
_turns = msgspec.msgpack.Decoder(Annotated[list[_Turn], Meta(min_length=1)]).decode
_encode = msgspec.msgpack.Encoder().encode


def _messages(packed: msgspec.Raw) -> object:
    turns = _turns(packed)
    for turn in turns:
        if turn["role"] not in _ROLES:
            raise msgspec.ValidationError("not a plain turn")
    return turns


# Each with the reader of a value that is surely valid, and with what stands in for that.
_OWN: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "id": (msgspec.msgpack.Decoder(_Id).decode, "-"),
    "messages": (_messages, [{"role": "user", "content": "-"}]),
    **dict.fromkeys(("prompt", "embed", "classify", "query", "document"), (_text, "-")),
}


def parted(packed: bytes) -> tuple[bytes, dict[str, Any]] | None:
    """The request with stand-ins for its id and its texts, and those. None if it is unusual."""
    if len(packed) > _MOST_BYTES:
        return None
    own = {}
    try:
        fields = _raw_fields(packed)
        for name in fields:
            if name in _OWN:
                read, stand_in = _OWN[name]
                own[name], fields[name] = read(fields[name]), stand_in
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    shared = _encode(fields)
    return (shared, own) if len(shared) <= _MOST_SHARED_BYTES else None

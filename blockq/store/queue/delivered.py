"""An aggregator's looks at the inbox entries that were delivered to it, before it checks them."""

from contextlib import suppress

import msgspec

from blockq.protocol import codec, limits
from blockq.protocol.fields import PRIORITIES
from blockq.store.link import Link
from blockq.store.queue.inbox import Delivered


class _Sender(msgspec.Struct):
    tenant: str = "default"


_decode_sender = msgspec.msgpack.Decoder(_Sender).decode


def tenant_of(entry: Delivered) -> str:
    """As it claims. The other fields are skipped, which is quick whatever they hold."""
    tenant = _Sender().tenant
    for name, value in zip(entry.fields[::2], entry.fields[1::2], strict=True):
        if name == b"tenant":
            return bytes(value[: limits.NAME_BYTES]).decode(errors="replace")
        if name == codec.PACKED_FIELD:
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                tenant = _decode_sender(value).tenant[: limits.NAME_BYTES]
    return tenant


def with_fields(link: Link, entries: list[Delivered]) -> list[Delivered]:
    """Reads again those whose fields were let go, and leaves out any that has gone."""
    found = []
    for each in entries:
        inbox = link.keys.inboxes[PRIORITIES.index(each.priority)]
        if each.fields or each.cut:
            found.append(each)
        elif stored := link.call("XRANGE", inbox, each.entry, each.entry):
            found.append(msgspec.structs.replace(each, fields=stored[0][1]))
    return found

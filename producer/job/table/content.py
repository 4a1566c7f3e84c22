"""What a row asks, apart from how it travels. A result is kept under the digest of this."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from blockq.protocol import codec
from blockq.protocol.fields import FIELDS, with_role
from blockq.protocol.request import Request

# These say how a request travels, not what it asks, so changing them repeats no row.
DELIVERY = with_role("delivery")
_PLAIN_DELIVERY = {name: FIELDS[name].default for name in DELIVERY}


class RowContent(NamedTuple):
    sent: Request
    name: str  # the row's own id, if it has one
    prefix_digest: str  # of its named prompt's text
    overruled_model: str | None  # the one that the row names, if the run's own wins

    @property
    def request(self) -> Request:
        model = self.overruled_model or self.sent.model
        # A label is the same with and without `scores`.
        return replace(self.sent, model=model, scores=True, **_PLAIN_DELIVERY)

    def digest(self, fingerprint: str = "") -> str:
        # It leaves out `max_tokens`, so that an answer which ended by itself outlasts a change.
        fingerprint = fingerprint or codec.fingerprint(replace(self.request, max_tokens=None))
        return codec.digest(msgspec.json.encode((fingerprint, self.prefix_digest, self.name)))

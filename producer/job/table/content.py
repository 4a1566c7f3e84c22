"""What a row asks, apart from how it travels. A result is kept under the digest of this."""

import msgspec
from msgspec.structs import replace

from blockq.protocol import codec
from blockq.protocol.fields import FIELDS, with_role
from blockq.protocol.request import Request

# These say how a request travels, not what it asks, so changing them repeats no row.
DELIVERY = with_role("delivery")
# A label is the same with and without `scores`.
_PLAIN = {name: FIELDS[name].default for name in (*DELIVERY, "scores")}
# An answer which ended by itself outlasts a change of `max_tokens`.
_UNLIMITED = _PLAIN | {"max_tokens": None}


class RowContent(msgspec.Struct, frozen=True):
    sent: Request
    name: str  # the row's own id, if it has one
    prefix_digest: str  # of its named prompt's text
    overruled_model: str | None  # the one that the row names, if the run's own wins

    @property
    def request(self) -> Request:
        return replace(self.sent, model=self.overruled_model or self.sent.model, **_PLAIN)

    def digest(self, fingerprint: str = "") -> str:
        if not fingerprint:
            request = self.request if self.overruled_model else self.sent
            fingerprint = codec.fingerprint(replace(request, **_UNLIMITED))
        return codec.digest(msgspec.json.encode((fingerprint, self.prefix_digest, self.name)))

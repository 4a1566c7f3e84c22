"""Reads a tenant's stored responses for a call. Each is weighed before it is read."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.visit import Visit
from blockq.producer.openai import large_lists
from blockq.producer.openai.calls import Json
from blockq.producer.openai.items import check_conversation
from blockq.producer.openai.responses import finished_response, unfinished_response
from blockq.protocol.errors import Code, bad_field, shown
from blockq.protocol.request import check_text
from blockq.protocol.result import error_result
from blockq.protocol.values import too_many_values
from blockq.store.keys import BEFORE_RESULT, RESULT_ENTRY
from blockq.store.queue import results
from blockq.store.responses import Responses, StoredResponse

_GONE = "the result has expired, or Redis has lost the request"
_READ_COST, _BYTE_COST = 16 << 10, 4


class _Named(msgspec.Struct):
    id: str


def item_ids(items: Sequence[msgspec.Raw]) -> Iterator[str]:
    return (msgspec.json.decode(item, type=_Named).id for item in items)


class Conversations:
    """For use within `Visit.prepare`."""

    def __init__(self, backend: Backend, store: Responses) -> None:
        self._backend, self._store, self._visit = backend, store, Visit.current()

    def find(self, response_id: str, kept: bool = True) -> StoredResponse | None:
        """`kept` says whether the call holds on to it, or to a reply of its size."""
        if not (size := self._backend.retry(lambda: self._store.size(response_id))):
            return None
        self._visit.expect(_READ_COST + _BYTE_COST * size, kept)
        self._visit.given += size * kept
        return self._backend.retry(lambda: self._store.get(response_id))

    def up_to(self, previous_id: str) -> list[Json]:
        """The items up to the end of the previous response."""
        field = "previous_response_id"
        check_text(field, previous_id)
        if not (previous := self.find(previous_id, kept=False)):
            problem = f"is {shown(previous_id)}, which is not stored, or no longer"
            raise bad_field(field, problem, "previous_response_not_found")
        check_conversation(field, len(previous.items) + 1)
        described = self.described(previous, scored=False)
        if described["status"] not in ("completed", "incomplete"):
            raise bad_field(field, f"names a response that is {described['status']}")
        return self.decoded(field, [*previous.items, *described["output"]])

    def items(self, response_id: str, wanted: Collection[str]) -> list[Json]:
        """Those of a response that have these ids."""
        if not (stored := self.find(response_id, kept=False)):
            return []
        output = self.described(stored, scored=False)["output"]
        found = [item for item in output if item["id"] in wanted]
        if len(found) < len(wanted):
            named = zip(item_ids(stored.items), stored.items, strict=True)
            found += (item for item_id, item in named if item_id in wanted)
        return self.decoded("input", found)

    def decoded(self, field: str, items: list[msgspec.Raw | Json]) -> list[Json]:
        if self._visit.expect_json(content := msgspec.json.encode(items)).is_too_large:
            raise too_many_values(field)
        return msgspec.json.decode(content, type=list[Json])

    def described(self, stored: StoredResponse, scored: bool = True) -> Json:
        """As a reply has it. Unless `scored`, it is without log-probabilities."""
        unfinished, result = self.unfinished(stored), stored.result
        if not result:
            link, retry, key = self._backend.link, self._backend.retry, stored.request_id
            if (progress := self.progress(stored)) in ("waiting", "running"):
                return unfinished | {"status": "queued"} if progress == "waiting" else unfinished
            self._visit.expect(stored.result_bytes, kept=False)
            found = retry(lambda: results.read_entries(link, {key: BEFORE_RESULT}, 1))
            for entry, flat in found.get(key, ()):
                self._visit.expect(_BYTE_COST * sum(map(len, flat)), scored)
                result = large_lists.decode_result(flat) if entry == RESULT_ENTRY else None
        result = result or error_result(stored.id, Code.NOT_FOUND, _GONE)
        shortened = result if scored else msgspec.structs.replace(result, logprobs=None)
        return finished_response(unfinished, shortened)

    def progress(self, stored: StoredResponse) -> results.Stage:
        return self._backend.retry(lambda: results.progress(self._backend.link, stored.request_id))

    def unfinished(self, stored: StoredResponse) -> Json:
        return unfinished_response(
            stored.id, stored.created_at, self.model(stored), stored.settings
        )

    def model(self, stored: StoredResponse) -> str:
        """No worker may have come when it was created."""
        return stored.model or self._backend.catalog.default_name

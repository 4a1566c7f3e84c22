"""Makes a task of a claimed request, and has the engine prepare it."""

import logging
import threading
from functools import partial
from typing import Any, NamedTuple

import msgspec

from blockq.protocol import codec
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import Code, InvalidRequest, SetupError, Unavailable
from blockq.protocol.fields import Priority, wrong_model
from blockq.protocol.result import Piece, joined
from blockq.store.keys import RESULT_ENTRY
from blockq.store.link import Link
from blockq.store.queue.claims import Standing
from blockq.store.queue.named_prompts import NamedPrompts
from blockq.store.queue.results import read_entries
from blockq.worker.engine.contract import Engine, Failed, Task
from blockq.worker.holdings import Held
from blockq.worker.lease import Lease
from blockq.worker.mailbox import Parcel

log = logging.getLogger(__name__)


class HeldBlock(NamedTuple):
    standing: Standing
    priority: Priority
    batch_size: int
    tokens_each: float
    requests: list[tuple[Held, codec.Sealed]]
    catalog: Catalog  # as of the claim, so it has every name that was served when they were sent


class TaskMaker:
    def __init__(self, link: Link, engine: Engine[Any], lease: Lease) -> None:
        self._link, self._engine, self._lease = link, engine, lease
        self._named = NamedPrompts(link)

    def prepare(
        self, block: HeldBlock, held: Held, sealed: codec.Sealed, stop: threading.Event
    ) -> Parcel | Failed:
        try:
            if block.standing == "dead":
                message = "workers died again and again running this; see `blockq dead list`"
                raise InvalidRequest(message, Code.WORKER_CRASHED)
            info, request = self._engine.info, held.request
            if request.kind not in info.kinds:
                raise wrong_model(info.model, info.kinds, request.kind, min(request.inputs))
            adapter = block.catalog.adapter_for(request, self._lease.partition, self._lease.offer)
            task = self._task(held, sealed, adapter, stop)
            return Parcel(held, self._engine.prepare(task), block.tokens_each, sealed.accepted_ms)
        except InvalidRequest as error:
            return Failed.of(held.key, error)
        except (SetupError, Unavailable):
            raise
        except Exception as error:
            # The exception's text may quote the prompt, so the log gets only its type.
            name = type(error).__name__
            log.error("preparing a request raised %s", name, extra={"request_id": held.id})
            return Failed(held.key, Code.ENGINE_ERROR, f"{name}: {error}"[:500])

    def _task(
        self, held: Held, sealed: codec.Sealed, adapter: str | None, stop: threading.Event
    ) -> Task:
        held.identity, given = self._engine.info.identity_of(adapter), held.request
        request = given if given.model == adapter else msgspec.structs.replace(given, model=adapter)
        task, retry = Task(held.key, request), self._link.retry_until_back
        if sealed.tokens and sealed.tokenizer_digest == self._lease.tokenizer_digest:
            task.token_ids = msgspec.msgpack.decode(sealed.tokens)
        if sealed.prefix_digest:
            task.prefix_text = retry(partial(self._named.text, sealed.prefix_digest), stop=stop)
        if given.stream:
            task.published = retry(partial(self._published, held), stop=stop)
        return task

    def _published(self, held: Held) -> dict[int, Piece]:
        """What earlier workers have streamed."""
        variants: dict[int, list[Piece]] = {}
        for entry, flat in read_entries(self._link, {held.id: (0, 0)}, 2**31).get(held.id, ()):
            if entry < RESULT_ENTRY:
                held.pieces, piece = entry[1], codec.decode_piece(flat)
                variants.setdefault(piece.index, []).append(piece)
        return {index: joined(pieces) for index, pieces in variants.items()}

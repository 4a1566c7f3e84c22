"""Has the engine prepare claimed requests, off the step's path."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from blockq.protocol import codec
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import Code, InvalidRequest, SetupError, Unavailable
from blockq.protocol.fields import Priority, wrong_model
from blockq.protocol.images import has_images
from blockq.protocol.request import Request
from blockq.protocol.result import Piece, joined
from blockq.store.keys import RESULT_ENTRY
from blockq.store.link import Link
from blockq.store.queue.claims import Standing
from blockq.store.queue.named_prompts import NamedPrompts
from blockq.store.queue.results import read_entries
from blockq.worker.engine.contract import Engine, Failed, Task
from blockq.worker.engine.labels import scores_to_the_end
from blockq.worker.holdings import Held
from blockq.worker.lease import Lease
from blockq.worker.mailbox import Mailbox, Parcel
from blockq.worker.publisher import Publisher

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.05  # for which requests that are ready wait for the rest of their block
_SIDE_THREADS = 3  # for the requests of one block that may be slow
_QUICK_CHARACTERS = 64_000
_QUICK_PARTS = 100  # labels or messages


class HeldBlock(NamedTuple):
    standing: Standing
    priority: Priority
    batch_size: int
    tokens_each: float
    requests: list[tuple[Held, codec.Sealed]]
    catalog: Catalog  # as of the claim, so it has every name that was served when they were sent


@dataclass(eq=False, slots=True)
class _Late:
    """Requests that their block has gone ahead without."""

    block: HeldBlock
    futures: list[Future[Parcel | None]]
    ready_at: float | None = None  # when the first of them was seen to be ready


class Preparation:
    """Each priority has one, with a thread, so that heavy bulk requests hold up no chat.

    A request that may be slow to prepare gets a thread on the side, and others overtake it.
    """

    def __init__(
        self,
        link: Link,
        engine: Engine[Any],
        lease: Lease,
        mailbox: Mailbox,
        publisher: Publisher,
        static: bool,
    ) -> None:
        self._link, self._engine, self._lease = link, engine, lease
        self._mailbox, self._publisher = mailbox, publisher
        self._static = static
        self._partial_batch: list[Parcel] = []  # with static batching, it waits until it is full
        self._named = NamedPrompts(link)
        self._claimed: deque[tuple[list[HeldBlock], Callable[[Parcel], bool]]] = deque()
        self._late: list[_Late] = []
        self._may_not_wait: Callable[[Parcel], bool] = lambda _: False
        self._bell = threading.Event()

    def add(self, blocks: list[HeldBlock], may_not_wait: Callable[[Parcel], bool]) -> None:
        """The blocks of one claim. `may_not_wait` ends static batching's wait for a full batch."""
        if blocks or self._static:
            self._claimed.append((blocks, may_not_wait))
            self._bell.set()

    def waiting(self) -> tuple[int, int]:
        """The requests and prompt tokens that have yet to reach the mailbox."""
        blocks = [block for blocks, _ in self._claimed.copy() for block in blocks.copy()]
        tokens = sum(block.tokens_each * len(block.requests) for block in blocks)
        late = sum(len(each.futures) for each in self._late)  # one's tokens could fill all the room
        return sum(len(block.requests) for block in blocks) + late, round(tokens)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if self._claimed:
                blocks, self._may_not_wait = self._claimed[0]
                while blocks:
                    self._start(blocks[0], stop)
                    del blocks[0]  # only now, so that intake never counts it as room
                self._claimed.popleft()
            else:
                self._bell.wait(_PATIENCE_SECONDS / 2 if self._late else 0.5)
                self._bell.clear()
            self._collect_late()
            if self._static:
                self._mailbox.deliver(self._flushed())

    def _start(self, block: HeldBlock, stop: threading.Event) -> None:
        jobs = [partial(self._prepare, block, *each, stop) for each in block.requests]
        slow = [at for at, (held, _) in enumerate(block.requests) if _may_be_slow(held.request)]
        if not slow:
            self._deliver(block, [job() for job in jobs])
            return
        pool = ThreadPoolExecutor(_SIDE_THREADS, "prepare")
        futures = {at: pool.submit(jobs[at]) for at in slow}
        pool.shutdown(wait=False)
        parcels = [None if at in futures else job() for at, job in enumerate(jobs)]
        ready, _ = wait(futures.values(), _PATIENCE_SECONDS)
        for at, future in futures.items():
            if future in ready:
                parcels[at] = future.result()
        self._deliver(block, parcels)
        if late := [future for future in futures.values() if future not in ready]:
            self._late = [*self._late, _Late(block, late)]

    def _collect_late(self) -> None:
        now = time.monotonic()
        for late in self._late:
            if ready := [future for future in late.futures if future.done()]:
                late.ready_at = late.ready_at or now
                if len(ready) == len(late.futures) or now - late.ready_at >= _PATIENCE_SECONDS:
                    self._deliver(late.block, [future.result() for future in ready])
                    late.futures = [future for future in late.futures if future not in ready]
                    late.ready_at = None
        self._late = [late for late in self._late if late.futures]

    def _deliver(self, block: HeldBlock, prepared: list[Parcel | None]) -> None:
        parcels = [each for each in prepared if each]
        if not parcels:
            return
        size = block.batch_size
        if not self._static or block.standing != "ordinary" or len(parcels) >= size:
            self._mailbox.deliver([parcels])  # a full block stays as it was sorted
            return
        waiting = [each for each in self._partial_batch if not each.held.dropped] + parcels
        full = len(waiting) // size * size
        self._partial_batch = waiting[full:]
        self._mailbox.deliver([waiting[start : start + size] for start in range(0, full, size)])

    def _flushed(self) -> list[list[Parcel]]:
        if not any(map(self._may_not_wait, self._partial_batch)):
            return []
        batch, self._partial_batch = self._partial_batch, []
        return [batch]

    def _prepare(
        self, block: HeldBlock, held: Held, sealed: codec.Sealed, stop: threading.Event
    ) -> Parcel | None:
        if held.dropped or stop.is_set():
            return None
        try:
            if block.standing == "dead":
                message = "workers died again and again running this; see `blockq dead list`"
                raise InvalidRequest(message, Code.WORKER_CRASHED)
            info, request = self._engine.info, held.request
            if request.kind not in info.kinds:
                raise wrong_model(info.model, info.kinds, request.kind, min(request.inputs))
            adapter = block.catalog.adapter_for(request, self._lease.partition, self._lease.offer)
            task = self._link.retry_until_back(lambda: self._task(held, sealed, adapter), stop=stop)
            return Parcel(held, self._engine.prepare(task), block.tokens_each, sealed.accepted_ms)
        except InvalidRequest as error:
            failed = Failed.of(held.key, error)
        except (SetupError, Unavailable):
            raise
        except Exception as error:
            # The exception's text may quote the prompt, so the log gets only its type.
            name = type(error).__name__
            log.error("preparing a request raised %s", name, extra={"request_id": held.id})
            failed = Failed(held.key, Code.ENGINE_ERROR, f"{name}: {error}"[:500])
        self._publisher.publish([failed])
        return None

    def _task(self, held: Held, sealed: codec.Sealed, adapter: str | None) -> Task:
        tokenized = sealed.tokens and sealed.tokenizer_digest == self._lease.tokenizer_digest
        held.identity = self._engine.info.identity_of(adapter)
        return Task(
            held.key,
            msgspec.structs.replace(held.request, model=adapter),
            self._named.text(sealed.prefix_digest) if sealed.prefix_digest else None,
            msgspec.msgpack.decode(sealed.tokens) if tokenized else None,
            self._published(held) if held.request.stream else {},
        )

    def _published(self, held: Held) -> dict[int, Piece]:
        """What earlier workers have streamed."""
        variants: dict[int, list[Piece]] = {}
        for entry, flat in read_entries(self._link, {held.id: (0, 0)}, 2**31).get(held.id, ()):
            if entry < RESULT_ENTRY:
                held.pieces, piece = entry[1], codec.decode_piece(flat)
                variants.setdefault(piece.index, []).append(piece)
        return {index: joined(pieces) for index, pieces in variants.items()}


def _may_be_slow(request: Request) -> bool:
    if request.json_schema is not None or request.tools or request.chat_template_kwargs:
        return True
    if has_images(request.messages):
        return True
    if scores_to_the_end(request):  # the first one has the whole vocabulary sorted out
        return True
    turns = [turn["content"] for turn in request.messages or ()]
    texts = [text for text in request.inputs.values() if isinstance(text, str)]
    parts = [*texts, *(request.labels or ()), *turns]
    return len(parts) > _QUICK_PARTS or sum(map(len, parts)) > _QUICK_CHARACTERS

"""A worker's standing in its queue: the heartbeat, and the signals that it listens to."""

import logging
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from blockq.protocol import codec
from blockq.protocol.errors import SetupError
from blockq.settings.queue import WorkerSettings
from blockq.store.link import Link
from blockq.store.queue import claims
from blockq.store.queue.admission import identity_of_same_files
from blockq.store.queue.roster import WorkerReport, process_name
from blockq.store.queue.usage import Count
from blockq.worker.engine.contract import Engine, EngineLoad
from blockq.worker.holdings import Holdings
from blockq.worker.mailbox import Mailbox

log = logging.getLogger(__name__)

_COUNTED = ("computed_tokens", "generated_tokens", "preemptions")


class Lease:
    def __init__(
        self,
        link: Link,
        partition: str,
        settings: WorkerSettings,
        engine: Engine[Any],
        holdings: Holdings,
        mailbox: Mailbox,
        preparing: Callable[[], int],
    ) -> None:
        self.name, self.partition = process_name(), partition
        self.offer = engine.info.offer
        self.milliseconds = round(settings.lease_seconds * 1000)
        self._link, self._settings, self._engine = link, settings, engine
        self._holdings, self._mailbox, self._preparing = holdings, mailbox, preparing
        self._interval = min(settings.lease_seconds / 4, 0.75)
        tokenizer = engine.info.tokenizer
        self._tokenizer = zlib.compress(tokenizer.encode(), 1) if tokenizer else b""
        self.tokenizer_digest = codec.digest(self._tokenizer)
        self._send_tokenizer = True
        self._signals = claims.Signals()
        self.retired = False

    def renew(self) -> None:
        """Raises SetupError if the queue is another model's."""
        info, load = self._engine.info, self._engine.load()
        tokenizer = self._tokenizer if self._send_tokenizer else b"", self.tokenizer_digest
        model = info.identity, info.model, self._settings.replace_model
        served = claims.Served(*model, *tokenizer, msgspec.json.encode(self.offer))
        news = self._report(load), [Count(name, getattr(load, name)) for name in _COUNTED]
        with self._holdings.exchange:
            if self.retired:
                return
            holds = list(self._holdings.standings())
            terms = self.name, self.milliseconds, served
            renewed = claims.renew(self._link, self.partition, *terms, *news, holds)
        codec.check_format(renewed.format)
        if renewed.refusal:
            identity = identity_of_same_files(self._link, self.partition, self.offer)
            if identity is None or identity == info.identity:
                raise self._refusal(renewed)
            self._engine.info = replace(info, identity=identity)
            self.renew()
            return
        self._send_tokenizer = not renewed.has_tokenizer
        lost = {holds[position] for position in renewed.lost}
        if lost and (keys := self._holdings.keys(lambda held: held.hold in lost)):
            log.warning(
                "lost the lease on %d requests, which another worker will finish", len(keys)
            )
            self._mailbox.abort(keys)

    def run(self, stop: threading.Event, on_blocks: Callable[[], None]) -> None:
        renew_at = time.monotonic() + self._interval
        while not stop.is_set():
            self._link.retry_until_back(partial(self._listen, renew_at, on_blocks), stop=stop)
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + self._interval
                self._link.retry_until_back(self.renew, stop=stop)
                on_blocks()  # in case a signal was missed

    def retire(self, died: bool) -> None:
        with self._holdings.exchange:
            self.retired = True
            claims.retire(self._link, self.partition, self.name, died)

    def _listen(self, until: float, on_blocks: Callable[[], None]) -> None:
        block_ms = round((until - time.monotonic()) * 1000)
        self._signals = claims.read_signals(self._link, self.partition, self._signals, block_ms)
        if self._signals.new_blocks:
            on_blocks()
        if dropped := self._signals.dropped:
            self._mailbox.abort(self._holdings.keys(lambda held: held.id in dropped))

    def _report(self, load: EngineLoad) -> bytes:
        info = self._engine.info
        return msgspec.json.encode(
            WorkerReport(
                name=self.name,
                host=socket.gethostname(),
                pid=os.getpid(),
                model=info.model,
                device=info.device,
                dtype=info.dtype,
                batching=info.batching,
                path=info.path,
                running=load.running,
                waiting=load.waiting,
                preparing=self._preparing(),
                kv_used=load.kv_used,
                kv_tokens=load.kv_tokens,
                kv_owner=load.kv_owner,
                generated_tokens=load.generated_tokens,
                paused=load.paused,
            )
        )

    def _refusal(self, renewed: claims.Renewed) -> SetupError:
        model, in_use = renewed.model, renewed.refusal == "workers"
        remedy = "stop its workers first" if in_use else "pass --replace-model"
        queue = self._link.keys.label(self.partition)
        return SetupError(
            f"queue {queue!r} serves the model {model!r}, and this worker has "
            f"another ({self._engine.info.model!r}): use another --queue, or {remedy}"
        )

"""A worker's standing in its queue: the heartbeat, and the signals that it listens to."""

import logging
import os
import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from blockq import codec
from blockq.errors import SetupError
from blockq.settings.queue import WorkerSettings
from blockq.store.link import Link
from blockq.store.roster import WorkerReport, process_name
from blockq.store.script import Script
from blockq.store.usage import counter_args
from blockq.worker.engine.protocol import Engine, EngineLoad
from blockq.worker.holdings import Holdings
from blockq.worker.mailbox import Mailbox

log = logging.getLogger(__name__)

_RENEW, _RETIRE = Script("renew"), Script("retire")
_COUNTED = ("computed_tokens", "generated_tokens", "preemptions")


class Lease:
    def __init__(
        self,
        link: Link,
        settings: WorkerSettings,
        engine: Engine[Any],
        holdings: Holdings,
        mailbox: Mailbox,
    ) -> None:
        self.name = process_name()
        self.milliseconds = round(settings.lease_seconds * 1000)
        self._link, self._settings, self._engine = link, settings, engine
        self._holdings, self._mailbox = holdings, mailbox
        self._interval = min(settings.lease_seconds / 4, 0.75)
        tokenizer = engine.info.tokenizer
        self._tokenizer = zlib.compress(tokenizer.encode(), 1) if tokenizer else b""
        self.tokenizer_digest = codec.digest(self._tokenizer)
        self._send_tokenizer = True
        self._counted = EngineLoad()
        self._last_signal = b"0-0"
        self.retired = False

    def renew(self) -> None:
        """Raises SetupError if the queue is another model's."""
        info, load = self._engine.info, self._engine.load()
        counters = Counter({n: getattr(load, n) - getattr(self._counted, n) for n in _COUNTED})
        args = [self.name, self.milliseconds, codec.FORMAT, self._report(load)]
        args += info.identity, info.model, int(self._settings.replace_model)
        args += self._tokenizer if self._send_tokenizer else b"", self.tokenizer_digest
        with self._holdings.exchange:
            if self.retired:
                return
            claims = self._holdings.claims()
            args += *counter_args(counters), len(claims)
            for claim in claims:
                args += claim.block, claim.token
            format, verdict, *reply = self._link.run(_RENEW, args)
        codec.check_format(int(format))
        if verdict != b"ok":
            raise self._refusal(verdict, reply[0].decode())
        has_tokenizer, lost = reply
        self._send_tokenizer, self._counted = not has_tokenizer, load
        if keys := self._holdings.keys_of_claims([claims[position] for position in lost]):
            log.warning(
                "lost the lease on %d requests, which another worker will finish", len(keys)
            )
            self._mailbox.abort(keys)

    def run(self, stop: threading.Event, on_blocks: Callable[[], None]) -> None:
        renew_at = time.monotonic() + self._interval
        while not stop.is_set():
            self._link.patiently(partial(self._listen, renew_at, on_blocks), stop=stop)
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + self._interval
                self._link.patiently(self.renew, stop=stop)
                on_blocks()  # in case a signal was missed

    def retire(self, died: bool) -> None:
        with self._holdings.exchange:
            self.retired = True
            self._link.run(_RETIRE, [self.name, int(died)])

    def _listen(self, until: float, on_blocks: Callable[[], None]) -> None:
        block_ms = round((until - time.monotonic()) * 1000)
        blocking = ("BLOCK", block_ms) if block_ms > 0 else ()
        signals = self._link.keys["signals"]
        reply = self._link.call("XREAD", *blocking, "STREAMS", signals, self._last_signal)
        dropped: set[str] = set()
        for entry, (kind, value) in reply[0][1] if reply else ():
            self._last_signal = entry
            if kind == b"drop":
                dropped.update(value.decode().split("\n"))
            else:
                on_blocks()
        if dropped:
            self._mailbox.abort(self._holdings.keys_of_ids(dropped))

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
                kv_used=load.kv_used,
                generated_tokens=load.generated_tokens,
            )
        )

    def _refusal(self, verdict: bytes, model: str) -> SetupError:
        remedy = "stop its workers first" if verdict == b"workers" else "pass --replace-model"
        return SetupError(
            f"queue {self._link.keys.queue!r} serves the model {model!r}, and this worker has "
            f"another ({self._engine.info.model!r}): use another --queue, or {remedy}"
        )

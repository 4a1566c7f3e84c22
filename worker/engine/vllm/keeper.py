"""Starts vLLM, and starts it again when it dies or hangs. The engine only sees a server go down."""

import asyncio
import fcntl
import logging
import math
import signal
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

import uvloop

from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError, Unavailable
from blockq.protocol.fields import Kind
from blockq.settings.engine import EngineSettings
from blockq.settings.folders import make_private, state_dir
from blockq.settings.process_group import ending
from blockq.settings.temporary import TemporaryFolder
from blockq.worker.engine.upstream.health import answers
from blockq.worker.engine.upstream.server import OwnServer, UpstreamServer
from blockq.worker.engine.vllm.command import Launch
from blockq.worker.engine.vllm.process import ServerProcess
from blockq.worker.engine.vllm.watch import Silence, is_healthy, until_hung

logger = logging.getLogger(__name__)

Found = TypeVar("Found")

_POLL_SECONDS = 0.05
_READY_SECONDS, _PROBE_SECONDS = 5.0, 30.0  # for an answer to /health, and to the first tiny calls
_TRIES_TO_RESTART = 3
_FRUITLESS_STARTS = 5  # in a row, after which no request can be to blame
_SLOWER_RESTART = 5  # times the first start, after which a later one counts as hung
_STOP_SECONDS, _RESTART_STOP_SECONDS = 5.0, 1.0


class ServerKeeper:
    """It works on a thread of its own, so that it also watches a server that has no work."""

    def __init__(
        self,
        launch: Launch,
        settings: EngineSettings,
        kinds: tuple[Kind, ...],
        patience: float,
        silence: Silence,
    ) -> None:
        self._launch, self._patience, self._silence = launch, patience, silence
        self._folder = TemporaryFolder(for_socket=True)
        self.ready = threading.Event()
        self.own = OwnServer(self._folder.path / "vllm.sock", launch.slots, self.ready)
        self._server = UpstreamServer(settings, self.own)
        self._process: ServerProcess | None = None
        self.kinds, self.dtype = kinds, launch.dtype  # both are certain once it is ready
        self.failure: Exception | None = None  # once it has given up
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vllm", daemon=True)
        self._thread.start()

    def wait_until_ready(self, stop: threading.Event | None = None) -> None:
        """Raises SetupError if it cannot start, and Unavailable once `stop` is set."""
        while not self.ready.wait(_POLL_SECONDS):
            if self.failure:
                raise self.failure
            if stop and stop.is_set():
                raise Unavailable("the worker is stopping")

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join()
            self._folder.close()

    def _run(self) -> None:
        try:
            uvloop.run(self._keep_until_closed())
        except Exception as error:
            self.failure = error

    async def _keep_until_closed(self) -> None:
        keeping = asyncio.create_task(self._keep())
        try:
            while not self._closing.is_set():
                if (await asyncio.wait([keeping], timeout=_POLL_SECONDS))[0]:
                    keeping.result()
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])
            await self._server.close()
            if self._process:
                self._process.end(_STOP_SECONDS)

    async def _keep(self) -> None:
        began = time.monotonic()
        process = await self._start(math.inf)  # a download may take hours
        longest = max(_SLOWER_RESTART * (time.monotonic() - began), self._patience)
        self.kinds = await _while_alive(process, self._served_kinds()) or self.kinds
        self.dtype = process.output.dtype or self.dtype
        fruitless = 0
        while True:
            self.ready.set()
            symptom = await self._until_lost(process)
            self.ready.clear()
            fruitless = fruitless + 1 if self._was_fruitless(process, began) else 0
            if fruitless >= _FRUITLESS_STARTS:
                raise SetupError(f"vLLM answered no call in {fruitless} starts: it {symptom}")
            logger.warning("vLLM %s; starting it again", symptom)
            process.end(_RESTART_STOP_SECONDS)
            began = time.monotonic()
            process = await self._restart(longest)
            logger.info("vLLM is back")

    def _was_fruitless(self, process: ServerProcess, began: float) -> bool:
        """Whether it failed by itself, with not even the tiny call that follows a restart done."""
        killed = process.status() in (-signal.SIGKILL, -signal.SIGTERM)
        return not killed and self._silence() > time.monotonic() - began

    async def _restart(self, seconds: float) -> ServerProcess:
        for tries in range(1, _TRIES_TO_RESTART):
            try:
                return await self._start(seconds)
            except SetupError as error:
                logger.warning("%s; trying again", error)
                await asyncio.sleep(tries)
        return await self._start(seconds)

    async def _start(self, seconds: float) -> ServerProcess:
        async with _turn_to_load(self._launch.shared_gpu):
            process = self._process = ServerProcess(self._launch, self.own.socket)
            deadline = time.monotonic() + seconds
            while not await is_healthy(self._server, _READY_SECONDS):
                if (status := process.status()) is not None or time.monotonic() > deadline:
                    process.end(_RESTART_STOP_SECONDS)
                    raise SetupError(f"vLLM cannot start: {_why_not(status, process)}")
                await asyncio.sleep(_POLL_SECONDS)
        process.output.loading, process.output.error_kind = False, ""
        return process

    async def _served_kinds(self) -> tuple[Kind, ...]:
        if len(self.kinds) == 1:
            return self.kinds
        served = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                served = [kind for kind in self.kinds if await answers(self._server, kind)]
        if "embed" in served:  # it reranks with an embedder too, but that is a reranker's work
            served = [kind for kind in served if kind != "rerank"]
        return tuple(served)

    async def _until_lost(self, process: ServerProcess) -> str:
        watch = until_hung(self._server, self.kinds[0], self._patience, self._silence)
        symptom = await _while_alive(process, watch)
        if (status := process.status()) is None:
            return str(symptom)
        kind = process.output.error_kind  # an error's own words may quote a request
        return ending(status) + (f" after a {kind}" if kind else "")


async def _while_alive(process: ServerProcess, work: Coroutine[Any, Any, Found]) -> Found | None:
    """None if it ends first. A call would not notice that while a child holds the socket."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            if process.status() is not None:
                return None
        return task.result()
    finally:
        task.cancel()


def _why_not(status: int | None, process: ServerProcess) -> str:
    if status is None:
        return "it hangs as it loads"
    cause = process.output.cause
    return cause if cause and status >= 0 else f"it {ending(status)}"


@asynccontextmanager
async def _turn_to_load(gpu: str) -> AsyncIterator[None]:
    """vLLM sizes its cache by how much the GPU fills as it loads, so no other may load then."""
    with ExitStack() as held:
        with suppress(OSError, SetupError):  # a container may have nowhere to write
            if gpu:
                path = make_private(state_dir() / "gpus") / digest(gpu.encode())
                lock = held.enter_context(path.open("w"))
                while not _take(lock.fileno()):
                    await asyncio.sleep(_POLL_SECONDS)
        yield


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

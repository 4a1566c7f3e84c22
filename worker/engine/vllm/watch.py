"""Notices a server that runs, but is of no use."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from blockq.protocol.fields import Kind
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.flow.slots import ServerLoad
from blockq.worker.engine.upstream.health import answers
from blockq.worker.engine.upstream.server import UpstreamServer

_LOOK_SECONDS = 2.0
_HEALTH_SECONDS = 15.0
_MISSES = 2  # in a row; one may only mean that this process has stood still

Silence = Callable[[], float]  # seconds since any call had a reply; 0 if none waits


async def is_healthy(server: UpstreamServer, seconds: float) -> bool:
    try:
        await server.ask(f"{server.root}/health", seconds=seconds)
    except UpstreamError as error:
        return 0 < error.status < 500
    return True


async def until_hung(server: UpstreamServer, kind: Kind, patience: float, silence: Silence) -> str:
    """Returns the symptom."""
    pause = min(_LOOK_SECONDS, patience / 4)
    watches = [
        asyncio.create_task(_until_unhealthy(server, pause, patience, silence)),
        asyncio.create_task(_until_stalled(server, kind, pause, patience, silence)),
    ]
    try:
        done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for watch in watches:
            watch.cancel()


async def _until_unhealthy(
    server: UpstreamServer, pause: float, patience: float, silence: Silence
) -> str:
    """A flooded server may neglect /health, so replies to other calls count as well."""
    misses, seconds = 0, min(_HEALTH_SECONDS, patience)
    while misses < _MISSES:
        await asyncio.sleep(pause)
        asked_at = time.monotonic()
        works = await is_healthy(server, seconds)
        works = works or 0 < silence() < time.monotonic() - asked_at + pause
        misses = 0 if works else misses + 1
    return "fails its health check"


async def _until_stalled(
    server: UpstreamServer, kind: Kind, pause: float, patience: float, silence: Silence
) -> str:
    """A hung engine still answers /health, and a busy one may finish no call for minutes.

    So it is hung only if its counters stand still, and even a tiny call gets no answer.
    """
    progress = None
    while True:
        await asyncio.sleep(pause)
        if silence() <= 2 * pause:
            continue
        before, progress = progress, await _progress(server)
        if progress != before or await _computes(server, kind, patience):
            continue
        if progress == await _progress(server) and silence() > patience:
            return f"has computed nothing for {patience:g} s"


async def _progress(server: UpstreamServer) -> tuple[float, ...] | None:
    load = ServerLoad.of(await server.metrics())
    return load.progress if load else None


async def _computes(server: UpstreamServer, kind: Kind, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await answers(server, kind):
                await asyncio.sleep(min(_LOOK_SECONDS, seconds / 4))
            return True
    return False

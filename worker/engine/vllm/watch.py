"""Notices a server that runs, but is of no use."""

import asyncio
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


async def is_healthy(server: UpstreamServer, seconds: float) -> bool:
    try:
        await server.ask(f"{server.root}/health", seconds=seconds)
    except UpstreamError as error:
        return 0 < error.status < 500
    return True


async def until_hung(
    server: UpstreamServer, kind: Kind, patience: float, waits_in_vain: Callable[[float], bool]
) -> str:
    """Returns the symptom. `waits_in_vain` tells whether calls have had no reply for so long."""
    pause = min(_LOOK_SECONDS, patience / 4)
    watches = [
        asyncio.create_task(_until_unhealthy(server, pause, patience)),
        asyncio.create_task(_until_stalled(server, kind, pause, patience, waits_in_vain)),
    ]
    try:
        done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for watch in watches:
            watch.cancel()


async def _until_unhealthy(server: UpstreamServer, pause: float, patience: float) -> str:
    misses = 0
    while misses < _MISSES:
        await asyncio.sleep(pause)
        misses = 0 if await is_healthy(server, min(_HEALTH_SECONDS, patience)) else misses + 1
    return "fails its health check"


async def _until_stalled(
    server: UpstreamServer,
    kind: Kind,
    pause: float,
    patience: float,
    waits_in_vain: Callable[[float], bool],
) -> str:
    """A hung engine still answers /health, and a busy one may finish no call for minutes.

    So it is hung only if its counters stand still, and even a tiny call gets no answer.
    """
    progress = None
    while True:
        await asyncio.sleep(pause)
        if not waits_in_vain(2 * pause):
            continue
        before, progress = progress, await _progress(server)
        if progress != before or await _computes(server, kind, patience):
            continue
        if progress == await _progress(server) and waits_in_vain(patience):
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

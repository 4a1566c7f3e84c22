"""`blockq serve`."""

import gc
import logging
import socket
import threading
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial

from blockq.producer.sdk.core import Core
from blockq.producer.threads import tune_for_threads
from blockq.protocol.errors import SetupError
from blockq.settings.extras import missing_extra
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import QueueSettings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 5  # then open calls are cut, which cancels their requests
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they close first
_YOUNG_OBJECTS = 50_000  # or the collector would go through the open calls again and again


def run_gateway(queue: QueueSettings, settings: GatewaySettings, stop: threading.Event) -> None:
    """Return when `stop` is set. It answers 503 for as long as Redis is not there."""
    settings.check_exposure()
    try:
        import uvicorn

        from blockq.producer.gateway.app import build_app
        from blockq.producer.gateway.backend import Backend
        from blockq.producer.gateway.connection import Connection
    except ModuleNotFoundError as error:
        raise missing_extra("gateway", "the gateway", error.name) from None

    class StoppableServer(uvicorn.Server):
        def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
            return nullcontext()

        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            async with backend.attending():
                await super().serve(sockets)

        async def on_tick(self, counter: int) -> bool:
            return stop.is_set() or await super().on_tick(counter)

    tune_for_threads()
    gc.set_threshold(_YOUNG_OBJECTS)
    with (
        closing(Core(queue.redis, queue.queue)) as core,
        closing(Backend(core, settings)) as backend,
    ):
        config = uvicorn.Config(
            build_app(backend),
            http=partial(Connection, settings.read_seconds),  # type: ignore[arg-type]
            lifespan="off",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        with _listen(settings) as listener:
            StoppableServer(config).run([listener])


def _listen(settings: GatewaySettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=4096)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port} ({error.strerror}): "
            "change --port or --host"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    host, port = listener.getsockname()[:2]
    log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    return listener

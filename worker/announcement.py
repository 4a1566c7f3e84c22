"""Tells a queue that a worker is loading its model, from before it imports torch."""

import os
import socket
import threading
from contextlib import suppress

from redis import RedisError

from blockq.protocol.errors import BlockqError
from blockq.store.link import Link
from blockq.store.queue import roster

_INTERVAL_SECONDS = 1.0


class Announcement:
    """Repeated until it is closed, so that the queue forgets a worker that is killed."""

    def __init__(self, link: Link, partition: str, model: str) -> None:
        self._link, self._partition, self._closed = link, partition, threading.Event()
        self._worker = roster.LoadingWorker(
            host=socket.gethostname(), pid=os.getpid(), model=model, since=link.now_ms() / 1000
        )
        roster.worker_is_loading(link, partition, self._worker)
        self._thread = threading.Thread(target=self._repeat, name="announcement", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _repeat(self) -> None:
        while not self._closed.wait(_INTERVAL_SECONDS):
            with suppress(BlockqError, RedisError):  # loading goes on through an outage
                roster.worker_is_loading(self._link, self._partition, self._worker)
        with suppress(BlockqError, RedisError):
            roster.loading_has_ended(self._link, self._partition, self._worker)

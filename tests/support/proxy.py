"""A TCP proxy in front of a test's Redis that loses replies."""

import socket
import threading
from contextlib import suppress


class LossyProxy:
    """Of the script calls that pass, each `every`-th runs, but its connection is cut."""

    def __init__(self, port, every):
        self.dropped = 0
        self._target, self._every, self._calls = port, every, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target))
                doomed = threading.Event()
                for pump in (self._forward, self._answer):
                    threading.Thread(target=pump, args=(near, far, doomed), daemon=True).start()

    def _forward(self, near, far, doomed):
        with suppress(OSError), far:
            while data := near.recv(1 << 16):
                if b"EVALSHA" in data:
                    self._calls += 1
                    if self._calls % self._every == 0:
                        doomed.set()
                far.sendall(data)

    def _answer(self, near, far, doomed):
        with suppress(OSError), near:
            while (data := far.recv(1 << 16)) and not doomed.is_set():
                near.sendall(data)
            self.dropped += doomed.is_set()
            near.shutdown(socket.SHUT_RDWR)

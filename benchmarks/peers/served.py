"""For peers that are HTTP servers."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from exchange import Clock, warm_up_row


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Served:
    """A subclass gives `command(port)`, `complete(row, now)` and the path of its `HEALTH`."""

    def __init__(self, calls):
        self._calls = calls  # in flight
        self.server = self.http = None

    def prepare(self, rows):
        """Starts the server afresh, since builds differ in how their caches are emptied."""
        if self.server:
            self.stop()
        port = free_port()
        self.server = subprocess.Popen(self.command(port), stdin=subprocess.DEVNULL)
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            timeout=None,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )
        while not self._healthy():
            if self.server.poll() is not None:
                raise SystemExit(f"the server ended with status {self.server.returncode}")
            time.sleep(0.1)
        self.complete(warm_up_row(rows), time.time)

    def run(self, rows):
        clock, futures = Clock(rows), []
        with ThreadPoolExecutor(self._calls) as pool:
            while clock.coming:
                for _, row in clock.arrivals(wait=True):
                    futures.append(pool.submit(self.complete, row, clock.now))
        return [future.result() for future in futures]

    def stop(self):
        self.server.kill()
        self.server.wait()

    def _healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get(self.HEALTH).is_success
        return False

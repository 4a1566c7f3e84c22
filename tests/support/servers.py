"""Real Redis servers for tests, on loopback."""

import os
import random
import signal
import socket
import subprocess
import time
from contextlib import suppress
from itertools import cycle, islice

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.programs import require

# Below the ports that the system hands out, which another process could get before our server binds
# it. Each of pytest's processes has its own range, in its own order.
_RANGE = 1000
_FIRST = 12_000 + _RANGE * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_PORTS = cycle(random.Random().sample(range(_FIRST, _FIRST + _RANGE), _RANGE))


def free_port():
    for port in islice(_PORTS, _RANGE):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"the {_RANGE} ports from {_FIRST} on are all in use")


def eventually(condition, seconds=60):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.02)
    return value


class RedisServer:
    """`options` are redis-server's own. With `config`, it starts from that text in a file."""

    def __init__(self, folder, *options, config=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        self._command = [require("redis-server", "valkey-server")]
        if config is not None:
            (folder / "redis.conf").write_text(config)
            self._command.append(str(folder / "redis.conf"))
        self._command += [*options, "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", str(folder), "--save", "", "--logfile", "redis.log"]
        self.admin = redis.Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0))
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        self.frozen = False
        eventually(self._answers)

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.frozen = True
        self.process.send_signal(signal.SIGSTOP)

    def bring_back(self):
        """After `freeze` or `kill`."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.frozen = False
        else:
            self.start()

    def _answers(self):
        assert self.process.poll() is None, f"{self._command} has ended"
        try:
            return self.admin.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

"""A real llama-server on loopback, with its default flags unless others are given."""

import subprocess

import httpx

from tests.support.programs import require
from tests.support.servers import eventually, free_port


class LlamaServer:
    def __init__(self, model, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [require("llama-server"), "--model", str(model), "--threads", "1"]
        self._command += ["--host", "127.0.0.1", "--port", str(port), *flags]
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, f"{self._command} has ended"
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

"""A `llama-server` (llama.cpp or a fork) on a GGUF file of the same weights."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from exchange import Clock, serve


class Llama:
    def __init__(self, config):
        self._config = config
        self._slots = config["options"].get("slots", 4)
        self._arguments = [
            *("--threads", str(config["threads"]), "--parallel", str(self._slots)),
            *("--ctx-size", str(self._slots * (config["longest"] + 256))),
            *config["options"].get("arguments", []),
        ]
        version = subprocess.run([config["server"], "--version"], capture_output=True, text=True)
        lines = (version.stdout + version.stderr).splitlines()
        self._version = next((line for line in lines if "version" in line), "unknown")
        self._server = self._http = None

    def describe(self):
        versions = {"llama-server": self._version.removeprefix("version: ")}
        return {"versions": versions, "settings": {"arguments": " ".join(self._arguments)}}

    def prepare(self, rows):
        """Starts the server afresh, since its builds differ in how their caches are emptied."""
        if self._server:
            self._server.kill()
            self._server.wait()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self._config["server"], "--model", self._config["gguf"], *self._arguments]
        self._server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdin=subprocess.DEVNULL
        )
        self._http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False
        )
        while not self._healthy():
            if self._server.poll() is not None:
                raise SystemExit(f"llama-server ended with status {self._server.returncode}")
            time.sleep(0.1)
        self._complete({"tokens": [10, 11, 12], "max_tokens": 2, "ignore_eos": True}, time.time)

    def run(self, rows):
        clock, futures = Clock(rows), []
        with ThreadPoolExecutor(2 * self._slots) as pool:
            while clock.coming:
                for _, row in clock.arrivals(wait=True):
                    futures.append(pool.submit(self._complete, row, clock.now))
        return [future.result() for future in futures]

    def _healthy(self):
        with suppress(httpx.TransportError):
            return self._http.get("/health").is_success
        return False

    def _complete(self, row, now):
        body = {
            "prompt": row["tokens"],
            "n_predict": row["max_tokens"],
            "ignore_eos": row["ignore_eos"],
            "temperature": 0,
            "cache_prompt": True,
        }
        timings = self._http.post("/completion", json=body).raise_for_status().json()["timings"]
        last = now()
        return last - timings["predicted_ms"] / 1000, last, timings["predicted_n"]


if __name__ == "__main__":
    serve(Llama)

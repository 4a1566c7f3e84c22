"""The server of amd-pace, with continuous batching. It needs numactl, and a CPU with bfloat16."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
from exchange import serve
from served import Served, free_port

OPTIONS = {"kv_cache_type": "SLAB_POOL", "serve_type": "continuous_batch", "kv_cache_memory_gb": 4}


class Pace(Served):
    HEALTH = "/v1/health"

    def __init__(self, config):
        """The options are flags of `pace-server`."""
        if "avx512_bf16" not in Path("/proc/cpuinfo").read_text().split():
            raise SystemExit("amd-pace needs a CPU with AVX-512 and bfloat16")
        super().__init__(calls=256)
        cores = psutil.Process().cpu_affinity()[: config["threads"]]
        self._model = config["model"]
        self._options = {
            "dtype": config["dtype"],
            "numa_physcpubind": ",".join(map(str, cores)),
            **OPTIONS,
            **config["options"],
        }

    def describe(self):
        return {"versions": {"amd-pace": version("amd-pace")}, "settings": self._options}

    def command(self, port):
        flags = self._options | {
            "server_model": self._model,
            "server_host": "127.0.0.1",
            "server_port": free_port(),
            "router_host": "127.0.0.1",
            "router_port": port,
        }
        program = str(Path(sys.executable).with_name("pace-server"))
        return [program, *(f"--{name}={value}" for name, value in flags.items())]

    def stop(self):
        """Its engine and its router would outlive the launcher."""
        for child in psutil.Process(self.server.pid).children(recursive=True):
            child.kill()
        super().stop()

    def complete(self, row, now):
        body = {
            "model": self._model,
            "prompt": row["tokens"],
            "max_tokens": row["max_tokens"],
            "ignore_eos": row["ignore_eos"],
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            events = [(now(), line) for line in lines if line.startswith("data: {")]
        (first, _), (last, line) = events[0], events[-1]
        return first, last, json.loads(line.removeprefix("data: "))["usage"]["completion_tokens"]


if __name__ == "__main__":
    serve(Pace)

"""vLLM as a peer, with a given KV memory: its offline engine, and its server."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from blockq.bench.peers import find_drivers
from blockq.settings.bench import BenchSettings
from tests.support.servers import free_port


def _vllm_python(bench):
    return bench.arguments.vllm_python or sys.exit("this part needs --vllm-python")


def _vllm_options(bench, kv_mb):
    config, size = bench.subject.config, 4 if bench.subject.dtype == "float32" else 2
    width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    tokens = (kv_mb << 20) // (2 * config.num_hidden_layers * width * size)
    return {"block_size": 32, "num_gpu_blocks_override": tokens // 32, "max_model_len": 512}


def vllm_engine(bench, kv_mb):
    options = json.dumps({"vllm": _vllm_options(bench, kv_mb)})
    peers = BenchSettings(vllm_python=_vllm_python(bench), peer_options=options)
    return bench.subject.peer(find_drivers(peers)[0], 512)


@contextmanager
def vllm_server(bench, kv_mb):
    subject, port = bench.subject, free_port()
    options = _vllm_options(bench, kv_mb) | {
        "dtype": subject.dtype,
        "served_model_name": bench.model,
    }
    options |= {"model": subject.folder, "host": "127.0.0.1", "port": port}
    driver = Path(__file__).parents[1] / "peers" / "serve_vllm.py"
    config = json.dumps({"threads": subject.threads, "options": options}, default=str)
    with tempfile.TemporaryFile("w+") as log, httpx.Client(timeout=3600) as http:
        words, url = [_vllm_python(bench), driver, config], f"http://127.0.0.1:{port}/v1"
        with subprocess.Popen(words, stdout=log, stderr=log) as server:
            try:
                while server.poll() is None:
                    with suppress(httpx.TransportError):
                        http.get(f"{url}/models")
                        break
                    time.sleep(1)
                else:
                    log.seek(0)
                    sys.exit(f"vLLM did not start:\n{log.read()[-3000:]}")
                yield http, url
            finally:
                server.terminate()

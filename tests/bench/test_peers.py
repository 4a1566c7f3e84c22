import os
import sys
from pathlib import Path

import pytest

from blockq.bench.peers import Driver, find_drivers, started
from blockq.bench.workloads import BenchRequest
from blockq.protocol.errors import SetupError
from blockq.settings.bench import BenchSettings
from tests.support.servers import eventually

DRIVERS = Path(__file__).parents[2] / "benchmarks" / "peers"
PEER = f"""
import os, sys
sys.path.insert(0, {str(DRIVERS)!r})
from exchange import serve

class Peer:
    def __init__(self, config): print("chatter on standard output")
    def describe(self): return {{"pid": os.getpid()}}
    def prepare(self, rows): pass
    def run(self, rows): return [(1, 6 / row["max_tokens"], 2) for row in rows]

serve(Peer)
"""
DRIVER = Driver("mock", [sys.executable, "-c", PEER], {})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peer_is_stopped_between_turns_and_gone_afterwards():
    with started(DRIVER, {}) as peer:
        pid = peer.description["pid"]
        for _ in range(2):
            eventually(lambda: "stopped" in Path(f"/proc/{pid}/status").read_text())
            assert peer.run([BenchRequest([1], 2), BenchRequest([1], 3)]).seconds == 3
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_peer_that_fails_is_reported_with_its_last_output():
    with started(DRIVER, {}) as peer, pytest.raises(SetupError, match="ZeroDivisionError"):
        peer.run([BenchRequest([1], 0)])


def test_variants_of_a_peer_have_their_own_options():
    options = '{"vllm:small": {"block_size": 32}}'
    settings = BenchSettings(
        peers="vllm, vllm:small", peer_options=options, vllm_python=sys.executable
    )
    found = {driver.name: driver.config["options"] for driver in find_drivers(settings)}
    assert found == {"vllm": {}, "vllm:small": {"block_size": 32}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peers": "tgi"}, "unknown peer 'tgi'"),
        ({"peers": "vllm"}, "needs --vllm-python"),
        ({"vllm_python": "/no/python"}, "is not a program"),
        ({"openvino_python": sys.executable, "openvino_model": "."}, "optimum-cli export"),
        ({"llama_server": sys.executable}, "--gguf"),
        ({"peers": "padded", "drivers": "/no/folder"}, "come with blockq's source"),
        ({"peer_options": "[1"}, "must be JSON"),
        ({"peer_options": '{"padded": {}}'}, "not in --peers"),
    ],
)
def test_wrong_peer_settings_name_their_cause(settings, cause):
    with pytest.raises(SetupError, match=cause):
        find_drivers(BenchSettings(**settings))

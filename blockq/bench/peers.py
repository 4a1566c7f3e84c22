"""Other engines, each in a process of its own behind a driver from benchmarks/peers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from blockq.bench.timing import Run, Timing
from blockq.bench.workloads import BenchRequest
from blockq.protocol.errors import SetupError
from blockq.settings.bench import BenchSettings
from blockq.settings.variables import flag

_HELD = frozenset({"labels", "json_schema"})
# Each peer's driver, and the fields beyond a prompt and its length that it has a means for.
_PEERS: dict[str, tuple[str, frozenset[str]]] = {
    "vllm": ("run_vllm.py", _HELD),
    "openvino": ("run_openvino.py", _HELD),
    "llama": ("run_llama.py", _HELD),
    "ik": ("run_llama.py", _HELD),
    "pace": ("run_pace.py", frozenset()),
    "padded": ("run_transformers.py", frozenset()),
    "continuous": ("run_transformers.py", frozenset()),
}
# The setting that says where a peer is installed, and so adds it.
_PROGRAMS = {
    "vllm": "vllm_python",
    "openvino": "openvino_python",
    "llama": "llama_server",
    "ik": "ik_server",
    "pace": "pace_python",
}
_CHECKOUT = Path(__file__).parents[2] / "benchmarks" / "peers"


@dataclass(frozen=True)
class Driver:
    name: str  # the peer's, with the label of a variant after a colon
    command: list[str]
    config: dict[str, Any]
    takes: frozenset[str] = frozenset()  # of the fields in a row's `extra`


def find_drivers(settings: BenchSettings) -> list[Driver]:
    """The peers that are asked for, by `--peers` or by a path. Checks all that it can."""
    names = [name.strip() for name in settings.peers.split(",") if name.strip()]
    named = {name.partition(":")[0] for name in names}
    names += [
        peer for peer in _PROGRAMS if getattr(settings, _PROGRAMS[peer]) and peer not in named
    ]
    options = _options(settings.peer_options, names)
    return [_driver(name, options.get(name, {}), settings) for name in dict.fromkeys(names)]


def _options(text: str, names: list[str]) -> dict[str, dict[str, Any]]:
    options = None
    with suppress(ValueError):
        options = json.loads(text)
    if not isinstance(options, dict) or not all(isinstance(o, dict) for o in options.values()):
        raise SetupError('--peer-options must be JSON such as {"vllm": {"block_size": 64}}')
    if unused := options.keys() - names:
        raise SetupError(f"--peer-options names {min(unused)!r}, which is not in --peers")
    return options


def _driver(name: str, options: dict[str, Any], settings: BenchSettings) -> Driver:
    peer = name.partition(":")[0]
    if peer not in _PEERS:
        raise SetupError(f"unknown peer {peer!r} in --peers; choose from {', '.join(_PEERS)}")
    file, takes = _PEERS[peer]
    script = Path(settings.drivers or _CHECKOUT) / file
    if not script.is_file():
        raise SetupError(
            f"the driver of peer {peer!r} is not at {script}. Drivers come with blockq's source, "
            "not with an install: give --drivers CHECKOUT/benchmarks/peers, or leave the peers out"
        )
    program = _program(settings, _PROGRAMS[peer]) if peer in _PROGRAMS else sys.executable
    config = {"peer": peer, "options": options}
    if peer == "openvino":
        if not Path(settings.openvino_model or "", "openvino_model.xml").is_file():
            raise SetupError("--openvino-model must be a folder from `optimum-cli export openvino`")
        config["folder"] = settings.openvino_model or ""
    if peer in ("llama", "ik"):
        if not Path(settings.gguf or "").is_file():
            raise SetupError("--gguf must be the model's GGUF file, for llama-server")
        config |= {"server": program, "gguf": settings.gguf or ""}
        program = sys.executable
    return Driver(name, [program, str(script)], config, takes)


def _program(settings: BenchSettings, name: str) -> str:
    if not (given := getattr(settings, name)):
        raise SetupError(f"that peer needs {flag(name)}")
    if not (found := shutil.which(given)):
        raise SetupError(f"{flag(name)} {given!r} is not a program")
    return str(found)


class Peer:
    """Its processes are stopped between its turns, so that its idle threads take no CPU."""

    def __init__(self, name: str, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        self.name, self._process, self._log = name, process, log
        self.description = self._reply()

    def run(self, rows: Sequence[BenchRequest]) -> Run:
        """With cold caches. Afterwards `description` has the settings that it ran with."""
        assert self._process.stdin
        with suppress(BrokenPipeError, ProcessLookupError):  # `_reply` says why it ended
            os.killpg(self._process.pid, signal.SIGCONT)
            print(json.dumps([asdict(row) for row in rows]), file=self._process.stdin, flush=True)
        self.description = self._reply()
        timings = [Timing(*timing) for timing in self.description.pop("timings")]
        return Run(rows, timings, max(timing.last for timing in timings))

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            tail = "".join(self._log.readlines()[-8:]).rstrip()
            raise SetupError(f"the peer {self.name!r} ended early; its last output:\n{tail}")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return dict(json.loads(line))


@contextmanager
def started(driver: Driver, common: dict[str, Any]) -> Iterator[Peer]:
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        # In a group of its own: if this process dies, the system hangs up on a stopped group.
        process = subprocess.Popen(
            [*driver.command, json.dumps(common | driver.config)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            process_group=0,
        )
        try:
            yield Peer(driver.name, process, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError):
                process.communicate()

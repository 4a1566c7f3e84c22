"""Stands in for the program `vllm`. It answers at once, with the prompt in capitals.

| a prompt of | makes it |
| --- | --- |
| `crash` | fail every call as vLLM does when its engine dies, and exit |
| `hang` | compute nothing more, though it stays healthy |
| `hold...` | keep that call until the file `go` is in its folder |

A model whose name ends in "embedder" only embeds. With the file `broken` in its folder it cannot
start, with `frail` any call is like `crash`, and with `slow` it loads for as long as that is there.
"""

import argparse
import asyncio
import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_NO_MEMORY = """\
(EngineCore pid=2) WARNING 01-31 12:00:00 [a.py:1] ImportError: an optional library is missing
(EngineCore pid=2) ERROR 01-31 12:00:01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-31 12:00:01 [core.py:9]     raise torch.OutOfMemoryError(message)
(EngineCore pid=2) ERROR 01-31 12:00:01 [core.py:9] torch.OutOfMemoryError: CUDA out of memory.
(APIServer pid=1) Traceback (most recent call last):
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."""
_DEAD = 500, {"error": {"message": "EngineCore encountered an issue. See stack trace (above)."}}


class StandIn:
    """Makes the program in `folder`, and reads what it has noted there."""

    def __init__(self, folder, notes_calls=True):
        self.folder, self.program = folder, folder / "vllm"
        folder.mkdir(exist_ok=True)
        words = shlex.join([sys.executable, "-IS", __file__, str(folder)])
        self.program.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        self.program.chmod(0o755)
        if notes_calls:
            (folder / "calls").touch()

    @property
    def starts(self):
        return self._read("starts")

    @property
    def calls(self):
        return self._read("calls")

    def _read(self, name):
        path = self.folder / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))


class _Server:
    def __init__(self, folder, given):
        self._folder, self._model = folder, given.served_model_name or given.model
        self._notes_calls = (folder / "calls").exists()
        self._hung = self._dead = False

    def note(self, name, entry):
        with (self._folder / name).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    async def serve(self, socket):
        # A short backlog, as many small servers have.
        async with await asyncio.start_unix_server(self._talk, socket, backlog=8) as server:
            await server.serve_forever()

    async def _talk(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                size = head.lower().partition("content-length:")[2].partition("\r")[0]
                body = json.loads(await reader.readexactly(int(size))) if size else {}
                status, answer = await self._answer(head.split(" ", 2)[1], body)
                data = json.dumps(answer).encode()
                start = b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n" % (status, len(data))
                writer.write(start + data)

    async def _answer(self, path, body):
        if path == "/health":
            return 503 if self._dead else 200, {}
        if path == "/v1/models":
            return 200, {"data": [{"id": self._model, "owned_by": "vllm"}]}
        if self._model.endswith("embedder"):
            vector = {"data": [{"embedding": [0.6, 0.8]}], "usage": {"prompt_tokens": 1}}
            return (200, vector) if path == "/v1/embeddings" else (404, {})
        return await self._complete(body) if path.endswith("completions") else (404, {})

    async def _complete(self, body):
        prompt = body["prompt"] if "prompt" in body else body["messages"][-1]["content"]
        if self._notes_calls and prompt != "Hi":
            self.note("calls", body)
        self._hung |= prompt == "hang"
        if prompt == "crash" or (self._folder / "frail").exists():
            self._dead = True
            asyncio.get_running_loop().call_later(0.05, os._exit, 1)
        held = prompt.startswith("hold")
        while not self._dead and (self._hung or (held and not (self._folder / "go").exists())):
            await asyncio.sleep(0.02)
        said = (
            {"text": prompt.upper()}
            if "prompt" in body
            else {"message": {"content": prompt.upper()}}
        )
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        whole = {"choices": [said | {"finish_reason": "stop"}], "usage": usage}
        return _DEAD if self._dead else (200, whole)


async def _main(folder, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--uds", required=True)
    parser.add_argument("--served-model-name")
    given, _ = parser.parse_known_args(words)
    server = _Server(folder, given)
    # Like vLLM's engine, this child does not end with its parent.
    child = subprocess.Popen(
        ["/bin/sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    start = {"words": words, "pids": [os.getpid(), child.pid], "group": os.getpgid(0)}
    variables = {
        name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "VLLM_NO_USAGE_STATS")
    }
    server.note("starts", start | variables | {"socket": given.uds})
    print("(EngineCore pid=2) INFO 01-31 12:00:00 [loader.py:3] Loading weights took 1 seconds")
    while (folder / "slow").exists():
        await asyncio.sleep(0.02)
    if (folder / "broken").exists():
        sys.exit(_NO_MEMORY)
    await server.serve(given.uds)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    asyncio.run(_main(Path(sys.argv[1]), sys.argv[2:]))

"""Gateways and job runners as threads of the test's process, and what their tests share."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import httpx
import openai
from msgspec import structs

from blockq.producer.gateway.server import run_gateway
from blockq.producer.runner.service import run_jobs
from blockq.protocol.chat import tool_call
from blockq.protocol.result import Piece
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import QueueSettings
from blockq.settings.runner import JobsSettings
from blockq.worker.engine.contract import Finished, Streamed
from blockq.worker.engine.echo import EchoEngine
from tests.support.servers import eventually, free_port

CHAT = "/v1/chat/completions"


class Gateway:
    def __init__(self, port, stack, stop):
        self.port, self.url, self.stop = port, f"http://127.0.0.1:{port}", stop
        self._stack = stack
        self.http = stack.enter_context(httpx.Client(base_url=self.url, timeout=60, verify=False))

    def api(self, key="unused"):
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60)
        return self._stack.enter_context(client)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Services(ExitStack):
    def __init__(self, url, queue):
        super().__init__()
        self._queue = QueueSettings(redis=url, queue=queue)
        self._pool = self.enter_context(ThreadPoolExecutor(8))
        self._running = []
        self.callback(self._stop_all)

    def gateway(self, **settings):
        port = free_port()
        future, stop = self._start(run_gateway, GatewaySettings(port=port, **settings))
        gateway = Gateway(port, self, stop)
        eventually(lambda: future.result() if future.done() else gateway.listens())
        return gateway

    def jobs(self, **settings):
        """Returns a function that stops the runner."""
        return self._start(run_jobs, JobsSettings(**settings))[1]

    def _start(self, run, settings):
        stop = threading.Event()
        future = self._pool.submit(run, self._queue, settings, stop)
        self._running.append((stop, future))

        def stopper():
            stop.set()
            future.result()

        return future, stopper

    def _stop_all(self):
        # The test is over, so do not wait out the second that the read of webhooks blocks for.
        with patch("blockq.producer.runner.service._EXIT_SECONDS", 0.1):
            for stop, _ in self._running:
                stop.set()
            for _, future in self._running:
                future.result()


class GatedEngine(EchoEngine):
    """Stops each request at the word `hold`, until `open` is set."""

    def __init__(self):
        super().__init__(EngineSettings(model=ECHO_MODEL, max_sequences=10_000))
        self.info = replace(self.info, aliases=("any",))
        self.open = threading.Event()
        self.seen = []
        self._aside = 0

    def prepare(self, task):
        self.seen.append(task.request)
        return super().prepare(task)

    def holding(self):
        return len(self._running) + self._aside

    def step(self):
        held = {key: echo for key, echo in self._running.items() if self._holds(echo)}
        self._aside = len(held)
        for key in held:
            del self._running[key]
        arriving = []  # they wait a step, or `super` would finish them unseen
        while echo := self._line.pop():
            arriving.append(echo)
        events = super().step()
        self._running |= held | {echo.task.key: echo for echo in arriving}
        self._aside = 0
        if not events:
            time.sleep(0.01)
        return events

    def _holds(self, echo):
        ahead = echo.words[echo.sent[0] :][:1] if echo.task.request.stream else echo.words
        return not self.open.is_set() and "hold" in map(str.strip, ahead)


class CallingEngine(GatedEngine):
    """Given tools, it thinks aloud, repeats the prompt, and then calls each tool once."""

    THOUGHTS = ("Let me", " see.")

    def __init__(self):
        super().__init__()
        self._calls, self._thinking = {}, set()

    def prepare(self, task):
        echo = super().prepare(replace(task, request=structs.replace(task.request, tools=None)))
        self.seen[-1] = task.request
        if names := [tool["function"]["name"] for tool in task.request.tools or ()]:
            self._calls[task.key] = [tool_call(f"call_{n}", n, {"city": "Köln"}) for n in names]
            self._thinking.add(task.key)
        return echo

    def step(self):
        events = []
        for event in super().step():
            if isinstance(event, Streamed) and event.key in self._thinking:
                self._thinking.remove(event.key)
                events += [Streamed(event.key, Piece("", reasoning=t)) for t in self.THOUGHTS]
            elif isinstance(event, Finished) and (calls := self._calls.get(event.key)):
                thoughts = {"reasoning": "".join(self.THOUGHTS), "reasoning_tokens": 2}
                event.choices[0] |= {"tool_calls": calls, "finish_reason": "tool_calls", **thoughts}
            events.append(event)
        return events


def user(text):
    return [{"role": "user", "content": text}]


def row(custom_id, text, **body):
    body = {"model": "any", "messages": user(text), **body}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def jsonl(rows):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in rows).encode()


def start_batch(api, rows, window="24h", endpoint=CHAT, **options):
    content = rows if isinstance(rows, bytes) else jsonl(rows)
    file = api.files.create(file=("rows.jsonl", content), purpose="batch")
    return api.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
    )


def await_batch(api, batch, condition=None):
    def look():
        found = api.batches.retrieve(batch.id)
        ended = found.status in ("completed", "failed", "expired", "cancelled")
        return found if (condition(found) if condition else ended) else None

    return eventually(look)


def lines(api, file_id):
    content = api.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in content.splitlines()]


def answers(api, batch):
    return [
        (line["custom_id"], line["response"]["body"]["choices"][0]["message"]["content"])
        for line in lines(api, batch.output_file_id)
    ]

"""The roles that a kept job needs, as threads, and what tests ask of them."""

import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from blockq.producer.runner.service import run_jobs
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.images import text_of
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.settings.queue import QueueSettings
from blockq.settings.runner import JobsSettings
from blockq.worker.engine.echo import EchoEngine
from tests.support.servers import eventually


class WatchedEcho(EchoEngine):
    """It counts how often each prompt has `ended`, and ends no more than it is `allowed` to."""

    def __init__(self):
        super().__init__(EngineSettings(model=ECHO_MODEL, max_sequences=8))
        self.ended, self.allowed, self.refuses = Counter(), math.inf, "bad"
        self.requests = []

    def prepare(self, task):
        self.requests.append(task.request)
        if self.refuses in (prompt := _prompt(task.request)):
            self.ended[prompt] += 1
            raise InvalidRequest("it is refused")
        return super().prepare(task)

    def step(self):
        if self.ended.total() >= self.allowed:
            time.sleep(0.01)
            return []
        return super().step()

    def _finish(self, echo):
        self.ended[_prompt(echo.task.request)] += 1
        return super()._finish(echo)


def _prompt(request):
    return text_of(request.messages[-1]) if request.messages else request.prompt or ""


class Runners:
    def __init__(self, url, queue):
        self._queue, self._pool = QueueSettings(redis=url, queue=queue), ThreadPoolExecutor(8)
        self._running = []

    def start(self, store=None, **settings):
        """Returns the function that stops it."""
        settings, stop = JobsSettings(job_store=store and str(store), **settings), threading.Event()
        future = self._pool.submit(run_jobs, self._queue, settings, stop)
        self._running.append((stop, future))
        return lambda: (stop.set(), future.result())

    def close(self):
        for stop, _ in self._running:
            stop.set()
        for _, future in self._running:
            future.result()


def prompts(count, text="row"):
    return [{"prompt": f"{text} {number}"} for number in range(count)]


def answers(job, **options):
    return [row["answer"] for row in job.table(timeout=60, **options)]


def texts(rows):
    return [row["prompt"] for row in rows]


def await_why(job, words):
    """Returns its status."""
    eventually(lambda: words in (job.status().why or ""))
    return job.status()


def kept_keys(link):
    """Those of single jobs, and of requests."""
    found = [key.decode() for key in link.call("KEYS", f"{link.keys.prefix}*")]
    kinds = ("kept:ledger", "kept:staged", "kept:open", "kept:holder", "out:", "records")
    return [key for key in found if key.removeprefix(link.keys.prefix).startswith(kinds)]

"""Aggregators and workers as threads of the test's own process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from blockq.aggregator.service import run_aggregator
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.settings.queue import AggregatorSettings, WorkerSettings
from blockq.store.link import Link
from blockq.store.queue.models import add_model
from blockq.store.queue.roster import live_aggregators, live_workers
from blockq.worker.engine.factory import build_engine
from blockq.worker.service import Worker
from tests.support.servers import eventually


class Roles:
    """Each method returns once the role is at work, with a function that stops it."""

    def __init__(self, url, queue):
        self.url, self.queue = url, queue
        self._link = Link(url, queue)
        self._pool = ThreadPoolExecutor(16)
        self._stoppers = []

    def aggregator(self, **settings):
        link = Link(self.url, self.queue)
        return self._start(live_aggregators, run_aggregator, link, AggregatorSettings(**settings))

    def worker(self, engine=None, lease_seconds=60.0, replace_model=False, **engine_settings):
        """With the echo engine, unless an engine or a model is given."""
        settings = EngineSettings(**{"model": ECHO_MODEL, **engine_settings})
        worker = Worker(
            Link(self.url, self.queue),
            engine or build_engine(settings),
            WorkerSettings(lease_seconds=lease_seconds, replace_model=replace_model),
            static=settings.batching == "static",
        )
        return self._start(live_workers, worker.run)

    def extra_worker(self, name, kinds=("generate",), engine=None):
        """An echo engine under that name, beside the first model. Returns it, and its stopper."""
        engine = engine or build_engine(EngineSettings(model=ECHO_MODEL))
        engine.info = replace(engine.info, model=name, identity=name, kinds=kinds)
        link, partition = Link(self.url, self.queue), add_model(self._link, name)
        worker = Worker(link, engine, WorkerSettings(lease_seconds=60.0), partition=partition)
        return engine, self._start(live_workers, worker.run)

    def close(self):
        for stop, _ in self._stoppers:
            stop.set()
        for _, future in self._stoppers:
            future.result()

    def _start(self, live, run, *args):
        before, stop = len(live(self._link)), threading.Event()
        future = self._pool.submit(run, *args, stop)
        eventually(lambda: future.result() if future.done() else len(live(self._link)) > before)
        self._stoppers.append((stop, future))

        def stopper():
            stop.set()
            future.result()

        return stopper

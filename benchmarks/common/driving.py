"""Drives an engine in this process, with no queue in front of it."""

import itertools
import sys

from blockq.worker.engine.contract import Failed, Finished, Task

_KEYS = itertools.count()


def prepare(engine, requests):
    """A worker does this on other threads, while the engine runs."""
    return [engine.prepare(Task(next(_KEYS), request)) for request in requests]


def step(engine):
    """Returns the requests that have finished."""
    events = engine.step()
    for event in events:
        if isinstance(event, Failed):
            sys.exit(f"a request failed: {event.error}")
    return [event for event in events if isinstance(event, Finished)]


def drain(engine, *blocks):
    """Runs blocks of prepared tasks. They come back in the order in which they were prepared."""
    for block in blocks:
        engine.add(block)
    finished = []
    while engine.busy():
        finished += step(engine)
    return sorted(finished, key=lambda event: event.key)

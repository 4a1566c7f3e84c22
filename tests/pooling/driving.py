"""Runs requests through an engine, with no queue."""

from blockq.protocol.request import parse_request
from blockq.worker.engine.contract import Task


def add(engine, requests):
    engine.add(
        [engine.prepare(Task(key, parse_request(each))) for key, each in enumerate(requests)]
    )


def drain(engine):
    events = []
    while engine.busy():
        events += engine.step()
    return events


def outcomes(engine, *requests):
    add(engine, requests)
    return sorted(drain(engine), key=lambda event: event.key)

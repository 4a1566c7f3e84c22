"""A request that is slow to prepare holds up no other."""

import threading

import pytest

from blockq.protocol.request import Request
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import Task
from blockq.worker.engine.echo import EchoEngine


class SlowEngine(EchoEngine):
    def __init__(self):
        super().__init__(EngineSettings())
        self.began, self.may_end = threading.Event(), threading.Event()

    def prepare(self, task):
        if task.request.id == "slow":
            self.began.set()
            self.may_end.wait(60)
        return super().prepare(Task(task.key, Request(prompt="a")))


@pytest.mark.parametrize(
    "heavy",
    [
        {"prompt": "a", "json_schema": {"enum": ["a"]}},
        {"prompt": "a", "labels": [f"label {at}" for at in range(1024)]},
        {"messages": [{"role": "user", "content": "word " * 20_000}]},
    ],
    ids=["schema", "labels", "text"],
)
def test_its_own_block_and_later_ones_overtake_it(client, roles, heavy):
    engine = SlowEngine()
    slow, beside = client.submit(id="slow", **heavy), client.submit(**heavy)
    roles.aggregator()
    roles.worker(engine)
    try:
        assert engine.began.wait(30)
        later = [client.submit("b", priority=name) for name in ("normal", "interactive")]
        assert {each.result(timeout=30).status for each in (beside, *later)} == {"done"}
    finally:
        engine.may_end.set()
    assert slow.result(timeout=30).status == "done"

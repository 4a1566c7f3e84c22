"""An echo engine that shows which rows ran."""

import dataclasses

import msgspec
import pytest

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.echo import EchoEngine


def prompt_of(request):
    return request.messages[-1]["content"] if request.messages else request.prompt


class Counting(EchoEngine):
    """Notes each request and prompt that it is given, and holds back `slow` until told."""

    def __init__(self):
        super().__init__(EngineSettings())
        self.requests, self.prompts, self.held, self.holding = [], [], [], False

    def add(self, block):
        self.prompts += [prompt_of(echo.task.request) for echo in block]
        slow = [echo for echo in block if self.holding and echo.task.request.prompt == "slow"]
        self.held += slow
        super().add([echo for echo in block if echo not in slow])

    def prepare(self, task):
        """An echo of the prompt stands for an answer that follows the schema."""
        self.requests.append(task.request)
        request = msgspec.structs.replace(task.request, json_schema=None)
        return super().prepare(dataclasses.replace(task, request=request))

    def busy(self):
        if self.held and not self.holding:
            super().add([self.held.pop()])
        return super().busy()


@pytest.fixture
def engine(roles):
    engine = Counting()
    roles.aggregator()
    roles.worker(engine)
    return engine

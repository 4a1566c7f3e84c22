import dataclasses

import msgspec
import pytest

from blockq.protocol.result import Choice
from blockq.worker.engine.contract import Finished
from tests.cli.conftest import blockq as blockq
from tests.cli.conftest import command as command
from tests.cli.conftest import on_queue as on_queue
from tests.cli.conftest import own_surroundings as own_surroundings
from tests.files.counting import Counting, prompt_of


class Scripted(Counting):
    """`answer(prompt, request)` gives the text, a list of variants, or None for an echo."""

    def __init__(self):
        super().__init__()
        self.answer = lambda prompt, request: None

    def prepare(self, task):
        plain = msgspec.structs.replace(task.request, labels=None)
        return super().prepare(dataclasses.replace(task, request=plain))

    def _finish(self, echo):
        event, request = super()._finish(echo), echo.task.request
        texts = self.answer(prompt_of(request), request) if isinstance(event, Finished) else None
        if texts is None:
            return event
        texts = [texts] * request.n if isinstance(texts, str) else texts
        choices = [
            Choice(**each | {"text": t}) for each, t in zip(event.choices, texts, strict=True)
        ]
        return dataclasses.replace(event, choices=choices)

    def asked(self):
        """The prompts since the last call, sorted."""
        prompts, self.prompts = sorted(self.prompts), []
        return prompts


@pytest.fixture
def engine(roles):
    engine = Scripted()
    roles.aggregator(window_ms=1)
    roles.worker(engine)
    return engine

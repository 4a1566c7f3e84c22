"""Takes rows through their steps without the job's own answers.

A later step's prompt, and whether it is asked at all, depend on earlier answers. So a few rows run
for real, and their answers then stand in for those of all the others.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from msgspec.structs import replace

from blockq.producer.job.steps.stepper import RowState, Stepper
from blockq.producer.job.table.backend import RunBackend
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.resume import Ledger
from blockq.producer.job.table.tally import Tally
from blockq.producer.sdk.client import Client
from blockq.producer.tables.prompts.rows import Row, Rows
from blockq.producer.tables.unusable import UNUSABLE
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.protocol.result import Result, error_result, refusal_result

NOT_SAMPLED = {"id": None, "webhook": None, "timeout": None, "stream": None, "ttl": 600}
_PILOT_ROWS = 32
_UNKNOWN = error_result("", Code.CANCELLED, "no model has been asked")

_Spot = tuple[int, int]  # a row's number, and a step


class Rehearsal:
    def __init__(self, rows: Rows, backend: RunBackend) -> None:
        self.rows, self._backend = rows, backend
        self.piloted_rows, self.pilot_seconds = 0, 0.0
        self._answers: dict[_Spot, list[Result]] = defaultdict(list)

    @property
    def needs_answers(self) -> bool:
        """Whether they decide what else is asked."""
        rows = self.rows
        return any(e.needs for e in rows.links) or any(s.most_tries > 1 for s in rows.recipe.steps)

    def pilot(self, client: Client) -> None:
        """Run a few rows through all their steps and tries."""
        count = self.rows.count
        chosen = set(random.Random(0).sample(range(count), min(_PILOT_ROWS, count)))
        with self._stepper() as stepper:
            states = [stepper.begin(row) for at, row in enumerate(self.rows) if at in chosen]
            self.piloted_rows, began = len(states), time.monotonic()
            while asked := [(state, each) for state in states for each in state.take_unsent()]:
                results = list(client.map([e.request.fields() | NOT_SAMPLED for _, e in asked]))
                for (state, outgoing), result in zip(asked, results, strict=True):
                    if result.status == "done":
                        self._answers[state.row.number, state.open[outgoing.id].step].append(result)
                    stepper.land(state, replace(result, id=outgoing.id))
            self.pilot_seconds = time.monotonic() - began

    def walk(self, ask: Callable[[Row, int, Request], None]) -> Iterator[tuple[Row, Result | None]]:
        """Each row, with a failure that is none of the model's making.

        `ask` gets each request with its step, and raises InvalidRequest for one that would fail.
        """
        piloted = sorted({number for number, _ in self._answers})
        with self._stepper() as stepper:
            for row in self.rows:
                like = row.number
                if piloted and like not in piloted:
                    like = piloted[like % len(piloted)]
                self._finish(stepper, state := stepper.begin(row), like, ask)
                answers = (each for line in stepper.lines(state) for each in line.answers)
                failures = (e.result for e in answers if e and e.result.status != "done")
                expected = (*UNUSABLE, _UNKNOWN.error_code)
                yield row, next((e for e in failures if e.error_code not in expected), None)

    def _finish(
        self, stepper: Stepper, state: RowState, like: int, ask: Callable[[Row, int, Request], None]
    ) -> None:
        turns: dict[int, int] = defaultdict(int)
        while state.unsent:
            outgoing = state.unsent.pop(0)
            step = state.open[outgoing.id].step
            answers = self._answers.get((like, step)) or self._of_any_row(step)
            result = answers[turns[step] % len(answers)]
            turns[step] += 1
            try:
                ask(state.row, step, outgoing.request)
            except InvalidRequest as error:
                result = refusal_result("", error)
            stepper.land(state, replace(result, id=outgoing.id))

    def _of_any_row(self, step: int) -> list[Result]:
        return next((each for (_, at), each in self._answers.items() if at == step), [_UNKNOWN])

    @contextmanager
    def _stepper(self) -> Iterator[Stepper]:
        with closing(Journal(None)) as journal, journal.explained():
            ledger, tally = Ledger(journal, self._backend), Tally.of(self.rows)
            yield Stepper(self.rows, ledger, tally, replay=True)

"""A row as a small state machine: its next requests follow from its answers so far."""

from functools import partial
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from blockq.producer.job.sorting.likeness import shared_bytes, start_of
from blockq.producer.job.steps.branches import Answers, Branches, Path, Spot
from blockq.producer.job.steps.places import item_places
from blockq.producer.job.table.journal import Stored
from blockq.producer.job.table.resume import Asked, Ledger
from blockq.producer.job.table.tally import Tally
from blockq.producer.sdk.sender import Outgoing
from blockq.producer.tables.checks import Check
from blockq.producer.tables.prompts.rows import Answer, Line, Row, Rows
from blockq.producer.tables.tries import Tries
from blockq.producer.tables.write.layout import parsed_answer
from blockq.protocol.errors import shown
from blockq.protocol.request import Request
from blockq.protocol.result import Result, error_result


class Question(msgspec.Struct):
    """One step of one row, while it is being asked."""

    step: int
    path: Path
    key: str  # in the journal
    request: Request
    first_id: str
    tries: Tries | None = None  # once it has a result
    shared: float | None = None  # the part of its prompt that the step before had too


class RowState(msgspec.Struct):
    row: Row
    places: dict[int, str] = {}  # for each later step, what tells this row from its equals
    answers: Answers = {}
    items: dict[Spot, list[str]] = {}  # for each exploded answer, what tells its items apart
    open: dict[str, Question] = {}  # by the id of its request
    unsent: list[Outgoing] = []
    sent: bool = False
    recalled: bool = False

    def take_unsent(self) -> list[Outgoing]:
        unsent, self.unsent = self.unsent, []
        return unsent

    def flat(self) -> tuple[Any, ...]:
        """As plain values. Those pickle in a fifth of the time, with no class to look up."""
        row, own = self.row, self.row.request
        questions = [
            (id, astuple(replace(each, request=None) if each.request is own else each))
            for id, each in self.open.items()
        ]
        rest = astuple(replace(self, row=None, open=None))
        return rest, astuple(replace(row, request=None)), own and own.fields(), questions

    @classmethod
    def of_flat(cls, flat: tuple[Any, ...]) -> "RowState":
        rest, row, fields, questions = flat
        state, own = cls(*rest), fields and Request(**fields)
        state.row, state.open = Row(*row), {}
        state.row.request = own
        for id, values in questions:
            state.open[id] = question = Question(*values)
            question.request = question.request or own
        return state


class Stepper:
    """`begin` each row in the input's order, send what is `unsent`, and `land` each result.

    A row with no `open` question has its `lines`. In a `replay`, no failure is tried again.
    """

    def __init__(self, rows: Rows, ledger: Ledger, tally: Tally, replay: bool = False) -> None:
        self._rows, self._ledger, self._tally = rows, ledger, tally
        self._steps, self._replay = rows.recipe.steps, replay
        self._checks = [Check(step.check, step.model_class) for step in self._steps]
        self.branches = Branches(rows)
        waits = enumerate(self.branches.waits)
        self._later = {at: self._made_of(at) for at, others in waits if others}

    def begin(self, row: Row) -> RowState:
        state = RowState(row)
        for step, columns in self._later.items():
            state.places[step] = self._ledger.places.of(row, self._steps[step].column, columns)
        for step in self.branches.roots:
            self._start(state, step, {})
        return state

    def land(self, state: RowState, made: Result) -> None:
        question = state.open.pop(made.id)
        result = self._judge(state, question, made)
        if not self._replay:
            self._ledger.note(question.key, question.request, result)
            self._tally.prompt_tokens += made.prompt_tokens
            self._tally.completion_tokens += made.completion_tokens
        if self._has_ended(question, result):
            self._end(state, question, result)
        else:
            self._send(state, question)

    def lines(self, state: RowState) -> list[Line]:
        lines = self.branches.lines(state.row, state.answers)
        self._tally.count(self._rows, lines, state.sent, state.recalled)
        return lines

    def _start(self, state: RowState, step: int, path: Path, after: Request | None = None) -> None:
        row, links = state.row, self._rows.links[step]
        values: dict[str, Any] = {}
        state.answers[self.branches.spot(step, path)] = []
        if links.needs:
            needed = {at: self.branches.answer(state.answers, at, path) for at in links.needs}
            for at, answer in needed.items():
                if answer and answer.result.status != "done":
                    return self._settle(state, step, path, [self._failed_with(at, answer)], after)
            if None in needed.values():
                return self._settle(state, step, path, [], after)
            values = {name: _value(needed[at], of) for name, (at, of) in links.answers.items()}
        request = self._rows.ask(row, step, values)
        if not isinstance(request, Request):
            return self._settle(state, step, path, [Answer(request)] if request else [], after)
        asked = Asked(request, row.id if row.named else "", row.overruled_model)
        found = self._ledger.look_up(asked, self._place_in(state, step, path))
        question = Question(step, path, found.key, found.request, found.request_id)
        if found.earlier and (result := self._recall(state, question, found.earlier)):
            state.recalled = True
            self._tally.steps[step].resumed += 1
            return self._end(state, question, result)
        if after:
            question.shared = _shared(found.request, after, row.request)
        return self._send(state, question)

    def _recall(self, state: RowState, question: Question, earlier: list[Stored]) -> Result | None:
        """The result with which it has ended, unless it is to be asked again."""
        newest, results = earlier[-1], []
        # Variants add up from try to try. Of single answers, the newest is the likeliest to pass.
        for stored in earlier if question.request.n > 1 else reversed(earlier):
            results.append(self._judge(state, question, stored.result))
            if question.tries and question.tries.is_enough(question.request):
                return results[-1]
        result = results[-1 if question.request.n > 1 else 0]
        if not self._has_ended(question, result):
            return None
        assert question.tries
        voted = self._steps[question.step].vote and question.tries.passed and result.choices
        return result if newest.final or self._replay or voted else None

    def _judge(self, state: RowState, question: Question, result: Result) -> Result:
        question.tries, at = question.tries or Tries(), question.step
        row = partial(self._whole_row, state, at, question.path)
        return question.tries.judge(
            self._steps[at], self._checks[at], question.request, result, row
        )

    def _has_ended(self, question: Question, last: Result) -> bool:
        assert question.tries
        return question.tries.have_ended(self._steps[question.step], question.request, last)

    def _send(self, state: RowState, question: Question) -> None:
        request, request_id, tries = question.request, question.first_id, question.tries
        if tries and tries.rejections:
            request = tries.next_request(request, question.key)
            request_id = f"{request_id}-{tries.rejections}"
            self._tally.steps[question.step].retried += 1
        outgoing = self._ledger.outgoing(request, request_id)
        if isinstance(outgoing, Result):
            self._settle(state, question.step, question.path, [Answer(outgoing)], request)
        else:
            state.open[request_id], state.sent = question, True
            state.unsent.append(outgoing)

    def _end(self, state: RowState, question: Question, result: Result) -> None:
        assert question.tries
        answers = question.tries.answers(self._steps[question.step], question.request, result)
        self._settle(state, question.step, question.path, answers, question.request)

    def _settle(
        self,
        state: RowState,
        step: int,
        path: Path,
        answers: list[Answer | None],
        request: Request | None,
    ) -> None:
        """With no `answers` it is skipped. `request` is the one whose KV the next steps may use."""
        spot, tally = self.branches.spot(step, path), self._tally.steps[step]
        if not answers:
            tally.skipped, answers = tally.skipped + 1, [None]
        elif [each for each in answers if each and each.result.status != "done"]:
            tally.failed += 1
        else:
            tally.done += 1
        state.answers[spot] = answers
        if self._steps[step].explode:
            state.items[spot] = item_places(answers)
        for later, its_path in (
            self.branches.ready(state.answers, step, path) if self._later else ()
        ):
            if self.branches.spot(later, its_path) not in state.answers:
                self._start(state, later, its_path, request)

    def _failed_with(self, step: int, cause: Answer) -> Answer:
        failure, column = cause.result, shown(self._steps[step].column)
        error = (
            f"it needs {column}, which failed: {failure.error}" if cause.asked else failure.error
        )
        return Answer(error_result(failure.id, failure.error_code or "", error or ""), asked=False)

    def _whole_row(self, state: RowState, step: int, path: Path) -> dict[str, Any]:
        """For a function that checks: the row's columns, and its earlier answers."""
        row, whole_row = state.row, self._rows.recipe.whole_row
        values = dict(whole_row(row.number) if whole_row else row.columns)
        for name, (at, field) in self._rows.outputs.columns.items():
            if at in self.branches.waits[step]:
                values[name] = _value(self.branches.answer(state.answers, at, path), field)
        return values

    def _made_of(self, step: int) -> list[str]:
        """The input's columns in its prompt, or else in those of the steps that it needs."""
        links = self._rows.links
        before = {name for at in self.branches.ancestors[step] for name in links[at].columns}
        return sorted(links[step].columns or before)

    def _place_in(self, state: RowState, step: int, path: Path) -> str:
        if not (forks := self.branches.forks[step]):
            return state.places.get(step, "")
        items = [state.items[self.branches.spot(fork, path)][path[fork]] for fork in forks]
        return "/".join([state.places.get(step, ""), *items])


def _value(answer: Answer | None, field: str | None) -> Any:
    """As its column has it."""
    if answer is None or answer.result.status != "done":
        return None
    result = answer.result
    if field is not None:
        return parsed_answer(result).get(field)
    return result.text or (result.score if result.score is not None else result.embedding or "")


def _shared(request: Request, *earlier: Request | None) -> float:
    start = start_of(request)
    most = max(shared_bytes(start, start_of(each)) for each in earlier if each)
    return most / max(len(start), 1)

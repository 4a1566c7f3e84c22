"""The counts of a run, for its progress and its summary."""

from dataclasses import dataclass, field

from blockq.producer.job.table.answers import AnswerCounts
from blockq.producer.tables.prompts.rows import Finished, Rows
from blockq.producer.tables.unusable import is_cut_off
from blockq.producer.tables.write.layout import first_failure
from blockq.store.jobs.record import MOST_FAILURES, RowFailure


@dataclass(slots=True)
class StepTally:
    """After a step that explodes, the next counts once for each row that it made."""

    column: str
    answers: AnswerCounts
    done: int = 0
    failed: int = 0
    skipped: int = 0
    resumed: int = 0  # of the done and the failed, those that an earlier run had finished
    retried: int = 0  # further tries, in this run


@dataclass(slots=True)
class Tally:
    """It counts the rows of the input. One has failed if any of its steps has."""

    finished: int = 0
    failed: int = 0
    refused: int = 0  # of the failed, those that no model was asked about
    resumed: int = 0  # of the finished, those that an earlier run had answered
    lines: int = 0  # of the output
    answers: int = 0  # in those lines, failed or not
    cut_off: int = 0  # plain text, by `max_tokens`
    truncated: int = 0  # texts that were cut to fit a model that pools
    prompt_tokens: int = 0  # in this run
    completion_tokens: int = 0
    started_at: float | None = None  # once the model was ready
    first_failure: str = ""  # in full, which the list's are not
    first_failures: list[RowFailure] = field(default_factory=list)
    steps: list[StepTally] = field(default_factory=list)

    @classmethod
    def of(cls, rows: Rows) -> "Tally":
        steps = rows.recipe.steps
        counts = (AnswerCounts(step.defaults, step.gold) for step in steps)
        return cls(steps=list(map(StepTally, (step.column or "text" for step in steps), counts)))

    def count(self, rows: Rows, lines: Finished, sent: bool, recalled: bool) -> None:
        """One row of the input. It was `sent` to a model, or `recalled` from the journal."""
        failure = None
        for row, answers in lines:
            failure = failure or first_failure(rows, answers)
            for at, answer in enumerate(answers):
                if answer and not answer.repeated:
                    result, self.answers = answer.result, self.answers + 1
                    self.steps[at].answers.add(result, rows.gold(row, at))
                    self.truncated += bool(result.truncated)
                    if result.status == "done" and is_cut_off(result):
                        self.cut_off += bool(result.text or result.completion_tokens)
        self.finished, self.lines = self.finished + 1, self.lines + len(lines)
        self.resumed += recalled and not sent
        if failure:
            self.failed += 1
            self.refused += not (sent or recalled)
            place = lines[0].row.place
            self.first_failure = self.first_failure or f"{place}: {failure.error}"
            if len(self.first_failures) < MOST_FAILURES:
                self.first_failures.append(RowFailure.of(place, failure.error_code, failure.error))

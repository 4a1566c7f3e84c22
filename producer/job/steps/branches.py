"""Which steps wait for which, and the answers of one row, which branch where a step explodes."""

from collections.abc import Sequence

from blockq.producer.tables.prompts.rows import Answer, Line, Row, Rows

Path = dict[int, int]  # for each exploded step, which of its items
Spot = tuple[int, ...]  # a step, and then its items of the exploded steps that it depends on
# One answer for each item, or None for a skipped step. The list is empty while the step runs.
Answers = dict[Spot, list[Answer | None]]


class Branches:
    """A step runs once for each item of the exploded steps that it depends on."""

    def __init__(self, rows: Rows) -> None:
        steps = rows.recipe.steps
        self._exploded = [at for at, step in enumerate(steps) if step.explode]
        self.forks: list[list[int]] = []  # the exploded steps that each depends on
        self.ancestors: list[set[int]] = []
        self.waits: list[list[int]] = []  # the steps that must have ended before each starts
        for at, links in enumerate(rows.links):
            self.ancestors.append(set(links.needs).union(*(self.ancestors[n] for n in links.needs)))
            self.forks.append([each for each in self._exploded if each in self.ancestors[at]])
            # A function may read any earlier answer that its row has only one of.
            seen = [each for each in range(at) if self._has_one(each, at)]
            self.waits.append(seen if callable(steps[at].check) else links.needs)
        every = range(len(steps))
        self.roots = [at for at in every if not self.waits[at]]
        self._next = [[later for later in every if at in self.waits[later]] for at in every]

    def spot(self, step: int, path: Path) -> Spot:
        forks = self.forks[step]
        return (step, *map(path.__getitem__, forks)) if forks else (step,)

    def answer(self, answers: Answers, step: int, path: Path) -> Answer | None:
        return answers[self.spot(step, path)][path.get(step, 0)]

    def ready(self, answers: Answers, ended: int, path: Path) -> list[tuple[int, Path]]:
        """The steps that can start now that this one has ended."""
        return [
            (step, each)
            for step in self._next[ended]
            for each in self._paths(answers, self.forks[step], path)
            if all(answers.get(self.spot(other, each)) for other in self.waits[step])
        ]

    def lines(self, row: Row, answers: Answers) -> list[Line]:
        """Once every step has ended."""
        steps = range(len(self.forks))
        if not self._exploded:
            return [Line(row, [answers[step,][0] for step in steps])]
        lines, shown = [], set[tuple[Spot, int]]()
        for path in self._paths(answers, self._exploded, {}):
            own: list[Answer | None] = []
            for step in steps:
                answer, place = self.answer(answers, step, path), self.spot(step, path)
                repeated = answer and (place, path.get(step, 0)) in shown
                own.append(answer._replace(repeated=True) if answer and repeated else answer)
                shown.add((place, path.get(step, 0)))
            lines.append(Line(row, own))
        return lines

    def _has_one(self, earlier: int, step: int) -> bool:
        forks = {*self.forks[earlier], *{earlier}.intersection(self._exploded)}
        return forks.issubset(self.forks[step])

    def _paths(self, answers: Answers, forks: Sequence[int], fixed: Path) -> list[Path]:
        paths: list[Path] = [{}]
        for fork in forks:
            longer = []
            for path in paths:
                count = len(answers.get(self.spot(fork, path), ()))
                items = [fixed[fork]] if fork in fixed and count else range(count)
                longer += [path | {fork: item} for item in items]
            paths = longer
        return paths

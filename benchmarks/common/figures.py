"""Measured figures, and the report that keeps them."""

import json
import sys
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from blockq.bench.report import table


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    basis: str  # the measurements that it is made from
    failed: bool = False  # only a check of correctness can fail, and never a time

    @classmethod
    def ratio(cls, what, first, second, unit="s"):
        return cls(what, first / second, f"{first:.2f} {unit} / {second:.2f} {unit}")

    @classmethod
    def mean_ratio(cls, what, times):
        """The geometric mean over workloads. `times` has two times for each, by its name."""
        ratios = [cls.ratio(name, *pair) for name, pair in times.items()]
        basis = ", ".join(f"`{ratio.what}` {ratio.basis}" for ratio in ratios)
        return cls(what, geometric_mean(ratio.value for ratio in ratios), basis)


class Report:
    """Saves each figure at once, beside those that earlier runs with the same `setup` left."""

    def __init__(self, path, setup):
        self._path, self._setup, self._figures = path, setup, []
        before = json.loads(path.read_text()) if path.exists() else {}
        kept = before["figures"] if before.get("setup") == setup else []
        self._saved = {figure["what"]: figure for figure in kept}

    def add(self, figure):
        print(f"{figure.what}: {_shown(figure)} ({figure.basis})", file=sys.stderr)
        self._figures.append(figure)
        self._saved[figure.what] = asdict(figure)
        self._save()

    def forget(self, what):
        """A figure of an earlier run that does not hold any more."""
        if self._saved.pop(what, None):
            self._save()

    def _save(self):
        save_json(self._path, {"setup": self._setup, "figures": list(self._saved.values())})

    def end(self):
        """Prints the figures of this run, and exits with 1 if a check failed."""
        rows = [[figure.what, _shown(figure), figure.basis] for figure in self._figures]
        print_table(self._setup, ["figure", "measured", "from"], rows)
        sys.exit(any(figure.failed for figure in self._figures))


def _shown(figure):
    return f"{figure.value:.3g}" + ", FAILED" * figure.failed


def print_table(heading, header, rows):
    print(f"{heading}\n\n{table(header, rows)}\n")


def save_json(path, content):
    """All or nothing, as a long run may be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)

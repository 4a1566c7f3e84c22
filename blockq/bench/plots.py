"""A report as bar charts."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from blockq.bench.report import LATENCIES

_RATES = {"requests_per_second": "requests / s", "output_tokens_per_second": "output tokens / s"}


def save_plots(report: Mapping[str, Any], folder: Path) -> None:
    workloads = report["workloads"]
    with rc_context({"text.parse_math": False}):  # a file's name may hold a dollar sign
        throughput = Figure(figsize=(11, 4), layout="constrained")
        for at, (key, label) in enumerate(_RATES.items(), 1):
            _bars(throughput.add_subplot(1, 2, at, ylabel=label), workloads, itemgetter(key))
        _save(throughput, report["model"], folder / "throughput.png")

        latency = Figure(figsize=(14, 7), layout="constrained")
        panels = [(key, statistic) for statistic in ("p50", "p99") for key in LATENCIES]
        for at, (key, statistic) in enumerate(panels, 1):
            axes = latency.add_subplot(2, 3, at, ylabel=f"{LATENCIES[key]}, {statistic} (ms)")
            _bars(axes, workloads, _latency(key, statistic))
        _save(latency, report["model"], folder / "latency.png")


def _latency(key: str, statistic: str) -> Callable[[Any], float]:
    return lambda figures: figures[key][statistic] if figures[key] else 0.0


def _bars(axes: Axes, workloads: Mapping[str, Any], value: Callable[[Any], float]) -> None:
    each = [workload["engines"] for workload in workloads.values()]
    engines = dict.fromkeys(engine for played in each for engine in played)
    width = 0.8 / len(engines)
    for at, engine in enumerate(engines):
        places = [group - 0.4 + (at + 0.5) * width for group in range(len(workloads))]
        heights = [value(played[engine]) if engine in played else 0 for played in each]
        axes.bar(places, heights, width, label=engine)
    axes.set_xticks(range(len(workloads)), list(workloads))


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)

"""A report as Markdown, which also reads well in a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

OURS = "blockq"
LATENCIES = {
    "first_token_ms": "first token",
    "between_tokens_ms": "between tokens",
    "total_ms": "total",
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
    return "" if value is None else str(value).replace("|", "\\|")


def machine_line(machine: Mapping[str, Any]) -> str:
    return f"{machine['cpu']} ({machine['instructions']}); {_pairs(machine['versions'], ' ')}."


def markdown(report: Mapping[str, Any]) -> str:
    sections = [_heading(report), _throughput(report), _latency(report)]
    if report["speedups"]:
        sections.append(_speedups(report))
    return "\n\n".join([*sections, _settings(report)])


def _heading(report: Mapping[str, Any]) -> str:
    machine, peaks, settings = report["machine"], report["peaks"], report["settings"]
    arrivals = f"at {settings['rate']:g} a second (Poisson)" if settings["rate"] else "all at once"
    lines = [
        f"{report['model']} on {machine['threads']} threads of {machine_line(machine)}",
        f"Requests arrive {arrivals}. Rounds: {settings['rounds']}; the median one counts.",
    ]
    if peaks:
        lines.append(
            f"Peaks: {peaks['flops'] / 1e9:.0f} GFLOP/s of arithmetic for {peaks['dtype']}, "
            f"{peaks['bytes'] / 1e9:.1f} GB/s of reading."
        )
    without: dict[str, list[str]] = {}
    for name, workload in report["workloads"].items():
        if reason := workload["no_limit"]:
            without.setdefault(reason, []).append(name)
    lines += [f"No limit for {', '.join(names)}: {reason}." for reason, names in without.items()]
    return "\n".join(lines)


def _throughput(report: Mapping[str, Any]) -> str:
    names = ("requests_per_second", "prompt_tokens_per_second", "output_tokens_per_second")
    rows = []
    for name, workload in report["workloads"].items():
        limit = workload["limit_seconds"]
        for engine, figures in workload["engines"].items():
            over = limit and figures["seconds"] / limit
            rows.append([name, engine, figures["seconds"], *map(figures.get, names), over])
        if limit:
            rows.append([name, "the limit", limit, None, None, None, None])
    rates = ("requests/s", "prompt tokens/s", "output tokens/s")
    return table(["workload", "engine", "seconds", *rates, "time / limit"], rows)


def _latency(report: Mapping[str, Any]) -> str:
    rows = [
        [name, engine, *(" / ".join(map(_cell, (figures[k] or {}).values())) for k in LATENCIES)]
        for name, workload in report["workloads"].items()
        for engine, figures in workload["engines"].items()
    ]
    return "Milliseconds, as mean / p50 / p99:\n\n" + table(
        ["workload", "engine", *LATENCIES.values()], rows
    )


def _speedups(report: Mapping[str, Any]) -> str:
    rows = [
        [peer, *map(ratios["workloads"].get, report["workloads"]), ratios["geometric_mean"]]
        for peer, ratios in report["speedups"].items()
    ]
    return f"The peer's time over {OURS}'s:\n\n" + table(
        ["peer", *report["workloads"], "geometric mean"], rows
    )


def _settings(report: Mapping[str, Any]) -> str:
    used: dict[str, list[str]] = {}
    for name, workload in report["workloads"].items():
        for engine, figures in workload["engines"].items():
            versions, settings = _pairs(figures["versions"], " "), _pairs(figures["settings"], "=")
            used.setdefault(f"{engine} ({versions}): {settings}", []).append(name)
    return "\n".join(f"- {text}; for {', '.join(names)}" for text, names in used.items())


def _pairs(values: Mapping[str, Any], joint: str) -> str:
    return ", ".join(f"{name}{joint}{value}" for name, value in values.items() if value is not None)

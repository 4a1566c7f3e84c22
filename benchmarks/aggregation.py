"""Does aggregation help? Each kind of batching, with one setting changed at a time."""

import sys
from dataclasses import replace
from statistics import fmean, median

from benchmarks.common.figures import print_table, save_json
from benchmarks.common.harness import aggregator, parse
from blockq.bench.timing import median_run, percentile, time_queue

# The defaults run again at the end: the gap between their two rows is the noise.
SETTINGS = [
    {},
    {"sort": "none"},
    {"window_ms": 1000},
    {"buffer_size": 8},
    {"block_size": 1},
    {},
]
# Padded runs are slow, so they get the settings that say the most.
PADDED_SETTINGS = SETTINGS[:2]
LIGHT, HEAVY = 0.2, 2.0  # arrival rates, as shares of what continuous batching can serve
COLUMNS = {
    "batching": "batching",
    "load": "load",
    "setting": "setting",
    "mean": "mean ms",
    "p99": "p99 ms",
    "first_token": "first token, mean ms",
    "longest": "longest tenth, mean ms",
    "last": "last result ms",
}


def make_loads(bench, client):
    """The same arrivals for every kind of batching. Prompts are a fifth of `burst`'s length."""
    rows = [replace(row, tokens=row.tokens[::5]) for row in bench.rows("burst")]
    run = median_run(time_queue(client, bench.cold(rows)) for _ in range(3))
    capacity = len(rows) / run.seconds
    print(f"Continuous batching serves {capacity:.1f} of these requests a second.")
    print(f"Light load is {LIGHT:g} of that, heavy load is {HEAVY:g} times it.")
    return {
        "light": bench.seeded.poisson(rows[: bench.scaled(16)], LIGHT * capacity),
        "heavy": bench.seeded.poisson(rows, HEAVY * capacity),
        "all at once": rows,
    }


def measure(bench, url, batching, loads):
    """The settings take turns, and each figure is the median of its rounds."""
    choices = SETTINGS if batching == "continuous" else PADDED_SETTINGS
    rounds = [
        [try_setting(bench, url, each, loads) for each in choices] for _ in range(bench.rounds)
    ]
    for load in loads:
        for at, settings in enumerate(choices):
            runs = [found[at][load] for found in rounds]
            figures = {name: median(run[name] for run in runs) for name in runs[0]}
            yield {"batching": batching, "load": load, "setting": label(settings)} | figures


def try_setting(bench, url, settings, loads):
    print(f"measuring {label(settings)}", file=sys.stderr)
    with aggregator(url, **settings) as client:
        return {load: summarise(time_queue(client, bench.cold(loads[load]))) for load in loads}


def label(settings):
    flags = (f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    return ", ".join(flags) or "defaults"


def summarise(run):
    totals = run.total_times()
    by_length = sorted(range(len(totals)), key=lambda at: -len(run.rows[at].tokens))
    figures = {
        "mean": fmean(totals),
        "p99": percentile(totals, 99),
        "first_token": fmean(run.first_token_times()),
        "longest": fmean(totals[at] for at in by_length[: -(-len(totals) // 10)]),
        "last": run.seconds,
    }
    return {name: 1000 * value for name, value in figures.items()}


def main():
    bench, kinds = parse(__doc__, ("continuous", "dynamic", "static"))
    with bench.pipeline() as (_, client):
        loads = make_loads(bench, client)
    found = []
    for batching in kinds:
        with bench.worker(batching) as url:
            with aggregator(url) as client:
                time_queue(client, bench.subject.warm_up_rows())
            found += measure(bench, url, batching, loads)
        save_json(bench.arguments.out / "aggregation.json", {"setup": bench.setup, "rows": found})
    rows = [[line[key] for key in COLUMNS] for line in found]
    print_table(bench.setup, list(COLUMNS.values()), rows)


if __name__ == "__main__":
    main()

"""Sharing a queue: live requests behind a backlog, two tenants, and HTTP beside the SDK."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from statistics import median

from benchmarks.common.figures import Figure
from benchmarks.common.harness import answer_all, run_parts, seconds
from blockq.bench.timing import percentile, time_queue
from blockq.producer.sdk.sender import Sender
from blockq.settings.http import GatewaySettings

BACKLOG = 10_000
PERIOD = 2.0  # seconds between live requests
LIVE_REQUESTS, LIVE_PROMPT_TOKENS, LIVE_OUTPUT_TOKENS = 20, 24, 16


class Backlog:
    """Requests that are sent and never waited for."""

    def __init__(self, pipeline, client, rows, **fields):
        self._pipeline = pipeline
        self._ids = [client.submit(**row.fields(), **fields).id for row in rows]
        self._sent_at, self._computed_before = time.perf_counter(), self._computed()

    def finished(self):
        return sum(map(bool, Sender(self._pipeline.link).results(self._ids)))

    def token_rate(self, other_tokens=0):
        """Computed tokens, as a count of results would miss the work on those that still run."""
        tokens = self._computed() - self._computed_before - other_tokens
        return tokens / (time.perf_counter() - self._sent_at)

    def _computed(self):
        link = self._pipeline.link
        return int(link.call("HGET", link.keys["stats"], "computed_tokens") or 0)


def interactive(bench):
    rows, count = bench.seeded.squad(BACKLOG), bench.scaled(LIVE_REQUESTS)

    def chat(client, period):
        """Seconds until the client has the first text, with a request every `period`."""

        def first_text(prompt):
            started = time.perf_counter()
            fields = {"max_tokens": LIVE_OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
            next(client.submit(prompt, priority="interactive", stream=True, **fields).stream())
            return time.perf_counter() - started

        with ThreadPoolExecutor(count) as pool:
            waits = []
            for _ in range(count):
                waits.append(pool.submit(first_text, bench.words(LIVE_PROMPT_TOKENS)))
                time.sleep(period)
        return [wait.result() for wait in waits]

    with bench.pipeline() as (pipeline, client):
        idle = median(chat(client, PERIOD / 4))
        backlog = Backlog(pipeline, client, rows, priority="bulk")
        time.sleep(count * PERIOD)
        undisturbed = backlog.token_rate()
    with bench.pipeline() as (pipeline, client):
        backlog = Backlog(pipeline, client, rows, priority="bulk")
        waits = chat(client, PERIOD)
        disturbed = backlog.token_rate(count * (LIVE_PROMPT_TOKENS + LIVE_OUTPUT_TOKENS))

    busy = percentile(waits, 95)
    spread = " / ".join(f"{1000 * percentile(waits, percent):.0f}" for percent in (50, 95, 100))
    basis = f"p50 / p95 / max {spread} ms, of {count}; idle median {idle * 1000:.0f} ms"
    what = "first token behind 10,000 bulk requests, p95 / idle"
    yield Figure(what, busy / idle, basis)
    basis = f"{disturbed:.0f} tokens a second; alone {undisturbed:.0f}"
    what = "bulk throughput that is kept meanwhile"
    yield Figure(what, disturbed / undisturbed, basis)


def tenants(bench):
    with bench.pipeline() as (pipeline, client):
        backlog = Backlog(pipeline, client, bench.seeded.squad(BACKLOG), tenant="large")
        before = backlog.finished()
        waited = time_queue(client, bench.seeded.squad(10), tenant="small").seconds
        ahead = backlog.finished() - before
    what = "% of a tenant's 10,000 that finish while another waits for 10"
    basis = f"{ahead} requests; the wait was {waited:.1f} s"
    yield Figure(what, 100 * ahead / BACKLOG, basis)


def http(bench):
    def complete(request):
        names = ("prompt", "max_tokens", "ignore_eos", "temperature")
        body = json.dumps({"model": bench.model} | {name: request[name] for name in names})
        with closing(HTTPConnection(pipeline.http.removeprefix("http://"))) as connection:
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            reply = response.read()
        if response.status != 200:
            raise SystemExit(f"a request failed: {reply.decode()}")

    def over_http(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(complete, requests))

    def timer(send, rows):
        return lambda: seconds(send, bench.as_text(bench.cold(rows)))

    times = {}
    with bench.pipeline(gateway=GatewaySettings(port=0)) as (pipeline, client):
        over_http(bench.as_text(bench.cold(bench.subject.warm_up_rows())))
        for shape in ("squad", "math"):
            rows = bench.rows(shape)
            timers = (timer(send, rows) for send in (partial(answer_all, client), over_http))
            times[shape] = bench.in_turns(*timers)
    yield Figure.mean_ratio("throughput over HTTP / the SDK", times)


if __name__ == "__main__":
    run_parts(__doc__, interactive, tenants, http)

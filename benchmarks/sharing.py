"""Sharing a queue: live requests behind a backlog, two tenants, and HTTP beside the SDK."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from operator import sub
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
        client.flush()

    def finished(self):
        return sum(map(bool, Sender(self._pipeline.link).results(self._ids)))

    def start_clock(self):
        self._started_at, self._computed_before = self._next_count()

    def token_rate(self, other_tokens=0):
        """Computed tokens, as a count of results would miss the work on those that still run."""
        now, computed = self._next_count()
        return (computed - self._computed_before - other_tokens) / (now - self._started_at)

    def _next_count(self):
        """The count lags behind the work, so it is read at a moment when it changes."""
        before = self._computed()
        while (computed := self._computed()) == before:
            time.sleep(0.02)
        return time.perf_counter(), computed

    def _computed(self):
        link = self._pipeline.link
        return int(link.call("HGET", link.keys["stats"], "computed_tokens") or 0)


def interactive(bench):
    rows, count = bench.seeded.squad(BACKLOG), bench.scaled(LIVE_REQUESTS)

    def chat(client, period):
        """With a request every `period`: seconds until each one's first text, and its last."""

        def read(prompt):
            started = time.perf_counter()
            fields = {"max_tokens": LIVE_OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
            handle = client.submit(prompt, priority="interactive", stream=True, **fields)
            times = [time.perf_counter() - started for _ in handle.stream()]
            return times[0], times[-1]

        with ThreadPoolExecutor(count) as pool:
            chats = []
            for _ in range(count):
                chats.append(pool.submit(read, bench.words(LIVE_PROMPT_TOKENS)))
                time.sleep(period)
        return list(zip(*(each.result() for each in chats), strict=True))

    with bench.pipeline() as (pipeline, client):
        idle_firsts, idle_lasts = chat(client, PERIOD / 4)
        backlog = Backlog(pipeline, client, rows, priority="bulk")
        backlog.start_clock()
        time.sleep(count * PERIOD)
        undisturbed = backlog.token_rate()
    with bench.pipeline() as (pipeline, client):
        backlog = Backlog(pipeline, client, rows, priority="bulk")
        backlog.start_clock()
        firsts, lasts = chat(client, PERIOD)
        live_tokens = LIVE_PROMPT_TOKENS + LIVE_OUTPUT_TOKENS - 1  # the last is not computed
        disturbed = backlog.token_rate(count * live_tokens)

    idle, busy = median(idle_firsts), percentile(firsts, 95)
    spread = " / ".join(f"{1000 * percentile(firsts, percent):.0f}" for percent in (50, 95, 100))
    basis = f"p50 / p95 / max {spread} ms, of {count}; idle median {idle * 1000:.0f} ms"
    what = "first token behind 10,000 bulk requests, p95 / idle"
    yield Figure(what, busy / idle, basis)
    idle, busy = (
        median(map(sub, *times)) / (LIVE_OUTPUT_TOKENS - 1)
        for times in ((idle_lasts, idle_firsts), (lasts, firsts))
    )
    basis = f"{1000 * busy:.0f} ms; idle {1000 * idle:.0f} ms"
    yield Figure("time between its later tokens, median / idle", busy / idle, basis)
    most = 1 - live_tokens / PERIOD / undisturbed
    basis = f"{disturbed:.0f} tokens a second; alone {undisturbed:.0f}"
    basis += f"; the chats' own tokens leave at most {most:.2f}"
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

"""What the queue costs a server, what it gains for chats, and how fast a worker can feed one."""

import asyncio
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.common.figures import Figure
from benchmarks.common.harness import answer_all, run_parts, seconds, take_turns
from blockq import Client
from blockq.bench.timing import percentile
from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.settings.engine import EngineSettings
from blockq.settings.temporary import TemporaryFolder
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from blockq.worker.engine.upstream.connections import Connections, most_connections
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.vllm.choice import find_program
from blockq.worker.engine.vllm.command import plan_launch
from blockq.worker.engine.vllm.process import ServerProcess
from blockq.worker.engine.vllm.traits import ModelTraits
from tests.cli.shell import children
from tests.support.vllm_stand_in import StandIn

# A token each. On prompts of random token ids, llama-server now and then answers 500.
WORDS = ("the", "of", "in", "and", "old", "new", "day", "night", "house", "road", "sea", "saw")
BACKLOG, CHATS, CHAT_WORDS, CHAT_PERIOD = 10_000, 20, 12, 1.5
GIVE_UP = 20  # times the wait through blockq; a chat might wait in the server for half an hour
FED_REQUESTS = 20_000
_NEEDED_FLAGS = ("--dtype", "--kv-cache-memory-bytes")  # to start on a CPU at all


def own_flags(parser):
    parser.add_argument("--url", help="for `server`: a running one, without /v1")
    parser.add_argument("--concurrency", type=int, help="for `server`; by default all at once")
    parser.add_argument("--engine-path", help="for `vllm`: its program")
    parser.add_argument("--engine-args", default="", help="as in --engine-args=--enforce-eager")
    parser.add_argument("--requests", type=int, default=256, help="in each round")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=64)


def text(words):
    """A new one each time, so that the server's cache helps neither side."""
    return " ".join(random.choices(WORDS, k=words))


def rows(bench, count):
    given = bench.arguments
    fields = {"max_tokens": given.max_tokens, "temperature": 0, "ignore_eos": True}
    return [{"prompt": text(given.prompt_tokens), **fields} for _ in range(count)]


def chat():
    messages = [{"role": "user", "content": text(CHAT_WORDS)}]
    return {"messages": messages, "max_tokens": 8, "temperature": 0, "stream": True}


@asynccontextmanager
async def connected(place):
    """To a server at a URL, or on a socket."""
    most_connections()
    unix = isinstance(place, Path)
    http = Connections("http://localhost", None, place) if unix else Connections(place, None)
    try:
        yield http
    finally:
        await http.close()


async def post(http, model, row):
    async with http.call(f"{http.api}/completions", {"model": model, **row}, 3600) as (response, _):
        await response.read()


@contextmanager
def pipeline_of(model, **settings):
    with Pipeline(Plan.of(model=model, **settings)) as pipeline, Client(pipeline.url) as client:
        yield pipeline, client


def send_bulk(pipeline, some):
    if any(Sender(pipeline.link).send([Outgoing.of(row | {"priority": "bulk"}) for row in some])):
        sys.exit("a request was refused")


def until_done(pipeline, count):
    """Returns how many are done by then."""
    link = pipeline.link
    while (done := int(link.call("HGET", link.keys["stats"], "done") or 0)) < count:
        pipeline.supervisor.check()
        time.sleep(0.02)
    return done


def throughput(bench, client, place):
    async def post_all(some):
        async def one_by_one(http):
            while some:
                await post(http, bench.model, some.pop())

        async with connected(place) as http:
            callers = bench.arguments.concurrency or len(some)
            await asyncio.gather(*(one_by_one(http) for _ in range(callers)))

    def directly(count=bench.arguments.requests):
        return seconds(uvloop.run, post_all(rows(bench, count)))

    def queued(count=bench.arguments.requests):
        return seconds(answer_all, client, [x | {"priority": "bulk"} for x in rows(bench, count)])

    directly(8), queued(8)
    ratios = [a / b for a, b in zip(*take_turns(bench.rounds, directly, queued), strict=True)]
    resampled = [statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(resampled, n=40)
    basis = f"the median of {len(ratios)} rounds; 95% interval {low:.3f} to {high:.3f}"
    return Figure("throughput through blockq / directly", statistics.median(ratios), basis)


def server(bench):
    if not (url := bench.arguments.url):
        print("left out, for want of --url", file=sys.stderr)
        return
    settings = {"upstream": url, "upstream_concurrency": bench.arguments.concurrency}
    with pipeline_of(bench.model, **settings, free_slots=0) as (_, client):
        yield throughput(bench, client, url)


def vllm(bench):
    given = bench.arguments
    engine = {"engine": "vllm", "engine_path": given.engine_path, "engine_args": given.engine_args}
    backlog, count = rows(bench, bench.scaled(BACKLOG)), bench.scaled(CHATS)
    with pipeline_of(bench.model, **engine) as (pipeline, client):
        commands = children(pipeline.pids["worker"]).values()
        socket = next(Path(each.split()[-1]) for each in commands if "--uds" in each)
        figure = throughput(bench, client, socket)
        yield replace(figure, what=f"{figure.what}, with its own vLLM")
        send_bulk(pipeline, backlog)
        time.sleep(CHAT_PERIOD)
        queued = percentile(chats_through_queue(client, count), 95)
        print(f"chats through blockq, p95: {queued:.2f} s", file=sys.stderr)
    patience = GIVE_UP * queued
    with usual_server(EngineSettings(model=bench.model, **engine)) as socket:
        waits = uvloop.run(chats_directly(socket, bench.model, backlog, count, patience))
    what = f"a chat's first token behind {len(backlog):,} rows, p95: through blockq / directly"
    figure = Figure.ratio(what, queued, percentile(waits, 95))
    unanswered = sum(wait >= patience for wait in waits)
    yield replace(figure, basis=f"{figure.basis}; {unanswered} of {count} were given up on")


def chats_through_queue(client, count):
    def first_text():
        return seconds(lambda: next(client.submit(**chat(), priority="interactive").stream()))

    with ThreadPoolExecutor(count) as pool:
        waits = []
        for _ in range(count):
            waits.append(pool.submit(first_text))
            time.sleep(CHAT_PERIOD)
    return [wait.result() for wait in waits]


async def chats_directly(socket, model, backlog, count, patience):
    async def first_text(http, delay):
        await asyncio.sleep(delay)
        started, body = time.perf_counter(), {"model": model, **chat()}
        try:
            async with http.call(f"{http.api}/chat/completions", body, patience) as (
                reply,
                _,
            ):
                await reply.content.readline()  # it sends nothing before the first token
        except UpstreamError as error:
            if not error.is_timeout:
                raise
            return patience
        return time.perf_counter() - started

    if most_connections() < len(backlog) + count:
        sys.exit("this needs a higher limit of open files")
    async with connected(socket) as http:
        bulk = []
        for row in backlog:
            bulk.append(asyncio.create_task(post(http, model, row)))
            await asyncio.sleep(0.001)
        waits = await asyncio.gather(*(first_text(http, CHAT_PERIOD * n) for n in range(count)))
        for task in bulk:
            if task.done():
                task.result()  # a row that failed has held up no chat
            task.cancel()
    return waits


@contextmanager
def usual_server(settings):
    """vLLM with its own default flags. Gives its socket."""
    launch = plan_launch(find_program(settings), settings, ModelTraits())
    words = launch.words[:3]
    for flag in filter(launch.words.__contains__, _NEEDED_FLAGS):
        words += flag, launch.words[launch.words.index(flag) + 1]
    launch = replace(launch, words=words + shlex.split(settings.engine_args))
    most_connections()
    with TemporaryFolder(for_socket=True) as folder:
        process = ServerProcess(launch, socket := folder / "vllm.sock")
        try:
            while not uvloop.run(is_up(socket)):
                if process.status() is not None:
                    sys.exit(f"vLLM did not start: {process.output.cause}")
                time.sleep(1)
            yield socket
        finally:
            process.end(1)


async def is_up(socket):
    with suppress(UpstreamError):
        async with connected(socket) as http, http.call(f"{http.root}/health", None, 10):
            return True
    return False


def feeding(bench):
    """Only the worker and the stand-in work meanwhile: the requests wait in Redis beforehand."""
    count = bench.scaled(FED_REQUESTS)

    def rate():
        with tempfile.TemporaryDirectory() as folder, pipeline_of("m", workers=0) as (host, _):
            stand_in = StandIn(Path(folder), notes_calls=False)
            send_bulk(host, [{"prompt": text(32), "max_tokens": 8} for _ in range(count)])
            engine = {"engine": "vllm", "engine_path": stand_in.program}
            with pipeline_of(folder, redis=host.url, **engine):
                before = until_done(host, count // 20)
                return (count - before) / seconds(until_done, host, count)

    (rates,) = take_turns(bench.rounds, rate)
    basis = f"rounds of {count:,}: {json.dumps(list(map(round, rates)))}"
    yield Figure("requests a second from one worker", statistics.median(rates), basis)


if __name__ == "__main__":
    run_parts(__doc__, vllm, feeding, server, own_flags=own_flags)

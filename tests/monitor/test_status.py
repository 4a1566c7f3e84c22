"""`blockq status` on a real Redis."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from blockq import Client
from blockq.monitor.snapshot import MOST_LANES
from blockq.monitor.status import MOST_TENANTS, read_status
from blockq.store.link import Link
from blockq.store.queue import roster
from tests.http.services import GatedEngine, row, start_batch
from tests.job_list.made_up import added
from tests.monitor.states import await_sealed, bury, frozen, send_in_the_past, send_many
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually

# As after a plain `pip install .`, with no extras.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "prometheus_client", "torch", "numpy"]))
from blockq.cli import main
sys.exit(main())
"""


def command(url, queue, *flags):
    return [sys.executable, "-c", BARE, "status", "--redis", url, "--queue", queue, *flags]


def codes(link):
    return [problem.code for problem in read_status(link).problems]


@pytest.fixture
def own(tmp_path):
    """A Redis that persists, for tests that change or count what it does."""
    with (
        RedisServer(tmp_path, "--appendonly", "yes") as server,
        closing(Link(server.url)) as link,
        closing(Roles(server.url, "default")) as roles,
    ):
        yield server, link, roles


def test_backlog_is_split_by_priority_tenant_and_stage(roles, client, link):
    stop = roles.aggregator()
    for priority, tenant, count in (("bulk", "a", 5), ("bulk", "b", 2), ("interactive", "a", 1)):
        for _ in range(count):
            client.submit("x", priority=priority, tenant=tenant)
    await_sealed(link, 8)
    stop()
    client.submit("x")
    backlog = read_status(link).backlog
    assert backlog.total == 9
    assert backlog.by_priority == {"interactive": 1, "normal": 1, "bulk": 7}
    assert backlog.by_stage == {"inbox": 1, "blocks": 8, "workers": 0}
    lanes = [(lane.priority, lane.tenant, lane.requests) for lane in backlog.by_tenant]
    assert lanes == [("bulk", "a", 5), ("bulk", "b", 2), ("interactive", "a", 1)]


def test_oldest_wait_follows_a_request_from_the_inbox_to_its_result(roles, client, link):
    def oldest():
        return read_status(link).backlog.oldest_wait_seconds

    send_in_the_past(link, 9000, id="old", prompt="please hold a longer prompt")
    client.submit("hold")
    assert 9000 <= oldest() < 9600
    roles.aggregator()
    await_sealed(link, 2)
    assert 9000 <= oldest() < 9600
    roles.worker(engine := GatedEngine())
    eventually(lambda: engine.holding() == 2)
    assert 9000 <= oldest() < 9600
    assert read_status(link).backlog.by_stage == {"inbox": 0, "blocks": 0, "workers": 2}
    engine.open.set()
    eventually(lambda: oldest() is None)


def test_cancelled_request_is_not_the_oldest(roles, client, link):
    send_in_the_past(link, 9000, id="old", prompt="a")
    send_in_the_past(link, 3000, prompt="a b")
    roles.aggregator(block_size=1)
    await_sealed(link, 2)
    client.handle("old").cancel()
    assert 3000 <= read_status(link).backlog.oldest_wait_seconds < 3600


def test_working_queue_is_healthy_and_counts_its_work(own):
    server, link, roles = own
    roles.aggregator(block_size=1)
    roles.worker()
    with Client(server.url) as client:
        list(client.map(["one two three"] * 20))
    status = eventually(lambda: (found := read_status(link)).tokens_per_second and found)
    assert (status.health, status.problems, status.drain_seconds) == ("ok", [], 0)
    assert (status.totals["done"], status.totals["completion_tokens"]) == (20, 60)
    assert status.requests_per_second > 0
    assert 0 < status.latency["total_ms"]["p50"] <= status.latency["total_ms"]["p99"]
    assert (status.block_fill, status.prefix_hit_rate) == (1, 0)
    assert [(worker.model, worker.device) for worker in status.workers] == [("blockq:echo", "cpu")]


def test_redis_that_evicts_forgets_or_is_full_is_named(own):
    server, link, _ = own
    assert codes(link) == ["no_aggregator", "no_worker", "unused_queue"]
    server.admin.config_set("appendonly", "no")
    server.admin.config_set("maxmemory-policy", "volatile-lru")
    server.admin.config_set("maxmemory", 1)
    words = " ".join(problem.message for problem in read_status(link).problems)
    assert all(part in words for part in ("evicts", "does not persist", "maxmemory"))


def test_user_who_may_only_read_gets_a_status(own):
    server, link, _ = own
    send_many(link, 3)
    rules = ("on", ">pw", "~*", "+@all", "-@write", "-@dangerous")
    server.admin.execute_command("ACL", "SETUSER", "viewer", *rules)
    with closing(Link(server.url.replace("//", "//viewer:pw@"))) as viewer:
        status = read_status(viewer)
    assert (status.backlog.total, status.redis_memory_bytes) == (3, None)


def test_work_of_redis_does_not_grow_with_backlog_or_tenants(own):
    server, link, roles = own

    def commands_after(count, tenants, total):
        stop = roles.aggregator()
        send_many(link, count, tenants)
        await_sealed(link, total)
        stop()
        read_status(link)
        server.admin.config_resetstat()
        read_status(link)
        return sum(each["calls"] for each in server.admin.info("commandstats").values())

    few = commands_after(64, 1, 64)
    assert commands_after(2000, 1, 2064) == few
    assert commands_after(3 * MOST_LANES, 3 * MOST_LANES, 5064) < few + 1.1 * MOST_LANES
    backlog = read_status(link).backlog
    assert sum(backlog.by_priority.values()) == backlog.total == 5064
    assert len(backlog.by_tenant) == MOST_TENANTS


def test_unsent_rows_of_a_batch_and_of_a_file_count_once(services, link):
    start_batch(services.gateway().api(), [row(str(number), "hi") for number in range(1000)])
    assert "no_job_runner" in codes(link)
    services.jobs()
    eventually(lambda: read_status(link).backlog.total)
    eventually(lambda: read_status(link).summary.startswith("1,000 requests to go"))
    assert read_status(link).backlog.unsent_batch_rows > 0
    assert [batch.total for batch in read_status(link).batches] == [1000]
    assert "no_job_runner" not in codes(link)
    added(link, "a file", "run", rows=500)
    eventually(lambda: read_status(link).summary.startswith("1,500 requests to go"))


def test_killed_job_runner_stops_counting(link):
    roster.runner_is_here(link, "r")
    link.call("ZINCRBY", link.keys["runners"], -1000, "r")
    assert roster.live_runners(link) == ["r"]
    link.call("ZINCRBY", link.keys["runners"], -5000, "r")
    assert roster.live_runners(link) == []


def test_latency_of_a_request_counts_under_its_priority(echo_pipeline, client, link):
    eventually(lambda: link.call("XLEN", link.keys["history"]))
    client.submit("hi", priority="interactive").result(60)
    latency = read_status(link).latency_by_priority
    assert [name for name in latency if latency[name]["total_ms"]["p50"]] == ["interactive"]


def test_command_says_soon_what_to_do_about_a_frozen_redis(own):
    server, _, _ = own
    with frozen(server.process):
        done = subprocess.run(command(server.url, "default"), capture_output=True, text=True)
    assert done.returncode == 2
    assert "resume or restart it" in done.stderr and server.url in done.stderr


def test_command_says_what_is_wrong_and_keeps_text_as_text(roles, client, link, redis_url, queue):
    stop = roles.aggregator()
    client.submit("x", tenant="[red]:smile:[/b]\u202e")
    await_sealed(link, 1)
    stop()
    bury(link, id="poison", prompt="x")
    output = subprocess.check_output(command(redis_url, queue), text=True)
    assert output.startswith(f"CRITICAL  {queue}: 1 request to go")
    for part in ("No worker", "No aggregator", "1 dead letter", r"[red]:smile:[/b]\u202e 1"):
        assert part in output


def test_watch_rides_out_a_restart_that_a_single_reading_reports(own):
    server, link, _ = own
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    status = partial(command, server.url, "default")
    with subprocess.Popen(status("--json", "--watch", "--interval", "0.05"), **piped) as watch:
        try:
            assert json.loads(watch.stdout.readline())["backlog"]["total"] == 0
            server.kill()
            assert "cannot reach Redis" in watch.stderr.readline()
            once = subprocess.run(status(), **piped)
            server.start()
            assert (once.returncode, once.stdout) == (2, "")
            assert "cannot reach Redis" in once.stderr
            link.retry(lambda: send_many(link, 1))
            eventually(lambda: json.loads(watch.stdout.readline())["backlog"]["total"] == 1)
            watch.send_signal(signal.SIGINT)
            assert "Traceback" not in watch.communicate()[1]
        finally:
            watch.kill()

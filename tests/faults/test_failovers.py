"""Every role and command, on a Cluster and behind Sentinels, while the master changes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from blockq import Client
from blockq.protocol.errors import SetupError, Unavailable
from blockq.store import sentinels
from blockq.store.durability import server_info
from blockq.store.link import Link
from tests.http.services import Services, answers, await_batch, row, start_batch, user
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually, free_port
from tests.support.topologies import Cluster, SentinelGroup


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with SentinelGroup(tmp_path_factory.mktemp("sentinels")) as group:
        yield group


def port_reached(link):
    return int(link.retry(lambda: server_info(link))["tcp_port"])


@pytest.mark.parametrize("kind", ["cluster", "group"])
def test_jobs_gateway_and_status_go_on_after_the_master_dies(request, kind, shared_redis, tmp_path):
    servers = request.getfixturevalue(kind)
    master = servers.master()
    url = master.url if kind == "cluster" else servers.url  # the only seed is the one that dies
    rows = [row(str(number), f"text {number}") for number in range(300)]
    with (
        closing(Roles(url, "default")) as roles,
        Services(url, "default") as services,
        Client(url) as client,
    ):
        roles.aggregator()
        api, rq_redis = services.gateway().api(), shared_redis.url if kind == "cluster" else None
        services.jobs(rq_redis=rq_redis, job_store=str(tmp_path))
        kept = client.start([{"prompt": str(number)} for number in range(50)])
        batch = start_batch(api, rows)
        await_batch(api, batch, lambda found: found.status == "in_progress")
        stop_worker = roles.worker(alias="any")
        with closing(Link(url)) as link, link.replicated(1):
            link.retry(link.touch)  # so the replica has the batch
        servers.fail_over()
        reply = api.chat.completions.create(model="any", messages=user("still here"))
        assert reply.choices[0].message.content == "still here"
        assert answers(api, await_batch(api, batch)) == [(str(n), f"text {n}") for n in range(300)]
        assert [each["answer"] for each in kept.table(timeout=60)] == list(map(str, range(50)))
        assert [job.status().state for job in client.jobs()] == ["done", "done"]
        kept.remove()
        if kind == "cluster":  # a new process needs a seed that lives
            url += f",127.0.0.1:{servers.nodes[-1].port}"
        command = [sys.executable, "-m", "blockq", "status", "--json", "--redis", url]
        assert len(json.loads(subprocess.check_output(command))["workers"]) == 1
        stop_worker()
    master.bring_back()


def test_first_call_passes_dead_seeds_and_reports_on_the_queues_own_node(cluster):
    master = cluster.master()
    hosts = ",".join(f"127.0.0.1:{port}" for port in (free_port(), cluster.nodes[-1].port))
    with closing(Link(f"redis://{hosts}")) as link:
        assert int(server_info(link)["tcp_port"]) == master.port


def test_frozen_sentinel_holds_up_no_call_and_no_failover(group, monkeypatch):
    # Whatever waited for the frozen Sentinel, or for the frozen master, would wait for good.
    monkeypatch.setattr(sentinels, "_ANSWER_SECONDS", 3600)
    monkeypatch.setattr(sentinels, "_PATIENCE_SECONDS", 3600)
    master = group.master()
    group.sentinels[0].freeze()
    with closing(Link(f"{group.url}?socket_timeout=3600")) as link, ThreadPoolExecutor() as pool:
        assert port_reached(link) == master.port
        waiting = pool.submit(link.call, "BLPOP", "nothing", 0)
        eventually(lambda: master.admin.info()["blocked_clients"])
        group.fail_over(frozen=True)
        assert isinstance(waiting.exception(60), Unavailable)
        assert port_reached(link) != master.port
    master.bring_back()
    group.sentinels[0].bring_back()


def test_sentinel_that_missed_a_failover_is_outvoted(group, tmp_path):
    group.fail_over().bring_back()
    master = group.master()
    with RedisServer(tmp_path / "old") as old:
        config = f"sentinel monitor main 127.0.0.1 {old.port} 2\n"
        with RedisServer(tmp_path / "stale", "--sentinel", config=config) as stale:
            url = group.url.replace("//", f"//127.0.0.1:{stale.port},")
            with closing(Link(url)) as link:
                eventually(lambda: port_reached(link) == master.port)


def test_wrong_sentinel_url_names_the_cause(group, shared_redis):
    dead = f"127.0.0.1:{free_port()},"
    causes = {
        group.url.replace("//", f"//{dead}").replace("main", "other"): "knows a master 'other'",
        f"redis+sentinel://127.0.0.1:{shared_redis.port}/main": "not answer as a Sentinel",
        f"{group.url}?sentinel_username=nobody&sentinel_password=x": "refused the user",
    }
    for url, cause in causes.items():
        with Client(url) as client, pytest.raises((Unavailable, SetupError), match=cause):
            client.submit("x")


def test_replica_confirms_a_call_on_the_connection_that_made_it(group, monkeypatch):
    monkeypatch.setattr("blockq.store.link._REPLICA_MILLISECONDS", 50)
    master = group.master()
    (replica,) = (server for server in group.pair if server is not master)
    with closing(Link(group.url)) as link:
        with link.replicated(1):
            assert link.retry(lambda: link.call("SET", "key", "a")) == b"OK"
            assert replica.admin.get("key") == b"a"
        with link.replicated(2), pytest.raises(Unavailable, match="of 2 replicas"):
            link.call("SET", "key", "b")
        assert link.call("GET", "key") == b"b"

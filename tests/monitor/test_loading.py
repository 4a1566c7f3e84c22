"""A worker that is loading its model is neither ready nor missing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from blockq.cli import main
from blockq.monitor.status import read_status
from blockq.protocol.errors import SetupError
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.settings.queue import SharingSettings, WorkerSettings
from blockq.store.queue.models import add_model
from blockq.store.queue.roster import live_workers, loading_workers
from blockq.worker import service
from blockq.worker.announcement import Announcement
from blockq.worker.engine.echo import EchoEngine
from tests.http.test_samples import load
from tests.support.servers import eventually


@pytest.fixture
def loading(link, roles):
    roles.aggregator()
    with closing(Announcement(link, "", "org/model")):
        yield


def run_worker(link, stop):
    settings = EngineSettings(model=ECHO_MODEL), WorkerSettings()
    service.run_worker(link, *settings, stop, SharingSettings())


@pytest.fixture
def process_left_alone(monkeypatch):
    for name in ("gc.disable", "gc.freeze", "sys.setswitchinterval"):
        monkeypatch.setattr(name, lambda *_: None)


def test_worker_counts_as_loading_until_it_is_ready(link, monkeypatch, process_left_alone):
    seen, stop = [], threading.Event()

    def build(settings, *_):
        seen.extend((loading_workers(link), live_workers(link)))
        return EchoEngine(settings)

    monkeypatch.setattr(service, "build_engine", build)
    with ThreadPoolExecutor() as pool:
        pool.submit(run_worker, link, stop)
        try:
            eventually(lambda: live_workers(link) and not loading_workers(link))
        finally:
            stop.set()
    assert ([worker.model for worker in seen[0]], seen[1]) == ([ECHO_MODEL], [])


def test_worker_that_fails_to_load_leaves_at_once(link, monkeypatch, process_left_alone):
    def build(*_):
        raise SetupError("no such model")

    monkeypatch.setattr(service, "build_engine", build)
    with pytest.raises(SetupError):
        run_worker(link, threading.Event())
    assert not loading_workers(link)


def test_stored_entries_open_and_a_silent_one_is_forgotten(link):
    load(link, (Path(__file__).parents[1] / "samples/loading-1.jsonl").read_text())
    (worker,) = loading_workers(link)  # and not that of a later format
    assert (worker.host, worker.model, worker.since) == ("host", "org/model", 1700000000.5)
    key = link.keys["loading"]
    for entry in link.call("ZRANGE", key, 0, -1):
        link.call("ZADD", key, link.now_ms() - 6000, entry)
    assert not loading_workers(link)


def test_status_names_the_model_and_counts_no_worker(loading, link, client):
    client.submit("a")
    status = read_status(link)
    assert status.summary == "1 request to go, and a worker is still loading."
    problems = {problem.code: problem.message for problem in status.problems}
    assert "a worker is loading 'org/model' (" in problems["worker_loading"]
    assert "no_worker" not in problems and status.health == "warning"
    assert (status.workers, len(status.loading_workers)) == ([], 1)


def test_loading_of_one_model_does_not_hide_that_another_has_no_worker(link):
    with closing(Announcement(link, add_model(link, "extra"), "extra")):
        codes = {problem.code: problem.message for problem in read_status(link).problems}
    assert "#extra" in codes["worker_loading"] and "#extra" not in codes["no_worker"]


def test_health_check_fails_and_says_why(loading, redis_url, queue, capsys):
    assert main(["health", "worker", "--redis", redis_url, "--queue", queue]) == 1
    assert "not ready: a worker is loading 'org/model'" in capsys.readouterr().out


def test_client_says_what_it_waits_for(loading, client, caplog):
    handle = client.submit("a")
    with pytest.raises(TimeoutError, match="a worker is loading 'org/model'"):
        handle.result(0.01)
    client._core.sender.locate([handle.id])
    assert "a worker is loading 'org/model'" in caplog.text and "no worker" not in caplog.text


def test_gateway_says_what_it_waits_for(loading, services):
    http = services.gateway(outage_seconds=0.1).http
    health = http.get("/health").json()
    assert (health["status"], health["workers"], health["loading_workers"]) == ("degraded", 0, 1)
    reply = http.post("/v1/completions", json={"prompt": "a"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "worker_loading")
    assert "a worker is loading 'org/model'" in reply.text

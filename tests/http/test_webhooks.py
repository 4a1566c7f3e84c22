import json
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from rq import Callback, Queue, Retry
from rq.serializers import JSONSerializer

from blockq.producer.runner import deliveries
from blockq.producer.runner.rq_migration import migrate_webhooks
from blockq.producer.runner.rq_view import DELIVER_WEBHOOK, RqView
from blockq.producer.runner.webhooks import NotDelivered, Webhooks
from blockq.protocol.errors import InvalidRequest, SetupError
from blockq.settings.runner import JobsSettings
from blockq.store import webhook_schedule
from blockq.store.link import Link
from blockq.store.queue.results import read_results
from blockq.store.webhook_hosts import AllowedHosts, failing_hosts
from tests.http.services import Services, await_batch, lines, row, start_batch
from tests.support.programs import require
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually, free_port

SECRET = "whsec_c2VzYW1lIHN0cmVldA=="
RECORDS = "webhooks:records"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.calls.append((self.path, dict(self.headers), body))
        self.server.speaks.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.calls, server.statuses, server.speaks = [], [], threading.Event()
        server.speaks.set()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.host}/hook?token=private"
        server.settings = {"webhook_hosts": server.host, "webhook_secret": SECRET}
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.speaks.set()
            server.shutdown()


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


def rq_queue(link, kind):
    return Queue(f"blockq:{link.keys.queue}:{kind}", link.client(), serializer=JSONSerializer)


def scheduled(message_id):
    place = {"host": "hooks.test:80", "url": "http://hooks.test/"}
    return webhook_schedule.Webhook(id=message_id, body="{}", description="a webhook", **place)


def is_empty(link):
    return not (
        webhook_schedule.due_counts(link)
        or link.call("EXISTS", link.keys[RECORDS], link.keys["webhooks:sizes"])
    )


def test_webhook_is_signed_and_retried_but_not_redirected(
    services, client, echo_pipeline, receiver, caplog
):
    receiver.statuses = [307]
    services.jobs(**receiver.settings)
    result = client.generate("secret words é", webhook=receiver.url)
    eventually(lambda: len(receiver.calls) == 2)
    verifier = openai.OpenAI(api_key="unused", webhook_secret=SECRET).webhooks
    for path, headers, body in receiver.calls:
        assert (path, json.loads(body)) == ("/hook?token=private", result.to_dict())
        assert headers["webhook-id"] == receiver.calls[0][1]["webhook-id"]
        verifier.verify_signature(body, headers)
        with pytest.raises(openai.InvalidWebhookSignatureError):
            verifier.verify_signature(body + b" ", headers)
    assert "answered 307" in caplog.text
    assert "private" not in caplog.text
    assert "secret words" not in caplog.text


def test_webhooks_wait_for_runners_and_pass_a_long_batch(
    api, services, client, gate, receiver, link
):
    batch = start_batch(api, [row("1", "hold")])
    ids = [result.id for result in client.map(["a"] * 30, webhook=receiver.url)]
    for _ in range(2):
        services.jobs(**receiver.settings)
    eventually(lambda: len(receiver.calls) >= 30 and not link.call("XLEN", link.keys["webhooks"]))
    assert sorted(json.loads(body)["id"] for _, _, body in receiver.calls) == sorted(ids)
    await_batch(api, batch, lambda found: found.status == "in_progress")


def test_webhook_of_a_dead_runner_is_sent_by_another(
    services, client, echo_pipeline, receiver, monkeypatch
):
    taken = []
    client.generate("a", webhook=receiver.url)
    with monkeypatch.context() as patch:
        patch.setattr(webhook_schedule, "LEASE_MS", 1000)
        patch.setattr(deliveries.Deliveries, "_send", lambda _, webhook: taken.append(webhook))
        stop = services.jobs(**receiver.settings)
        eventually(lambda: taken)
        stop()
    assert not receiver.calls
    services.jobs(**receiver.settings)
    assert eventually(lambda: receiver.calls)[0][1]["webhook-id"] == taken[0].id


def test_webhook_is_tried_on_schedule_and_then_kept_as_a_failed_rq_job(
    services, client, echo_pipeline, receiver, link, queue, monkeypatch
):
    def put_off_by_nothing(link, webhook, delay):
        delays.append(delay)
        put_off(link, webhook, 0)

    delays, put_off = [], webhook_schedule.put_off
    monkeypatch.setattr(webhook_schedule, "put_off", put_off_by_nothing)
    monkeypatch.setattr("blockq.producer.runner.service._MIGRATION_SECONDS", 0.1)
    receiver.statuses = [503] * 10
    services.jobs(**receiver.settings)
    client.generate("a", webhook=receiver.url)
    failed = rq_queue(link, f"webhooks:{receiver.host}").failed_job_registry
    (job_id,) = eventually(failed.get_job_ids)
    eventually(lambda: is_empty(link))
    assert delays == [1, 5, 30, 120, 600, 1800, 3600, 2 * 3600, 4 * 3600]
    assert len(receiver.calls) == 10
    job = failed.get_queue().fetch_job(job_id)
    assert "answered 503" in job.latest_result().exc_string
    assert 6 * 86_400 < link.call("TTL", job.key) <= 7 * 86_400
    job.requeue()
    eventually(lambda: len(receiver.calls) == 11)
    assert len({(headers["webhook-id"], body) for _, headers, body in receiver.calls}) == 1


def test_late_runner_does_not_bring_back_a_webhook_that_has_arrived(link):
    webhook = scheduled("msg_1")
    entry = link.call("XADD", link.keys["webhooks"], "*", "id", "a", "url", webhook.url).decode()
    webhook_schedule.add(link, webhook, entry=entry)
    assert webhook_schedule.due_counts(link) == {webhook.lane: 1}
    assert [webhook_schedule.take(link, webhook.lane) for _ in range(2)] == [webhook, None]
    webhook_schedule.remove(link, webhook)
    webhook_schedule.add(link, webhook, entry=entry)
    webhook_schedule.put_off(link, webhook, 0)
    assert is_empty(link)


def test_webhook_is_sent_from_a_full_redis(own_redis, receiver):
    with closing(Link(own_redis.url)) as link, Services(own_redis.url, "default") as services:
        link.call("XADD", link.keys["webhooks"], "*", "id", "a", "url", receiver.url)
        own_redis.admin.config_set("maxmemory", 1)
        receiver.statuses = [503]
        services.jobs(**receiver.settings)
        eventually(lambda: len(receiver.calls) == 2 and is_empty(link))


def test_silent_host_delays_no_other(services, client, echo_pipeline, receiver, monkeypatch):
    monkeypatch.setattr("blockq.producer.runner.webhooks._SECONDS", 600)
    with receiving() as silent:
        silent.speaks.clear()
        services.jobs(webhook_hosts="127.0.0.1", webhook_secret=SECRET)
        list(client.map(["a"] * 20, webhook=silent.url))
        eventually(lambda: len(silent.calls) == 8)
        client.generate("b", webhook=receiver.url)
        eventually(lambda: receiver.calls)
        assert len(silent.calls) == 8
        silent.speaks.set()
        eventually(lambda: len(silent.calls) == 20)


def test_failing_host_shows_until_it_takes_a_webhook(
    services, client, echo_pipeline, receiver, link
):
    receiver.statuses = [503] * 100
    services.jobs(**receiver.settings)
    client.generate("a", webhook=receiver.url)
    (failing,) = eventually(lambda: failing_hosts(link))
    assert (failing.host, failing.reason) == (receiver.host, "127.0.0.1 answered 503")
    receiver.statuses.clear()
    eventually(lambda: link.call("HGET", link.keys["stats"], "webhooks_delivered") == b"1")
    assert failing_hosts(link) == []


def test_webhook_that_an_earlier_release_enqueued_is_sent(services, receiver, link):
    rq_queue(link, "webhooks").enqueue(DELIVER_WEBHOOK, "msg_1", receiver.url, "{}")
    services.jobs(**receiver.settings)
    assert eventually(lambda: receiver.calls)[0][2] == b"{}"


def test_migration_keeps_the_time_of_a_retry_and_leaves_other_queues_alone(link):
    job = (DELIVER_WEBHOOK, "msg_1", "http://hooks.test/", "{}")
    rq_queue(link, "webhooks:hooks.test:80").enqueue_in(timedelta(hours=1), *job, retry=Retry(3))
    others = rq_queue(link, "webhooks:webhooks:hooks.test:80")  # of the queue QUEUE:webhooks
    others.enqueue(*job)
    with closing(RqView(link)) as view:
        migrate_webhooks(view, link)
    due_ms = link.call("ZSCORE", link.keys["webhooks:due:hooks.test:80"], "msg_1")
    assert 3000 < float(due_ms) / 1000 - time.time() < 3602
    assert json.loads(link.call("HGET", link.keys[RECORDS], "msg_1"))["failures"] == 6
    assert others.count == 1


def test_private_certificate_is_trusted_through_ssl_cert_file(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    command = [require("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with receiving(tls) as receiver:
        settings = JobsSettings(**receiver.settings)
        with pytest.raises(NotDelivered, match="not trusted"):
            Webhooks(settings).deliver("msg_1", receiver.url, b"{}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        Webhooks(settings).deliver("msg_1", receiver.url, b"{}")
        assert len(receiver.calls) == 1
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))
    with pytest.raises(SetupError, match="SSL_CERT_FILE"):
        Webhooks(settings)


def test_no_webhook_goes_out_by_default(services, client, echo_pipeline, receiver, link, caplog):
    client.generate("a", webhook=receiver.url)
    services.jobs()
    eventually(lambda: not link.call("XLEN", link.keys["webhooks"]))
    assert "is not in --webhook-hosts" in caplog.text
    eventually(lambda: link.call("EXISTS", link.keys["webhooks:allowed"]))
    with pytest.raises(InvalidRequest, match="--webhook-hosts"):
        client.submit("a", webhook=receiver.url)
    assert not receiver.calls


def test_webhook_for_another_host_is_refused_however_it_comes(
    api, services, client, echo_pipeline, receiver, link
):
    services.jobs(**receiver.settings)
    eventually(lambda: link.call("EXISTS", link.keys["webhooks:allowed"]))
    hook, words = {"webhook": "http://127.0.0.1:1/private"}, "not in --webhook-hosts"
    with pytest.raises(InvalidRequest, match=words):
        client.submit("a", **hook)
    bad, good = client.map([{"prompt": "a", **hook}, {"prompt": "b", "webhook": receiver.url}])
    assert (bad.error_field, good.status) == ("webhook", "done")
    assert "private" not in bad.error
    for more in ({}, {"background": True}):
        with pytest.raises(openai.BadRequestError, match=words):
            api.responses.create(model="any", input="a", extra_body=hook, **more)
    with pytest.raises(openai.BadRequestError, match=words):
        api.completions.create(model="any", prompt=["a", "b"], extra_body=hook)
    batch = await_batch(api, start_batch(api, [row("1", "a", **hook), row("2", "a")]))
    (line,) = lines(api, batch.error_file_id)
    assert (line["custom_id"], words in line["error"]["message"]) == ("1", True)
    link.call("XADD", link.keys["in"], "*", "id", "x", "prompt", "a", "webhook", hook["webhook"])
    added = eventually(lambda: read_results(link, ["x"]).get("x"))
    assert (added.error_code, added.error_field) == ("unsupported", "webhook")
    eventually(lambda: receiver.calls)
    assert not link.call("HGET", link.keys["stats"], "webhooks_dropped")


def test_webhook_with_no_address_is_refused_before_any_runner_has_come(client):
    for url in ("http://", "http:///a", "http://a b/", "http://a:0", "http://a:99999", "http://["):
        with pytest.raises(InvalidRequest, match="'webhook' is not a URL"):
            client.submit("a", webhook=url)


def test_only_listed_hosts_are_targets():
    hosts = AllowedHosts("Hooks.test, [::1]:81")
    for url in ("https://hooks.test/a", "http://HOOKS.test:9/", "http://[::1]:81"):
        assert hosts.check(url) in ("hooks.test:443", "hooks.test:9", "::1:81")
    for url in (
        "http://hooks.test@other.test/",
        "http://hooks.test.other.test/",
        "http://other.test#@hooks.test",
        "http://[::1]/",
        "http://[",
    ):
        with pytest.raises(InvalidRequest):
            hosts.check(url)
    with pytest.raises(SetupError, match="HOST:PORT"):
        Webhooks(JobsSettings(webhook_hosts="http://hooks.test/", webhook_secret="s"))


def test_runner_runs_no_function_but_its_own(services, link, receiver, tmp_path, caplog):
    jobs, called = rq_queue(link, "webhooks"), tmp_path / "called"
    job = jobs.enqueue("os.mkdir", str(called), on_failure=Callback("no_such_module.callback"))
    Queue(jobs.name, jobs.connection).enqueue("os.mkdir", str(called))  # with pickle
    jobs.enqueue(DELIVER_WEBHOOK, "msg_1", receiver.url, "{}")
    services.jobs(**receiver.settings)
    eventually(lambda: receiver.calls)
    assert job.get_status() == "queued"
    assert "no_such_module" not in caplog.text
    assert not called.exists()


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "with --rq-redis"])
def test_runner_works_on_a_cluster(tmp_path, redis_url, queue, link, receiver, beside, caplog):
    options = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    with RedisServer(tmp_path, *options) as cluster, Services(cluster.url, queue) as services:
        cluster.admin.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        roles = Roles(cluster.url, queue)
        services.callback(roles.close)
        eventually(lambda: cluster.admin.cluster("info")["cluster_state"] == "ok")
        roles.aggregator()
        roles.worker(alias="any")
        services.jobs(rq_redis=redis_url if beside else None, **receiver.settings)
        api = services.gateway().api()
        batch = await_batch(api, start_batch(api, [row("1", "a", webhook=receiver.url)]))
        assert batch.request_counts.completed == 1
        eventually(lambda: receiver.calls)
        if beside:
            jobs = rq_queue(link, "batches")
            assert eventually(jobs.finished_job_registry.get_job_ids) == [batch.id]
            progress = {"status": "completed", "total": 1, "completed": 1, "failed": 0}
            assert jobs.fetch_job(batch.id).meta == progress
            assert jobs.started_job_registry.get_job_ids() == []
        assert not cluster.admin.keys("rq:*")
        assert "trying again" not in caplog.text

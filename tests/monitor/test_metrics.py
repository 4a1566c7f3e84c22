"""/metrics, and the Prometheus files that read it."""

import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.http.services import Services
from tests.monitor.states import await_sealed
from tests.support.programs import require
from tests.support.servers import RedisServer

ROOT = Path(__file__).parents[2]
PROMETHEUS = ROOT / "deploy" / "prometheus"


def promtool(*args, **options):
    done = subprocess.run(
        [require("promtool"), *args], cwd=PROMETHEUS, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def value(text, name, /, **labels):
    (found,) = (
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
    return found


def test_metrics_follow_the_conventions_and_the_queue(services, roles, client, link, queue):
    http, tenant = services.gateway().http, 'a"b\\c{} é'
    roles.aggregator()
    handles = [client.submit("one two", tenant=tenant, priority="bulk") for _ in range(3)]
    await_sealed(link, 3)
    waiting = http.get("/metrics").text
    assert value(waiting, "blockq_backlog_requests", queue=queue, priority="bulk") == 3
    assert value(waiting, "blockq_tenant_backlog_requests", tenant=tenant) == 3
    assert value(waiting, "blockq_workers") == 0

    handles.pop().cancel()
    roles.worker()
    seconds = sum(handle.result(60).total_ms for handle in handles) / 1000
    done = http.get("/metrics").text
    assert value(done, "blockq_requests_total", status="done") == 2
    assert value(done, "blockq_requests_total", status="cancelled") == 1
    assert value(done, "blockq_completion_tokens_total") == 4
    assert value(done, "blockq_request_duration_seconds_bucket", priority="bulk", le="1000.0") == 2
    assert (
        abs(value(done, "blockq_request_duration_seconds_sum", priority="bulk") - seconds) < 0.002
    )
    assert value(done, "blockq_worker_info", model="blockq:echo") == 1
    for text in (waiting, done):
        promtool("check", "metrics", input=text)


def test_scrape_says_that_redis_is_down(tmp_path):
    with RedisServer(tmp_path) as server, Services(server.url, "default") as services:
        http = services.gateway().http
        assert value(http.get("/metrics").text, "blockq_redis_up") == 1
        server.kill()
        assert value(http.get("/metrics").raise_for_status().text, "blockq_redis_up") == 0


def test_each_alert_fires_when_it_should():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")
    tests = (PROMETHEUS / "alerts.test.yml").read_text()
    (group,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == set(re.findall(r'"(Blockq\w+)"', tests))


def test_alerts_and_manual_name_the_metrics_that_there_are(services):
    def named(path):
        return set(re.findall(r"\bblockq_\w+", path.read_text()))

    served = set(re.findall(r"# TYPE (\w+)", services.gateway().http.get("/metrics").text))
    assert named(PROMETHEUS / "alerts.yml") <= served
    assert named(ROOT / "docs" / "monitoring.md") == served

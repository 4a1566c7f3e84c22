import subprocess
import sys

import pytest
import redis
from rq import Queue
from rq.serializers import JSONSerializer

from blockq import jobs
from blockq.store.link import Link

WORKER = """
import sys, redis, rq
sys.modules["torch"] = None
connection = redis.Redis.from_url(sys.argv[1])
rq.Worker.subscribe = lambda _: None  # or RQ takes a minute to exit, waiting for that thread
rq.Worker([sys.argv[2]], connection=connection, serializer="json").work(burst=True)
"""


@pytest.fixture
def own(redis_url, queue, monkeypatch):
    monkeypatch.delenv("BLOCKQ_REDIS", raising=False)
    monkeypatch.setenv("BLOCKQ_QUEUE", queue)
    with redis.Redis.from_url(redis_url) as connection:
        yield Queue(f"own-{queue}", connection, serializer=JSONSerializer)


def test_stock_rq_worker_runs_both_functions_without_torch(own, echo_pipeline, redis_url):
    one = own.enqueue(jobs.generate, "a b c", max_tokens=2)
    many = own.enqueue("blockq.jobs.generate_many", ["a b", {"prompt": "c d"}, ""], max_tokens=1)
    bad = own.enqueue(jobs.generate, "a", logprobs=1)
    subprocess.run([sys.executable, "-c", WORKER, redis_url, own.name], check=True)
    assert one.return_value()["text"] == "a b"
    assert [(r["status"], r["text"]) for r in many.return_value()] == [
        ("done", "a"),
        ("done", "c"),
        ("error", ""),
    ]
    assert many.get_meta() == {"total": 3, "completed": 2, "failed": 1}
    assert "RequestFailed" in bad.latest_result().exc_string


def test_retry_finds_its_earlier_work_but_a_new_job_does_not(own, gate):
    job = own.enqueue(jobs.generate_many, ["a", "b"], job_id="nightly")
    assert job.perform() == own.fetch_job("nightly").perform()
    assert len(gate.seen) == 2
    again = own.enqueue(jobs.generate_many, ["c"], job_id="nightly")
    assert again.perform()[0]["text"] == "c"


def test_connection_of_rq_is_reused_with_its_password_and_database(own_redis):
    own_redis.admin.config_set("requirepass", "p@ss/word")
    connection = redis.Redis("127.0.0.1", own_redis.port, db=3, password="p@ss/word")
    connection.set("here", "yes")
    assert Link(jobs._url_of(connection)).call("GET", "here") == b"yes"

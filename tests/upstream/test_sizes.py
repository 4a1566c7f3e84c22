"""What a server's cache holds, and what one tenant's large calls may take of a worker."""

from types import SimpleNamespace

from blockq.settings.engine import EngineSettings
from blockq.store.queue import roster
from blockq.worker.engine.upstream.discovery import _vllm_cache
from blockq.worker.engine.upstream.flow.send_queue import SendQueue
from blockq.worker.engine.upstream.server import UpstreamServer
from blockq.worker.engine.upstream.subtasks.pooling import Pooling
from tests.engine.driving import task


def test_size_of_vllms_cache_is_read_from_its_metrics():
    line = 'vllm:cache_config_info{block_size="32",mamba_block_size="None",num_gpu_blocks="10"%s} 1'
    assert _vllm_cache("# HELP vllm:cache_config_info\n" + line % "") == 320
    assert _vllm_cache(line % ',kv_cache_size_tokens="300"') == 300
    assert _vllm_cache("") == 0


def test_cache_of_one_server_counts_once_for_all_its_workers(monkeypatch):
    def report(name, url):
        owner = url and UpstreamServer(EngineSettings(model="m", upstream=url)).identity
        return SimpleNamespace(name=name, kv_tokens=1000, kv_owner=owner)

    urls = ["http://localhost:8000", "http://127.0.0.1:8000/v1", "http://localhost:8001", "", ""]
    monkeypatch.setattr(roster, "workers_of", lambda *_: list(map(report, "abcde", urls)))
    assert roster.kv_tokens_of(None, "") == 4000


def test_large_calls_of_one_tenant_are_spread_out_and_bounded_in_flight():
    queue, flying = SendQueue(), set()

    def add(tenant, size):
        subtask = Pooling(SimpleNamespace(), task(embed="a", tenant=tenant))
        subtask.size = size
        queue.line.add(subtask, subtask, subtask.task.request, 1)

    def send(now):
        sent = []
        while subtask := queue.pop(flying, now):
            flying.add(subtask)
            sent.append(subtask.task.request.tenant)
        return sent

    for _ in range(10):
        add("ann", 16 << 20)
    assert send(0) == ["ann"]
    for _ in range(3):
        add("bob", 100)
    assert send(0.01) == ["bob"] * 3
    assert [len(send(second)) for second in range(1, 6)] == [1, 1, 1, 0, 0]
    flying.clear()
    assert send(6) == ["ann"]

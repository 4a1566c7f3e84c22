"""Busy workers split the cores, and one that is alone has them all."""

from types import SimpleNamespace

import pytest
import torch

from blockq.protocol.errors import SetupError
from blockq.protocol.request import parse_request
from blockq.settings.engine import EngineSettings
from blockq.settings.queue import WorkerSettings
from blockq.store.link import Link
from blockq.store.queue.roster import live_workers
from blockq.worker import cores
from blockq.worker.cores import SharedCores
from blockq.worker.engine.contract import Share, Task
from blockq.worker.engine.factory import build_engine
from blockq.worker.service import Worker
from tests.http.services import GatedEngine
from tests.support.tiny_encoders import tiny_encoder
from tests.support.tiny_models import tiny_model


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(cores, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def test_only_busy_workers_count(tmp_path, clock):
    one, other, _ = (SharedCores(str(tmp_path / "cores")) for _ in range(3))
    assert one.begin_step() == Share(1, 0)
    assert (other.begin_step(), one.begin_step()) == (Share(2, 1), Share(2, 0))
    one.end_step()
    assert other.begin_step().busy == 2  # its next step may follow at once
    clock.now += 0.1
    assert other.begin_step() == Share(1, 0)
    clock.now += 6  # as if it had been killed in that step
    assert one.begin_step() == Share(1, 0)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 13])
@pytest.mark.parametrize("busy", [1, 2, 3, 5])
def test_shares_add_up_to_the_cores(count, busy):
    threads = [Share(busy, rank).threads(count, count) for rank in range(busy)]
    assert sum(threads) == max(count, busy) and max(threads) - min(threads) <= 1


def test_file_with_other_content_is_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(SetupError, match="something else"):
        SharedCores(str(path))
    assert path.read_text() == "mine"


def test_engine_is_told_when_its_share_changes(tmp_path, clock, roles, client):
    engine, shares, path = GatedEngine(), [], str(tmp_path / "cores")
    engine.share_cores = shares.append
    worker = Worker(Link(roles.url, roles.queue), engine, WorkerSettings(), cores=SharedCores(path))
    roles.aggregator()
    roles._start(live_workers, worker.run)
    client.generate("alone")
    SharedCores(path).begin_step()
    client.generate("beside another")
    clock.now += 6
    client.generate("alone again")
    assert [share.busy for share in shares] == [2, 1]


@pytest.mark.parametrize("fields", [{"prompt": "One, two", "max_tokens": 4}, {"embed": "One, two"}])
def test_engines_take_fewer_threads_and_answer_alike(fields, models, monkeypatch):
    generates = "prompt" in fields
    folder = tiny_model("llama", models) if generates else tiny_encoder("bert", models)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    before, taken, take = torch.get_num_threads(), [], torch.set_num_threads
    engine = build_engine(EngineSettings(model=str(folder), dtype="float32"))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: taken.append(count) or take(count))

    def answer(share):
        engine.share_cores(share)
        engine.add([engine.prepare(Task(1, parse_request(fields | greedy)))])
        while not (events := engine.step()):
            pass
        return events[0].choices[0]["text"] if generates else list(events[0].vector)

    greedy = {"temperature": 0} if generates else {}
    try:
        shared = answer(Share(2, 0))
        assert taken == [1]
        assert answer(Share(1, 0)) == pytest.approx(shared, abs=1e-5)
        assert not generates or taken == [1, 2]
    finally:
        engine.close()
        take(before)

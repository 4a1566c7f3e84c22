"""`blockq up` with several models, and the example that uses it."""

import runpy
import sys
from pathlib import Path

import pytest

from blockq import Client
from blockq.protocol.errors import SetupError
from blockq.store.link import Link
from blockq.store.queue.models import add_model, read_catalog
from blockq.store.queue.results import find
from blockq.supervisor import plan
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from tests.support.servers import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "answer_from_documents.py"
ROLES = {role: f"blockq:echo/{role}" for role in ("generator", "embedder", "reranker")}


def test_example_embeds_reranks_and_answers_against_one_up(start, command, monkeypatch, capsys):
    up = start("up", "--port", 0, *(f"--model={name}" for name in ROLES.values()))
    up.ready()
    flags = [f"--{role}={name}" for role, name in ROLES.items()]
    monkeypatch.setattr(sys, "argv", ["example", "bakery closed on which day", *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    _, source, answer = capsys.readouterr().out.splitlines()
    assert source == "  source: The bakery on Harbour Street is closed on Mondays."
    assert "Mondays" in answer
    status = command("status", "--json").rows[0]
    done = {each["model"]: each["totals"]["done"] for each in status["models"]}
    assert [done[name] for name in ROLES.values()] == [1, 9, 4]
    assert status["health"] == "ok"


def test_model_of_an_earlier_start_is_dropped_unless_requests_wait_for_it(tmp_path, caplog):
    def pipeline(*models):
        return Pipeline(Plan.of(tmp_path, workers=0).serving(models))

    with pipeline("first") as running, Client(running.url) as client:
        link = Link(running.url)
        for name in ("needed", "spare"):
            add_model(link, name)
        handle = client.submit("hi", model="needed")
        eventually(lambda: find(link, handle.id).stage == "sealed")
    with pytest.raises(SetupError, match="requests wait for 'needed'"), pipeline("needed"):
        pass
    with pipeline("first") as running:
        assert read_catalog(running.link).names == ["needed"]
    assert "requests wait for 'needed'" in caplog.text


def test_each_model_has_all_cores_and_a_share_of_each_gpu(monkeypatch):
    def workers(*names):
        environments = Plan().serving(["a", "b", "a"]).worker_environments("cores")
        return [tuple(each.get(name) for name in names) for each in environments]

    monkeypatch.setattr(plan, "_visible_gpus", list)
    names = "BLOCKQ_MODEL", "BLOCKQ_EXTRA_MODEL", "BLOCKQ_THREADS", "BLOCKQ_CORES_FILE"
    assert workers(*names) == [("a", "False", "", "cores"), ("b", "True", "", "cores")]
    monkeypatch.setattr(plan, "_visible_gpus", lambda: ["0", "1"])
    on_gpus = workers("BLOCKQ_MODEL", "CUDA_VISIBLE_DEVICES", "BLOCKQ_GPU_SHARE")
    assert on_gpus == [(model, gpu, "0.5") for model in "ab" for gpu in "01"]

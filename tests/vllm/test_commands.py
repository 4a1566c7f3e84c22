"""Whole commands, with the stand-in as `vllm`."""

from dataclasses import replace
from pathlib import Path

import pytest

import blockq
from blockq.protocol.errors import SetupError
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.settings.queue import WorkerSettings
from blockq.store.queue.roster import live_workers
from blockq.worker.engine.factory import build_engine
from blockq.worker.service import Worker
from tests.cli.shell import alive, json_lines
from tests.support.servers import eventually


def test_run_needs_no_flag_on_a_gpu_and_resumes_without_a_server(command, vllm, gpus, model):
    gpus(1)
    Path("table.csv").write_text("prompt\na\nb\n")
    words = "run", "table.csv", "--model", model(), "--max-tokens", 2, "-o", "out.jsonl"
    first = command(*words)
    assert "with vLLM, since there is a GPU" in first.err
    assert [row["text"] for row in json_lines(Path("out.jsonl").read_text())] == ["A", "B"]
    assert not any(map(alive, vllm.starts[0]["pids"]))
    assert command(*words, "--engine-args", "--enforce-eager").status == 0
    assert len(vllm.starts) == 1


def test_embedder_runs_beside_a_generator_on_split_gpus(vllm, gpus, model):
    gpus(2)
    models = [model(), model("embedder", modules=[{"path": ""}], config={"num_attention_heads": 3})]
    with blockq.local(models, tensor_parallel=2) as client:
        assert client.generate("a", max_tokens=1).text == "A"
        assert list(client.embed(["a"])[0]) == pytest.approx([0.6, 0.8])
    assert [start["CUDA_VISIBLE_DEVICES"] for start in vllm.starts] == ["0,1"] * 2
    splits = {x["words"][1]: "--tensor-parallel-size" in x["words"] for x in vllm.starts}
    assert [splits[name] for name in models] == [True, False]


def test_nothing_is_left_after_the_worker_is_killed(start, vllm, model, link, redis_url, queue):
    flags = "--engine", "vllm", "--engine-path", vllm.program, "--model", model()
    worker = start("worker", "--redis", redis_url, "--queue", queue, *flags)
    eventually(lambda: live_workers(link))
    worker.kill()
    (server,) = vllm.starts
    eventually(lambda: not any(map(alive, [server["group"], *server["pids"]])), seconds=10)
    assert not Path(server["socket"]).parent.exists()


def test_engines_share_a_queue_if_they_have_the_same_files(link):
    def join(sample, files):
        engine = build_engine(EngineSettings(model=ECHO_MODEL))
        engine.info = replace(engine.info, identity=sample, identities={ECHO_MODEL: files})
        Worker(link, engine, WorkerSettings())._lease.renew()
        return engine.info.identity

    assert join("ours", "files") == join("vllm's", "files") == "ours"
    with pytest.raises(SetupError, match="stop its workers first"):
        join("vllm's", "other files")

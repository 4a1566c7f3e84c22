"""The engine with its child process, for which a stand-in serves."""

import asyncio
import logging
import os
import signal
import stat
import threading
from pathlib import Path

import pytest

from blockq.protocol.errors import SetupError, Unavailable
from blockq.settings.engine import EngineSettings
from blockq.worker.engine import factory
from blockq.worker.engine.echo import EchoEngine
from blockq.worker.engine.vllm import watch
from tests.cli.shell import alive
from tests.engine.driving import add, finish, one, run, step
from tests.support.servers import eventually


def rows(*prompts, **fields):
    return [{"prompt": prompt, "max_tokens": 4, **fields} for prompt in prompts]


def hold(engine, vllm, count, **fields):
    """Returns once the server has as many calls as the engine will send."""
    before = len(vllm.calls)
    outcomes = add(engine, *rows(*(f"hold {at}" for at in range(count)), **fields))
    step(engine, outcomes)
    eventually(lambda: step(engine, outcomes) or len(vllm.calls) - before >= engine.load().running)
    return outcomes


def is_gone(start):
    return not any(map(alive, start["pids"]))


def test_server_is_private_shows_its_loading_and_ends_with_the_engine(build, vllm, model, caplog):
    caplog.set_level(logging.INFO, "blockq")
    engine = build(lora=f"tuned={model('tuned', adapter_config={'r': 4})}")
    (start,) = vllm.starts
    folder = Path(start["socket"]).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and "--port" not in start["words"]
    assert start["group"] != os.getpgid(0) and start["VLLM_NO_USAGE_STATS"] == "1"
    assert "with vLLM, since --engine vllm" in caplog.text
    assert "vLLM: Loading weights" in caplog.text
    assert (engine.info.kinds, engine.info.adapters) == (("generate",), ("tuned",))
    assert one(engine, prompt="a", max_tokens=1, model="tuned").text == "A"
    assert vllm.calls[0]["model"] == "tuned"
    engine.close()
    eventually(lambda: is_gone(start), seconds=10)
    assert not folder.exists()


def test_bulk_fills_the_batch_and_leaves_room_for_a_chat(build, vllm):
    engine = build(max_sequences=320)
    outcomes = hold(engine, vllm, 400, priority="bulk")
    assert len(vllm.calls) == 300
    chat = add(engine, *rows("chat", priority="interactive"))
    outcomes |= chat
    eventually(lambda: step(engine, outcomes) or all(each.end for each in chat.values()))
    assert (vllm.calls[0]["priority"], vllm.calls[-1]["priority"]) == (1, -1)
    (vllm.folder / "go").touch()
    assert all(each.text for each in finish(engine, outcomes))
    assert len(vllm.calls) == 401  # none was lost at the server's short backlog


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_server_that_dies_or_freezes_is_started_again(build, vllm, number):
    engine = build(stall_seconds=1)
    outcomes = hold(engine, vllm, 5)
    os.kill(vllm.starts[-1]["pids"][0], number)
    (vllm.folder / "go").touch()
    assert [each.text for each in finish(engine, outcomes)] == [f"HOLD {at}" for at in range(5)]
    assert is_gone(vllm.starts[0])


def test_server_that_computes_nothing_is_started_again(build, vllm, caplog):
    engine = build(stall_seconds=1)
    outcomes = add(engine, *rows("hang"))
    eventually(lambda: step(engine, outcomes) or len(vllm.starts) > 1)
    assert "computed nothing for 1 s" in caplog.text


def test_server_that_neglects_its_health_check_is_kept_while_it_answers(monkeypatch):
    async def unanswered(*_):
        return False

    monkeypatch.setattr(watch, "is_healthy", unanswered)
    silences = [1e-9, 1e-9, 1e-9, 99.0, 0.0]
    asyncio.run(watch._until_unhealthy(None, 0.001, 1, lambda: silences.pop(0)))
    assert not silences


def test_idle_server_is_started_again_until_it_cannot_start(build, vllm, monkeypatch):
    monkeypatch.setattr("blockq.worker.engine.vllm.keeper._TRIES_TO_RESTART", 1)
    engine = build()
    os.kill(vllm.starts[0]["pids"][0], signal.SIGKILL)
    eventually(lambda: len(vllm.starts) == 2 and not engine.load().paused)
    (vllm.folder / "broken").touch()
    os.kill(vllm.starts[1]["pids"][0], signal.SIGKILL)
    eventually(engine.busy)
    with pytest.raises(SetupError, match="out of memory"):
        engine.step()


def test_request_that_keeps_killing_the_server_fails_alone(build, vllm, caplog):
    prompts = [f"p{at}" for at in range(40)]
    bad, *good = run(build(), *rows("crash", *prompts))
    assert bad.end.error_code == "upstream_error" and "again and again" in bad.end.error
    assert [each.text for each in good] == [prompt.upper() for prompt in prompts]
    assert sum(call["prompt"] == "crash" for call in vllm.calls) == 5


def test_server_that_cannot_start_gives_its_cause_and_auto_falls_back(
    build, vllm, gpus, model, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "blockq")
    monkeypatch.setattr(factory, "_native_engine", EchoEngine)
    (vllm.folder / "broken").touch()
    gpus(1)
    monkeypatch.setattr("blockq.worker.engine.vllm.engine.has_gpu_torch", lambda: True)
    cause, folder = "vLLM cannot start: torch.OutOfMemoryError: CUDA out of memory.", model()
    for given in ({}, {"engine": "auto", "engine_args": "--typo"}):
        with pytest.raises(SetupError) as raised:
            build(model=folder, **given)
        assert str(raised.value) == cause
    assert isinstance(build(model=folder, engine="auto"), EchoEngine)
    assert f"with blockq's own engine, since {cause}" in caplog.text
    eventually(lambda: all(map(is_gone, vllm.starts)), seconds=10)


def test_auto_takes_a_cpu_only_for_a_model_that_vllm_lacks(build, vllm, gpus, monkeypatch):
    taken = []
    monkeypatch.setattr(factory, "_native_engine", lambda x: taken.append(x) or EchoEngine(x))
    gpus(1)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.13.0+cpu")
    (vllm.folder / "broken").touch()
    with pytest.raises(SetupError, match="out of memory"):
        build(engine="auto")
    build(engine="auto", model="/absent/model.gguf")
    assert [each.device for each in taken] == ["cpu"]


def test_server_that_dies_of_any_call_is_given_up(build, vllm, monkeypatch):
    monkeypatch.setattr("blockq.worker.engine.vllm.keeper._FRUITLESS_STARTS", 2)
    engine = build()
    (vllm.folder / "frail").touch()
    with pytest.raises(SetupError, match="answered no call in 2 starts: it exited with status 1"):
        run(engine, *rows("a"))


def test_worker_that_is_told_to_stop_does_not_wait_for_the_loading(vllm, model):
    (vllm.folder / "slow").touch()
    settings = EngineSettings(model=model(), engine="vllm", engine_path=str(vllm.program))
    stop = threading.Event()
    threading.Thread(target=lambda: eventually(lambda: vllm.starts) and stop.set()).start()
    with pytest.raises(Unavailable):
        factory.build_engine(settings, stop=stop)
    eventually(lambda: is_gone(vllm.starts[0]), seconds=10)

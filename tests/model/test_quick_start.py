"""A start leaves out only what it does not need, or what an earlier one has found out."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.factory import build_engine
from blockq.worker.model import probe, proof
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner
from blockq.worker.model.source.memo import Memo
from blockq.worker.model.stock import quick_import
from blockq.worker.model.stock.pretrained import _EmptyStaysEmpty
from tests.support.tiny_encoders import tiny_encoder, write_modules
from tests.support.tiny_models import tiny_model

IN_A_NEW_PROCESS = """
import builtins, json, sys
from blockq.worker.model.stock.quick_import import quick_imports
plain = builtins.__import__
with quick_imports():
    from blockq.settings.engine import EngineSettings
    from blockq.worker.model import load, probe
    module = load.load_model(EngineSettings(model=sys.argv[1], device="cpu")).stored
    print(json.dumps(probe.plain_logits(module).tolist()))
assert builtins.__import__ is plain and "_dynamo" not in vars(sys.modules["torch"])
assert not {"accelerate", "sympy", "torch._dynamo", "torch.distributed.tensor"} & set(sys.modules)
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(proof, "_LEAST_PARAMETERS", 0)
    return tmp_path / "state/blockq"


@pytest.fixture
def settings(models, tmp_path):
    folder = shutil.copytree(tiny_model("llama", models), tmp_path / "model")
    return EngineSettings(model=str(folder), device="cpu", dtype="float32")


@pytest.fixture
def checks(monkeypatch):
    """Has an entry for each time that plain transformers is asked."""
    calls = []
    for name in ("plain_logits", "plain_outputs"):
        plain = getattr(probe, name)
        monkeypatch.setattr(probe, name, lambda *a, plain=plain: calls.append(1) or plain(*a))
    return calls


def start(settings):
    loaded = load_model(settings)
    runner = build_runner(loaded, settings)
    return runner.path, probe.packed_logits(runner, probe.probe_tokens(loaded.config))


def test_model_loads_the_same_without_the_imports_for_training(settings, state):
    printed = subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS, settings.model])
    expected = probe.plain_logits(load_model(settings).stored)
    torch.testing.assert_close(torch.tensor(json.loads(printed)), expected)
    assert len(list((state / "imports").iterdir())) == 2


def test_postponed_name_works_as_the_real_one():
    postponed = quick_import._Postponed("Fraction", (), {"__module__": "fractions"})
    assert postponed(1, 2) == Fraction(1, 2)
    assert isinstance(Fraction(1), postponed) and not isinstance(1, postponed)
    assert quick_import._UnloadedCompiler().config is sys.modules["torch._dynamo.config"]


def test_index_of_families_is_built_again_only_once_a_source_has_changed(tmp_path):
    (source := tmp_path / "models/llama/modeling_llama.py").parent.mkdir(parents=True)
    built, index = [], {frozenset({"torch"}): {"llama": {"A", "B"}}, frozenset(): {}}
    for text in ("old", None, "newer"):
        if text:
            source.write_text(text)
        quick_import._stamp.cache_clear()
        assert quick_import._index(lambda *_: built.append(1) or index, source.parents[1]) == index
    assert len(built) == 2


def test_second_start_skips_the_check_and_computes_the_same(settings, checks):
    (path, first), (again, second) = start(settings), start(settings)
    assert len(checks) == 1 and path == again and path.startswith("fused")
    assert torch.equal(first, second)


def test_second_start_of_an_embedder_skips_the_check(models, tmp_path, checks):
    folder = shutil.copytree(tiny_encoder("bert", models), tmp_path / "model")
    write_modules(folder, {"pooling_mode_mean_tokens": True})
    engines = [build_engine(EngineSettings(model=str(folder), device="cpu")) for _ in range(2)]
    for engine in engines:
        engine.close()
    assert len(checks) == 1 and engines[0].info == engines[1].info


@pytest.mark.parametrize("change", ["weights", "tokenizer", "flag", "code", "torch", "cpu"])
def test_any_change_has_the_model_checked_again(settings, checks, monkeypatch, change):
    start(settings)
    if change == "weights":
        with open(Path(settings.model, "model.safetensors"), "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\1")
    elif change == "tokenizer":
        with open(Path(settings.model, "tokenizer.json"), "a") as file:
            file.write(" ")
    elif change == "flag":
        settings = replace(settings, dtype="bfloat16")
    elif change == "code":
        monkeypatch.setattr(proof, "_own_code", list)
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", torch.__version__ + ".1")
    else:
        monkeypatch.setattr(proof, "cpu_flags", lambda: {"other"})
    start(settings)
    assert len(checks) == 2


def test_path_that_has_failed_its_check_is_not_trusted_next_time(settings, monkeypatch):
    def check(_, runner):
        if runner.path.startswith("fused"):
            raise CannotPack("it differs")

    monkeypatch.setattr(probe.Reference, "check", check)
    assert [start(settings)[0].partition(",")[0] for _ in range(2)] == ["general", "general"]


def test_stored_memo_opens_unless_it_is_stale_damaged_or_of_a_later_format(state):
    shutil.copytree(Path(__file__).parents[1] / "samples/memo-1", state.parent)
    memo, (path,) = Memo("checks", "subject", "stamp"), (state / "checks").iterdir()
    assert (memo.read(), Memo("checks", "subject", "other").read()) == ("passed", None)
    whole = path.read_bytes()
    later, altered = whole.replace(b'"format":1', b'"format":2'), whole.replace(b"pas", b"mis")
    for content in (later, altered, whole[:20], b"", b"[]", whole.replace(b"pas", b"\xff")):
        path.write_bytes(content)
        assert memo.read() is None


def test_memo_with_nowhere_to_lie_is_no_error(state):
    state.parent.touch()
    (memo := Memo("checks", "subject", "stamp")).write("passed")
    assert memo.read() is None


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32])
def test_shortened_operations_give_the_shapes_and_types_of_torch(dtype):
    def results():
        with torch.device("meta"):
            steps = torch.arange(0, 9, 2, dtype=dtype)
            made = [steps, steps / 4, 10**steps, 1.0 / steps, steps / torch.ones(3, 1)]
        made.append(torch.empty_like(steps, device="cpu"))
        return [(each.shape, each.dtype, each.device) for each in made]

    with _EmptyStaysEmpty():
        shortened = results()
    assert shortened == results()

"""Whole steps on the CUDA path, its graphs, and its ways of falling back."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local.startup import continuous_engine
from blockq.worker.kernels.cuda.attention import PagedAttention
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda import branches, checks, graphs
from blockq.worker.model.cuda.graphs import Graphs, bucket_sizes
from blockq.worker.model.cuda.kv import TritonKV
from blockq.worker.model.cuda.layout import StepColumns, StepSize
from blockq.worker.model.cuda.paths import TritonPath
from blockq.worker.model.cuda.runner import CudaRunner
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_cuda_runner
from blockq.worker.scheduling.chunk import Chunk
from tests.engine import driving
from tests.support.tiny_models import tiny_model

FUSED, GENERAL = "fused, Triton attention", "general, Triton attention"
# The interpreter runs one program at a time, and there is one for each head.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
OVERRIDES = {"llama": {"rope_parameters": YARN, "mlp_bias": True}, "qwen3": {"head_dim": 24}}


@pytest.fixture
def build(device, models, monkeypatch):
    def build(name, layers=1, checks_attention=False, **given):
        if not checks_attention:  # that is slow under the interpreter, and has tests of its own
            monkeypatch.setattr(checks, "check_attention", lambda *_: None)
        overrides = FEW_HEADS | OVERRIDES.get(name, {}) | {"num_hidden_layers": layers}
        given = {
            "dtype": "float32",
            "kv_memory_mb": 1,
            "max_sequences": 2,
            "step_tokens": 2,
        } | given
        model = tiny_model(name, models / str(layers), **overrides)
        settings = EngineSettings(model=model, device=str(device), threads=1, **given)
        loaded = load_model(replace(settings, kv_dtype="auto"))  # which refuses FP8 on a CPU
        return loaded, build_cuda_runner(loaded, settings), settings

    return build


@pytest.mark.parametrize(("name", "path"), [("llama", FUSED), ("stablelm", GENERAL)])
def test_models_pass_the_start_up_checks_on_their_fastest_path(build, name, path):
    assert build(name, checks_attention=path == FUSED)[1].path == f"{path}, CUDA graphs"


def test_engine_gives_the_text_that_it_gives_on_the_cpu(build):
    loaded, runner, settings = build("mistral", max_sequences=4, step_tokens=16)
    rows = [
        {
            "prompt": prompt,
            "max_tokens": count,
            "ignore_eos": True,
            "logprobs": 0,
            "seed": 1,
            "temperature": count % 2,
        }
        for prompt, count in [("a" * 14, 6), ("a prompt past the window of 24", 3), ("c", 5)]
    ]
    engine = continuous_engine(loaded, runner, settings)
    outcomes = driving.run(engine, *rows)
    expected = driving.run(on_cpu := driving.build(settings.model, "cpu"), *rows)
    assert engine.info.path == f"{FUSED}, CUDA graphs, Triton sampling"
    assert runner.overlapped_replays == runner.steps - 1
    assert [each.tokens for each in outcomes] == [each.tokens for each in expected]

    forced = {"properties": {"key": {"type": "boolean"}}, "required": ["key"], "type": "object"}
    rows = [
        {"prompt": "a", "json_schema": forced | {"additionalProperties": False}, "temperature": 0},
        *({"prompt": "b", "labels": ["no", "not", "yes"], "scores": own} for own in (True, False)),
    ]
    outcomes, expected = driving.run(engine, *rows), driving.run(on_cpu, *rows)
    assert [each.text for each in outcomes] == [each.text for each in expected]
    assert outcomes[1].end.scores == pytest.approx(expected[1].end.scores, abs=1e-4)


def test_wrong_attention_kernel_is_reported_and_left_out(build, monkeypatch, caplog):
    right = PagedAttention.decode

    def wrong(*given):
        right(*given)
        given[-1].mul_(1.01)

    monkeypatch.setattr(PagedAttention, "decode", wrong)
    assert build("qwen2", checks_attention=True)[1].path == "general, torch attention"
    assert "without Triton kernels: its attention kernel differs" in caplog.text


def test_fused_layer_that_fails_leaves_the_stock_model_working(build, monkeypatch, caplog):
    monkeypatch.setattr(branches, "gate", lambda both, *_: both.chunk(2, 1)[0])
    assert build("qwen2", cuda_path="kernels")[1].path == GENERAL
    assert "without fused layers" in caplog.text


def test_graph_that_reads_stale_input_is_reported_and_left_out(build, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "recorder_for", lambda _: lambda work: (work(), lambda: None)[1])
    assert build("qwen2")[1].path == FUSED
    assert "without CUDA graphs: the graph for 1 tokens differs" in caplog.text


def test_start_captures_three_graphs_and_a_step_the_one_that_it_lacks(device, monkeypatch, caplog):
    kv, captured = TritonKV([LayerShape(1, 1, 16, 16)], 1024, torch.float32, device), []

    def record(work):
        if len(captured) == 4:
            raise torch.OutOfMemoryError
        captured.append(work)
        return work

    def body(_, plan):
        return plan.tokens[plan.rows, None] * torch.arange(4.0, device=device)

    monkeypatch.setattr(graphs, "recorder_for", lambda _: record)
    model = SimpleNamespace(body=body, head=lambda rows: rows)
    runner = CudaRunner(model, kv, 4096, EngineSettings(step_tokens=16384, max_sequences=1024), "")
    TritonPath(None, model, fp8=False).add_graphs(runner, 300)
    assert len(runner.graphs.sizes) == 107 and len(captured) == 3
    for length in (20, 21, 30, 31):  # two take the graph for 24 tokens; that for 32 fails
        logits = runner.forward([Chunk([length] * length, 0, [0, 1], 1)])
        assert logits.tolist() == [[0, length, 2 * length, 3 * length]] and len(captured) == 4
    assert caplog.text.count("without the CUDA graph for 32 tokens") == 1


def test_fp8_pages_take_a_quarter_of_float32(build, device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no FP8")
    runner = build("qwen3", kv_dtype="fp8", cuda_path="kernels")[1]
    assert runner.path == f"{FUSED}, FP8 KV"
    assert runner.page_count == 2**20 // (16 * 2 * 24)


def test_buckets_cover_every_step_with_little_padding():
    assert bucket_sizes(1) == [1] and bucket_sizes(5) == [1, 2, 4, 5]
    sizes = bucket_sizes(16384)
    for smaller, size in itertools.pairwise(sizes):
        assert size - smaller <= max(8, smaller // (8 if smaller < 1024 else 16))


def test_padding_writes_no_kv_and_keeps_nothing_of_a_larger_step(device):
    kv = TritonKV([LayerShape(1, 1, 16, 16)], 8, torch.float32, device)
    kv.stores[0].zero_()

    def body(kv, plan):
        rows = plan.tokens[:, None, None].float().expand(-1, 1, 16) + 1
        return kv.attend(plan, 0, rows, rows, rows, AttentionOptions(1))[plan.rows, 0]

    made = Graphs(SimpleNamespace(body=body), kv, StepSize(4, 4), graphs.recorder_for(device))
    first, replay = made.load(StepColumns([Chunk([10 + page], 0, [page], 1) for page in range(4)]))
    replay()
    before = kv.stores[0].clone()
    before[6, :, 0], before[7, :, :2] = 31, 41
    plan, replay = made.load(StepColumns([Chunk([30], 0, [6], 1), Chunk([40, 40], 0, [7], 1)]))
    replay()
    assert made.output[:2].tolist() == [[31] * 16, [41] * 16]
    assert torch.equal(kv.stores[0], before)
    assert plan is first, "a graph can only read the tensors that it was captured with"
    assert all(part.data_ptr() % 16 == 0 for part in plan)
    assert made.load(StepColumns([Chunk([1] * 5, 0, [0], 1)])) is None

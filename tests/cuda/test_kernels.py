"""The Triton kernels against the reference."""

import os
import random
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from blockq.worker.kernels.cuda import layers
from blockq.worker.kernels.cuda.attention import TILE_FIELDS, AttentionTiling
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda.checks import check_attention
from blockq.worker.model.cuda.kv import TritonKV
from blockq.worker.model.cuda.layout import Sections, StepColumns, lay_out, spans
from blockq.worker.model.kv import LayerShape
from blockq.worker.scheduling.chunk import Chunk

SMALL = LayerShape(2, 1, 16, 16)
CASES = {
    "one head each": (2, 2, 16, {}),
    "groups of three": (6, 2, 24, {}),
    "one group of twenty": (20, 1, 16, {}),
    "largest heads": (2, 1, 256, {}),
    "window": (4, 1, 32, {"window": 21}),
    "window of several blocks": (4, 1, 32, {"window": 100}),
    "soft cap": (2, 1, 32, {"softcap": 1.5}),
    "sinks": (4, 2, 16, {"sinks": True, "window": 5}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_reference_on_random_page_tables(device, case, dtype):
    if dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip(
            "the interpreter's bfloat16 products are wrong; these kernels are only compiled"
        )
    heads, kv_heads, size, given = CASES[case]
    if "sinks" in given:
        given = given | {"sinks": torch.linspace(-2, 4, heads, device=device, dtype=dtype)}
    draw = random.Random(f"{case}{dtype}").randrange
    decodes = [(0, 1), (63, 1), (draw(130, 200), 1), (draw(100, 130), 1, 6)]
    prefills = [(0, draw(2, 50)), (draw(17, 130), draw(33, 48))]
    step = [*prefills[:1], *decodes, *prefills[1:]]
    shape, options = LayerShape(heads, kv_heads, size, size), AttentionOptions(size**-0.5, **given)
    check_attention(shape, options, dtype, device, step, seed=draw(1000))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_a_value_reaches_later_tokens_and_no_earlier_ones(device):
    kv = TritonKV([SMALL], 1, torch.float32, device)
    query, key, value = (torch.ones(5, heads, 16, device=device) for heads in (2, 1, 1))
    value[3, 0, 7] = torch.nan
    plan = kv.plan([Chunk([0] * 5, 0, [0], 1)])
    output = kv.attend(plan, 0, query, key, value, AttentionOptions(0.25, softcap=5.0))
    assert output.flatten(1).isfinite().all(dim=1).tolist() == [True] * 3 + [False] * 2


def test_long_decode_is_split_many_ways_beside_short_ones(device):
    step = [(1500, 1), (3, 1), (20, 1)]
    check_attention(SMALL, AttentionOptions(0.25), torch.float32, device, step)


def test_attention_reads_and_writes_fp8_pages(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no FP8")
    step, options = [(70, 1), (20, 5)], AttentionOptions(0.25)
    check_attention(SMALL, options, torch.float16, device, step, fp8=True)


@pytest.mark.parametrize("seed", range(12))
def test_tiles_cover_each_context_once_and_read_a_shared_prefix_once_for_a_group(seed):
    draw, pages = random.Random(seed), iter(range(10**6))
    tiling, chunks, own_tokens = AttentionTiling(32, 16, 132), [], 0
    prefixes = [[next(pages) for _ in range(draw.randrange(40, 90))] for _ in range(3)]
    for _ in range(draw.choice([60, 300, 1024])):
        prefix, own = draw.choice(prefixes), draw.choice([0, 5, 16, 40, 40, 40, 40, 300])
        table = prefix + [next(pages) for _ in range(own // 16 + 1)]
        chunks.append(Chunk([0], 16 * len(prefix) + own, table, 1))
        own_tokens += own + 1
    step = StepColumns(chunks)
    numbers = lay_out(step, step.room, tiling)
    out = Sections(*(numbers[span] for span in spans(step.room, tiling)))
    decodes, stretches, read = out.decodes.reshape(-1, 3), [{} for _ in chunks], 0
    for section in (out.shared, out.own):
        tiles = section[1:].reshape(-1, TILE_FIELDS)[: section[0]]
        for first, count, pages_at, begin, end, part in tiles.tolist():
            read += end - begin
            used = slice(begin // 16, -(-end // 16))
            for token, _, parts in decodes[first : first + count].tolist():
                assert out.table[pages_at:][used].tolist() == chunks[token].pages[used]
                assert part < parts
                stretches[token][part] = begin, end
    for chunk, own in zip(chunks, stretches, strict=True):
        begins, ends = zip(*(own[part] for part in range(len(own))), strict=True)
        assert (*begins, chunk.start + 1) == (0, *ends)
    assert read <= own_tokens + (len(chunks) // 16 + 3) * 90 * 16


def test_norm_and_gate_match_torch(device):
    torch.manual_seed(0)
    residual, change = torch.randn(2, 3, 1100, device=device)
    weight, total = torch.randn(1100, device=device), residual + change
    normed = layers.add_norm(residual, change, weight, 0.01)
    torch.testing.assert_close(residual, total)
    torch.testing.assert_close(normed, torch.rms_norm(total, [1100], weight, 0.01))
    both, functions = torch.cat([total, change], 1), torch.nn.functional
    torch.testing.assert_close(layers.gate(both, "silu"), functions.silu(total) * change)
    expected = functions.gelu(total, approximate="tanh") * change
    torch.testing.assert_close(layers.gate(both, "gelu_tanh"), expected)


def test_pages_are_copied_read_and_written(device):
    kv = TritonKV([LayerShape(2, 1, 16, 16)] * 2, 4, torch.float32, device)
    before = kv.stores[0].normal_().clone()
    kv.write_pages([0, 1], kv.read_pages([3, 2]))
    kv.copy_page(3, 2)
    kv.copy_page(1, 3)
    kv.copy_page(2, 1)
    assert torch.equal(kv.read_pages(range(4)), before[[3, 3, 3, 2]].flatten(1).cpu())
    assert torch.equal(kv.layers[1][0][0], before[3, 2])


def test_kernels_compile_for_real_gpus_and_fit_the_shared_memory_of_small_ones(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.cuda.compile_ahead", "90", "--sizes", "75", "86"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    sources = "".join(path.read_text() for path in Path(layers.__file__).parent.glob("*.py"))
    assert set(re.findall(r"^90 (\w+)", done.stdout, re.M)) == set(
        re.findall(r"^ +(_\w+)\[", sources, re.M)
    )
    multiplying = {"_attend", "_attend_text", "_multiply", "_multiply_experts"}
    for small in ("75", "86"):
        assert multiplying <= set(re.findall(rf"^{small} (\w+)", done.stdout, re.M))


def test_extra_and_image_bring_the_triton_that_the_tests_install():
    """PyPI's torch names its Triton exactly. Its CPU build, which the tests have, names none."""
    root, brought = Path(__file__).parents[2], {"2.13.0": "3.7.1"}
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (version,) = set(re.findall(r"torch==([\d.]+)", (root / "Dockerfile").read_text()))
    major, minor, _ = map(int, version.split("."))
    assert f"torch>={major}.{minor},<{major}.{minor + 1}" in extras["worker"]
    tested = {each.partition(";")[0] for each in extras["dev"]}
    assert {f"torch=={version}", f"triton=={brought[version]}"} <= tested

import platform
import re
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer, LlamaConfig, MixtralConfig

from blockq.bench.compare import unbeaten
from blockq.bench.limit import ModelSize, Peaks
from blockq.bench.needs import label_need, schema_need
from blockq.bench.timing import Run
from blockq.bench.workloads import BenchRequest
from blockq.protocol.request import Request
from blockq.worker.engine.schemas.grammar import GrammarCompiler
from blockq.worker.kernels import levels
from tests.support.programs import require
from tests.support.tiny_models import tiny_model

SIZE = ModelSize(layers=2, layer_weights=100, head_weights=10, attention_width=0)
SLOW_SUMS, SLOW_READS = Peaks(flops=1, bytes=1e9), Peaks(flops=1e9, bytes=1)


def test_model_size_counts_the_matrices_of_dense_models_only():
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 10}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    layer = 2 * 8 * 8 + 2 * 8 * 4 + 3 * 8 * 16
    size = ModelSize.of(LlamaConfig(**shape, tie_word_embeddings=True))
    assert size == ModelSize(layers=2, layer_weights=2 * layer, head_weights=80, attention_width=8)
    assert ModelSize.of(MixtralConfig(**shape)) is None


def test_limit_is_the_slower_of_arithmetic_and_reading():
    rows, needs = [BenchRequest([1, 2, 3, 4, 5], 3)] * 2, [[1, 1, 1]] * 2
    shared_prompt, sampled = 4 * 100, 2 * 3 * (200 + 20)
    assert SIZE.limit_seconds(rows, needs, SLOW_SUMS) == shared_prompt + sampled
    assert SIZE.limit_seconds(rows, needs, SLOW_READS) == 3 * 220


@pytest.mark.parametrize(("tokens", "readings"), [(1, 1), (24, 1), (25, 2)])
def test_the_limit_lets_speculated_tokens_share_a_reading_of_the_weights(tokens, readings):
    rows, needs = [BenchRequest([1, 2], tokens)], [[1] * tokens]
    assert SIZE.limit_seconds(rows, needs, SLOW_READS, speculating=True) == readings * 220


def test_a_forced_token_takes_no_last_layer_no_logits_and_no_step():
    rows, needs = [BenchRequest([1], 9)], [[0, 0, 0.5]]
    assert SIZE.limit_seconds(rows, needs, SLOW_SUMS) == 2 * 100 + 200 + 10
    assert SIZE.limit_seconds(rows, needs, SLOW_READS) == 220


@pytest.mark.parametrize(
    ("labels", "best", "need"),
    [
        ([[1], [2]], [2], [0.2]),
        ([[1, 5, 6], [1, 7], [2]], [1, 5, 6], [0.2, 1, 1]),
        ([[9, 1, 5], [9, 2], [9, 3]], [9, 1, 5], [0, 0.3, 1]),
    ],
)
def test_labels_need_the_best_ones_tokens_and_few_logits_where_they_part(labels, best, need):
    assert label_need(labels, best, size=10) == need


def test_a_schema_needs_logits_only_where_it_leaves_a_choice(models):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("llama", models))  # a token for each byte
    compiler = GrammarCompiler(tokenizer, len(tokenizer), frozenset({tokenizer.eos_token_id}))
    grammar = compiler.compile(Request(json_schema={"enum": ["rain or snow", "rain or sun"]}))
    answer = compiler.tokenize('"rain or snow"')
    need, again = (schema_need(grammar, answer, len(tokenizer)) for _ in range(2))
    compiler.close()
    assert need == again == [0] * len('"rain or s') + [2 / len(tokenizer)]


def test_a_limit_that_any_turn_has_beaten_is_withheld():
    def turns(*seconds):
        return [(Run([], [], each), {}) for each in seconds]

    taken = {"blockq": turns(12, 13), "vllm": turns(20, 9.5)}
    assert unbeaten(9, taken) == (9, None)
    assert unbeaten(10, taken) == (None, "vllm was faster than the measured peaks allow")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 instructions")
@pytest.mark.parametrize("level", [level for level in levels.LEVELS if level != "portable"])
def test_the_loop_that_measures_the_peak_keeps_its_sums_in_registers(level):
    """With the sums in memory it reads a fraction of the peak. This needs no such CPU."""
    (library,) = Path(levels.__file__).parent.glob(f"_{level}.*.so")
    command = [require("objdump"), "--disassemble=arithmetic_rate._omp_fn.0", library]
    products = re.findall(
        r"(?:vfmadd|vdpbf16)\w+ +(\S+)", subprocess.check_output(command, text=True)
    )
    assert not [operands for operands in products if "(" in operands]
    assert len({operands.split(",")[-1] for operands in products}) >= 12

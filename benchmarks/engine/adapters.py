"""What LoRA adapters cost: four of rank 16 on all linear layers, mixed in one backlog."""

import json
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.common.figures import Figure
from benchmarks.common.harness import answer_all, run_parts, seconds

NAMES, RANK = "abcd", 16
SHAPES = ("squad", "math")  # they share no prefixes, which each adapter would compute for itself


def write_adapters(model, folder):
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    for name in NAMES:
        config = LoraConfig(r=RANK, lora_alpha=1, target_modules="all-linear")
        config.init_lora_weights = False
        adapted = get_peft_model(module, config)
        adapted.save_pretrained(f"{folder}/{name}")
        module = adapted.unload()
    return json.dumps([f"{name}={folder}/{name}" for name in NAMES])


def mixed(bench):
    def backlog(client, shape, names):
        rows = enumerate(bench.cold(bench.rows(shape)))
        requests = [row.fields() | {"model": names[at % len(names)]} for at, row in rows]
        return seconds(answer_all, client, requests)

    with tempfile.TemporaryDirectory() as folder:
        lora = write_adapters(bench.model, folder)
        with bench.pipeline() as (_, plain), bench.pipeline(lora=lora) as (_, adapted):
            times = {
                shape: bench.in_turns(
                    lambda shape=shape: backlog(plain, shape, [None]),
                    lambda shape=shape: backlog(adapted, shape, NAMES),
                )
                for shape in SHAPES
            }
    yield Figure.mean_ratio("throughput with four adapters / the model alone", times)


if __name__ == "__main__":
    run_parts(__doc__, mixed)

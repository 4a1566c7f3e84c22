"""vLLM on a GPU, for benchmarks.gpu. Prints the seconds of each run in work.json."""

import json
import os
import sys
import time
from pathlib import Path


def main(folder):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # it prints as it pleases
    # Without these, vLLM looks for the outside network.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    work = json.loads(Path(folder, "work.json").read_text())
    quantization = "fp8" if work["quantize"] == "fp8" else None
    llm = LLM(
        folder, load_format="dummy", quantization=quantization, kv_cache_dtype=work["kv_dtype"]
    )

    def generate(rows, json_schema=None, **fields):
        def sampling(count):
            schema = json_schema and StructuredOutputsParams(json=json_schema)
            return SamplingParams(
                max_tokens=count, ignore_eos=True, structured_outputs=schema, **fields
            )

        prompts = [{"prompt_token_ids": tokens} for tokens, _ in rows]
        llm.generate(prompts, [sampling(count) for _, count in rows], use_tqdm=False)

    for rows, fields in work["runs"]:
        generate([([1, 2], 2)], **fields)  # compiles the schema
        started = time.perf_counter()
        generate(rows, **fields)
        print(time.perf_counter() - started, file=replies)


if __name__ == "__main__":
    main(sys.argv[1])

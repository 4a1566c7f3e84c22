"""vLLM's CPU build, compiled, called through its engine with no server in between."""

import os
import sys
from glob import glob

from exchange import Clock, configuration, held_to, serve, warm_up_row

# The smallest block that its CPU attention prefers; the default, 128, shares less of a prefix.
# With free whitespace, a schema's answer would be longer than blockq's.
OPTIONS = {
    "block_size": 32,
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
}
# Without these, vLLM looks for the outside network.
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def environment(config):
    """Upper-case options are variables. The allocator and OpenMP are those that vLLM advises."""
    folders = (f"{sys.prefix}/lib", "/usr/lib/*-linux-gnu", "/usr/lib64")
    preload = []
    for name in ("libtcmalloc_minimal.so.4", "libiomp5.so"):
        preload += [path for folder in folders for path in glob(f"{folder}/{name}")][:1]
    return {
        "LD_PRELOAD": ":".join(preload),
        "OMP_NUM_THREADS": str(config["threads"]),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the default leaves a core unused
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no scheduler process to share the cores with
        **{name: str(value) for name, value in config["options"].items() if name.isupper()},
    }


def sampling(row):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    labels, schema = held_to(row)
    held = StructuredOutputsParams(choice=labels, json=schema) if labels or schema else None
    return SamplingParams(
        temperature=0,
        max_tokens=row["max_tokens"],
        ignore_eos=row["ignore_eos"],
        structured_outputs=held,
    )


class Vllm:
    def __init__(self, config):
        import torch
        import vllm

        options = {name: value for name, value in config["options"].items() if not name.isupper()}
        options = {"dtype": config["dtype"], **OPTIONS, **options}
        self._engine = vllm.LLM(config["model"], **options).llm_engine
        self._description = {
            "versions": {"vllm": vllm.__version__, "torch": torch.__version__},
            "settings": options | environment(config),
        }

    def describe(self):
        return self._description

    def prepare(self, rows):
        self.run([warm_up_row(rows)])
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")

    def run(self, rows):
        engine, firsts, timings = self._engine, {}, [None] * len(rows)
        clock = Clock(rows)
        while clock.coming or engine.has_unfinished_requests():
            for index, row in clock.arrivals(wait=not engine.has_unfinished_requests()):
                engine.add_request(str(index), {"prompt_token_ids": row["tokens"]}, sampling(row))
            for output in engine.step():
                index, now = int(output.request_id), clock.now()
                firsts.setdefault(index, now)
                if output.finished:
                    timings[index] = (firsts[index], now, len(output.outputs[0].token_ids))
        return timings


if __name__ == "__main__":
    wanted = environment(configuration()) | LOCAL
    if "BLOCKQ_PEER_PRELOADED" not in os.environ:  # LD_PRELOAD counts only at a process's start
        variables = {**os.environ, **wanted, "BLOCKQ_PEER_PRELOADED": "1"}
        os.execve(sys.executable, [sys.executable, *sys.argv], variables)
    serve(Vllm)

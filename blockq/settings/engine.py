"""Settings of a worker's engine."""

import shlex
from typing import Literal

import msgspec

from blockq.protocol.catalog import ANY_NAME
from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ECHO_MODEL = "blockq:echo"


def is_echo(model: str) -> bool:
    """Also under names such as `blockq:echo/second`, to try a set-up with several models."""
    return model.partition("/")[0] == ECHO_MODEL


class EngineSettings(Settings):
    model: str = setting(
        DEFAULT_MODEL,
        "a name on the hub, a folder, an adapter, a GGUF file or `REPO:Q4_K_M`; "
        "`up` takes several; "
        f"`{ECHO_MODEL}` repeats prompts, for tests",
    )
    lora: str | None = setting(
        None,
        "`NAME=PATH`: a LoRA adapter, which requests pick by `model`; "
        "repeat the flag, or give a JSON list",
    )
    alias: str | None = setting(
        None,
        "another name for the model; `'*'` takes any name that is not served otherwise; "
        "repeat the flag, or give a JSON list",
    )
    engine: Literal["auto", "native", "vllm"] = setting(
        "auto", "what runs the model; `auto` takes vLLM on a GPU, if it is installed and can"
    )
    engine_path: str | None = setting(
        None, "the `vllm` program, if it is neither beside blockq's nor on `PATH`"
    )
    engine_args: str | None = setting(None, "further arguments for `vllm serve`, as one text")
    tensor_parallel: int = setting(1, "GPUs for each worker; several need vLLM", minimum=1)
    batching: Literal["continuous", "dynamic", "static"] = setting(
        "continuous", "`dynamic` and `static` run a block as one padded batch"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "precision of the arithmetic; `auto` picks the fastest that the device has"
    )
    device: str = setting("auto", "`cpu`, `cuda` or `cuda:N`; `auto` prefers a GPU")
    cuda_path: Literal["graphs", "kernels", "torch"] = setting(
        "graphs", "the fastest path to try on a GPU: Triton in CUDA graphs, Triton, or plain torch"
    )
    threads: int | None = setting(None, "CPU threads; by default all that are allowed", minimum=1)
    quantize: Literal["none", "int8", "int4", "fp8"] = setting(
        "none", "round the weights to 8 or 4 bits, for speed and memory; `fp8` is for a GPU"
    )
    kv_memory_mb: float | None = setting(
        None, "limit of the KV cache in MiB; by default it fits the machine or container", minimum=0
    )
    kv_dtype: Literal["auto", "fp8"] = setting(
        "auto", "`fp8` halves the KV cache's bytes for each token; on a GPU that has FP8"
    )
    gpu_share: float = setting(
        1.0, "the part of its GPU's memory that a worker may take, up to 1", minimum=0, maximum=1
    )
    step_tokens: int | None = setting(None, "tokens computed in one step at most", minimum=1)
    max_sequences: int | None = setting(None, "sequences that run together at most", minimum=1)
    speculate: Literal["auto", "off"] = setting(
        "auto", "in small batches, check guessed tokens along with each step, while that pays"
    )
    prefix_reuse: bool = setting(True, "compute a prefix that requests share only once")
    prompt_cache_dir: str | None = setting(None, "folder that keeps the KV of named prompts")
    prompt_cache_mb: float = setting(8192.0, "size limit of that folder in MiB", minimum=0)
    prompt_cache_ro: bool = setting(False, "read that folder, and never write to it")
    prompt_cache_all: bool = setting(False, "keep every prompt and generated text there too")
    upstream: str | None = setting(None, "URL of an OpenAI-compatible server to use", secret=True)
    upstream_api_key: str | None = setting(None, "bearer token for that server", secret=True)
    upstream_concurrency: int | None = setting(
        None, "requests in flight to that server at most; by default its batch size", minimum=1
    )
    free_slots: int | None = setting(
        None,
        "places in the batch of that server, or of vLLM, that `bulk` work leaves to chats; "
        "by default one in 16, and none for `run`",
        minimum=0,
    )
    upstream_timeout: float = setting(
        600.0, "seconds of silence after which a call to that server is made again", minimum=0.1
    )
    upstream_kind: Literal["auto", "vllm", "sglang", "llamacpp", "ollama", "openai"] = setting(
        "auto", "which fields beyond OpenAI's that server honours; `auto` asks it"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapters and (self.upstream or is_echo(self.model)):
            raise SetupError("--lora needs a model that the worker runs itself")
        if self.upstream and (self.engine != "auto" or self.tensor_parallel > 1):
            flag = "--engine" if self.engine != "auto" else "--tensor-parallel"
            raise SetupError(f"{flag} needs a model that the worker runs itself, not --upstream")
        if self.engine == "native" and (self.engine_words or self.tensor_parallel > 1):
            flag = "--engine-args" if self.engine_words else "--tensor-parallel"
            raise SetupError(f"{flag} is for vLLM, so it cannot go with --engine native")
        for name in self.aliases:
            if not name or (ANY_NAME in name and name != ANY_NAME):
                raise SetupError(f"--alias must be a whole name or '*', not {name[:60]!r}")
            if name in self.adapters:
                raise SetupError(f"--alias: {name!r} is the name of an adapter")

    @property
    def aliases(self) -> tuple[str, ...]:
        names = dict.fromkeys(_listed("--alias", self.alias))
        return tuple(name for name in names if name != self.model)

    @property
    def adapters(self) -> dict[str, str]:
        """The place of each, by its name."""
        places = dict[str, str]()
        for pair in _listed("--lora", self.lora):
            name, _, place = pair.partition("=")
            if not (name and place):
                raise SetupError(f"--lora must be NAME=PATH, not {pair[:60]!r}")
            if name in places or name == self.model:
                raise SetupError(f"--lora: the name {name!r} is given twice")
            places[name] = place
        return places

    @property
    def engine_words(self) -> list[str]:
        try:
            return shlex.split(self.engine_args or "")
        except ValueError as error:
            raise SetupError(f"--engine-args cannot be read: {str(error).lower()}") from None

    @property
    def cpu_quantize(self) -> Literal["none", "int8", "int4"]:
        if self.quantize == "fp8":
            raise SetupError("--quantize fp8 needs a GPU, and a model that generates text")
        return self.quantize


def _listed(flag: str, given: str | None) -> list[str]:
    """The values of a flag that can be repeated."""
    if not given:
        return []
    try:
        return msgspec.json.decode(given, type=list[str]) if given[0] == "[" else [given]
    except msgspec.MsgspecError:
        raise SetupError(f"{flag} is not a JSON list of texts: {given[:60]!r}") from None

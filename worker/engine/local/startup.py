"""Builds the engine for a model that runs in this process."""

import logging
from pathlib import Path

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import EngineInfo
from blockq.worker.engine.images.engine import ImageEngine
from blockq.worker.engine.images.support import NoImages, image_prompts
from blockq.worker.engine.local.continuous import ContinuousEngine
from blockq.worker.engine.local.lookahead import RunsAhead
from blockq.worker.engine.local.padded import PaddedEngine
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.prompt_cache.cache import PromptCache, SnapshotCache
from blockq.worker.engine.prompt_cache.folder import PromptFolder
from blockq.worker.engine.sampling.draw import Sampler
from blockq.worker.engine.sampling.on_device import KernelSampler, device_sampler
from blockq.worker.model.load import LoadedModel, load_model
from blockq.worker.model.paths import build_runner, prepare_padded
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.snapshots import StatePool
from blockq.worker.scheduling.windows import WindowPool

logger = logging.getLogger(__name__)

# On CPU a page takes memory from its first use. Unless the user has set memory aside, finished
# requests keep only this many tokens, so that a long run is no larger than a short one.
_IDLE_TOKENS = 16_384


def build_local_engine(settings: EngineSettings) -> ContinuousEngine | PaddedEngine:
    if (settings.prompt_cache_ro or settings.prompt_cache_all) and not settings.prompt_cache_dir:
        logger.warning("--prompt-cache-ro and --prompt-cache-all need --prompt-cache-dir")
    loaded = load_model(settings)
    runner = build_runner(loaded, settings) if settings.batching == "continuous" else None
    if runner is None:
        return padded_engine(loaded, settings)
    return continuous_engine(loaded, runner, settings)


def continuous_engine(
    loaded: LoadedModel, runner: Runner, settings: EngineSettings
) -> ContinuousEngine:
    pool = _pool(loaded, runner, settings)
    if pool.longest < 2:
        raise SetupError("--kv-memory-mb is too small for any request")
    prompts = image_prompts(settings.model, loaded, runner)
    if pool.longest < runner.context:
        limit = f"the KV memory of {pool.longest} tokens; raise the worker's --kv-memory-mb"
        preparer = Preparer(loaded, pool.longest, limit, prompts)
    else:
        preparer = Preparer(loaded, runner.context, images=prompts)
    if settings.prompt_cache_ro and settings.prompt_cache_all:
        logger.warning("--prompt-cache-all does nothing, since --prompt-cache-ro forbids writing")
    folder = _folder(loaded, runner, settings)
    cache_type = PromptCache if runner.states is None else SnapshotCache
    cache = cache_type(pool, runner, folder, keep_all=settings.prompt_cache_all)
    cache.preload()
    sampler = _sampler(loaded, settings, isinstance(runner, RunsAhead))
    path = runner.path + ", Triton sampling" * isinstance(sampler, KernelSampler)
    info = _info(loaded, preparer, settings, "continuous", path)
    if isinstance(prompts, NoImages):
        return ContinuousEngine(info, preparer, sampler, runner, cache, settings)
    return ImageEngine(prompts.images, info, preparer, sampler, runner, cache, settings)


def _pool(loaded: LoadedModel, runner: Runner, settings: EngineSettings) -> PagePool:
    sparing = loaded.device.type == "cpu" and settings.kv_memory_mb is None
    idle_limit = _IDLE_TOKENS // runner.page_size if sparing else runner.page_count
    sizes = runner.page_size, runner.page_count, idle_limit
    if runner.states is not None:
        return StatePool(*sizes, len(runner.states), runner.copy_state)
    if runner.kv.window_tiling:
        return WindowPool(*sizes, runner.kv.window_tiling, runner.step_tokens)
    return PagePool(*sizes)


def padded_engine(loaded: LoadedModel, settings: EngineSettings) -> PaddedEngine:
    if settings.prompt_cache_dir:
        logger.warning("--prompt-cache-dir is not used: padded batches reuse no prefixes")
    prepare_padded(loaded, settings)
    preparer = Preparer(loaded, loaded.context, images=image_prompts(settings.model, loaded, None))
    batching = "static" if settings.batching == "static" else "dynamic"
    info = _info(loaded, preparer, settings, batching, "padded")
    return PaddedEngine(info, preparer, _sampler(loaded, settings), loaded, settings)


def _sampler(loaded: LoadedModel, settings: EngineSettings, runs_ahead: bool = False) -> Sampler:
    if loaded.device.type == "cpu" and not runs_ahead:
        return Sampler()
    size = loaded.config.get_text_config(decoder=True).vocab_size
    return device_sampler(loaded.device, size, kernel=settings.cuda_path != "torch")


def _folder(loaded: LoadedModel, runner: Runner, settings: EngineSettings) -> PromptFolder | None:
    if not settings.prompt_cache_dir:
        return None
    if not settings.prefix_reuse:
        logger.warning("--prompt-cache-dir is not used, since prefix reuse is off")
        return None
    return PromptFolder(
        Path(settings.prompt_cache_dir).expanduser(),
        f"{loaded.weights_digest()} {loaded.dtype} {runner.kv_format} {runner.page_size}",
        int(settings.prompt_cache_mb * 2**20),
        read_only=settings.prompt_cache_ro,
        with_state=runner.states is not None,
    )


def _info(
    loaded: LoadedModel, preparer: Preparer, settings: EngineSettings, batching: str, path: str
) -> EngineInfo:
    return EngineInfo(
        model=settings.model,
        identity=loaded.identity,
        device=str(loaded.device),
        dtype=str(loaded.dtype).removeprefix("torch."),
        batching=batching,
        path=path,
        tokenizer=preparer.encoder.portable(),
        adapters=tuple(settings.adapters),
    )

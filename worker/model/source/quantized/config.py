"""Finds how a checkpoint is quantized, in any of the places where tools write that down."""

from collections.abc import Mapping
from typing import Any

from blockq.worker.model.source.hub import ModelFiles
from blockq.worker.model.stock import private

Options = Mapping[str, Any]  # as a config's `quantization_config`

MODELOPT_FILE = "hf_quant_config.json"
# The outputs and the inputs that share a scale, where the shape of the scales does not show it.
# With no algorithm, only the KV was calibrated.
_MODELOPT_BLOCKS = {
    "NONE": None,
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "FP8_PB_WO": (128, 128),
}


def find_quantization(config: Any, files: ModelFiles, subfolder: str = "") -> Options | None:
    """Raises ValueError for a method that transformers would skip without an error."""
    stated = (
        getattr(own, key, None)
        for own in (config, config.get_text_config())
        for key in ("quantization_config", "compression_config")  # the latter until late 2024
    )
    options: Options = next(filter(None, stated), {})
    method = options.get("quant_method")
    if "quant_algo" in options or str(method).startswith("modelopt"):
        return _modelopt(options)
    if not method and (apart := files.read(subfolder, MODELOPT_FILE)):
        return _modelopt(apart)
    if not options:
        return None
    if method in private.QUANTIZATION_METHODS or options.keys() & {"load_in_4bit", "load_in_8bit"}:
        return options
    if not method:
        raise ValueError("its quantization_config names no quant_method, as MLX's do not")
    raise ValueError(f"it is quantized with {method}, which is not supported")


def _modelopt(options: Options) -> Options:
    algorithm = str(options.get("quantization", options).get("quant_algo")).upper()
    if algorithm not in _MODELOPT_BLOCKS:
        raise ValueError(
            f"it is quantized with ModelOpt's {algorithm}, and only its FP8 is supported"
        )
    return {"quant_method": "modelopt", "weight_block_size": _MODELOPT_BLOCKS[algorithm]}

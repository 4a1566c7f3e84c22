"""A model's vision tower, as transformers has it, with its products on the C kernels."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from blockq.worker.kernels.cpu import Kernels, best_kernels, wants_onednn
from blockq.worker.kernels.heap import trim_heap
from blockq.worker.kernels.packer import Packer
from blockq.worker.model.families import VisionFamily
from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.quantized.layers import is_quantized, read_quantized
from blockq.worker.model.stock.pretrained import load_stored, read_config
from blockq.worker.model.stock.stand_in import StandIn, stored_weight


class Tower:
    def __init__(
        self,
        folder: Path,
        family: VisionFamily,
        device: torch.device,
        dtype: torch.dtype,
        before_product: Callable[[], None],
    ) -> None:
        """Opens the checkpoint anew. It is mapped, so the text model's part is never read."""
        model = _read(folder).model
        text = model.get_decoder()
        self.axes = _axes(text.rotary_emb) if family.grid else None
        for name, child in list(model.named_children()):
            if child is text or "audio" in name:
                setattr(model, name, None)
        _make_plain(model)
        kernels = best_kernels(dtype) if device.type == "cpu" and not wants_onednn() else None
        self._module = model.eval().requires_grad_(False)
        if kernels:
            _pack(model, kernels, dtype)
        else:
            model.to(device)
            _convert(model, dtype)
        self._family, self._device = family, device
        self._dtype = torch.float32 if kernels else dtype
        self._takes = inspect.signature(model.get_image_features).parameters
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(lambda *_: before_product())

    def embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[tokens, hidden size] in float32, for what the processor has made of one image."""
        pieces = [{name: self._moved(own) for name, own in inputs.items() if name in self._takes}]
        if self._family.tiles:  # all at once would take far more memory, and be no faster
            count = inputs["pixel_values"].shape[1]
            pieces = [{k: v[:, n : n + 1] for k, v in pieces[0].items()} for n in range(count)]
        rows: list[Tensor] = []
        with torch.inference_mode():
            for piece in pieces:
                found = self._module.get_image_features(**piece, return_dict=True).pooler_output
                rows += [each.reshape(-1, each.shape[-1]) for each in found]
            return torch.cat(rows).float().cpu()

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)


def _read(folder: Path) -> Any:
    config, auto = read_config(str(folder)), AutoModelForImageTextToText
    if is_quantized(config):
        return read_quantized(folder, config, None, auto)
    return load_stored(auto, str(folder), config)


def _make_plain(module: nn.Module) -> None:
    """A quantized checkpoint gives stand-ins, even for a tower that it left as it was."""
    for owner in module.modules():
        if isinstance(weight := owner._parameters.get("weight"), StandIn):
            stored = stored_weight(weight)
            owner.weight = nn.Parameter(stored if isinstance(stored, Tensor) else stored.floats())


def _axes(rotary: nn.Module) -> Tensor:
    """Three tokens, each one step along one axis, show which frequencies turn by it."""
    _, sines = rotary(torch.zeros(1), torch.eye(3, dtype=torch.long)[:, None])
    axes: Tensor = sines.reshape(3, sines.shape[-1]).chunk(2, dim=1)[0].abs().argmax(0)
    return axes


def _pack(module: Any, kernels: Kernels, dtype: torch.dtype) -> None:
    """All but the products' operands is in float32."""
    packer = Packer(kernels, dtype, checkpoint.release)
    for linear in module.modules():
        if type(linear) is nn.Linear:
            matrix = packer.pack([linear.weight], linear.bias, quantize="none")
            like = torch.empty((), dtype=torch.float32).expand(linear.weight.shape)
            weights: dict[str, Any] = {"weight": StandIn(matrix, like), "bias": None}
            linear._parameters.update(weights)
    _convert(module, torch.float32)
    trim_heap()


def _convert(module: nn.Module, dtype: torch.dtype) -> None:
    """Buffers in float32 stay so, since they hold such things as RoPE's frequencies."""
    narrow = (own for own in module.buffers() if own.dtype != torch.float32)
    for tensor in (*module.parameters(), *narrow):
        if tensor.is_floating_point() and tensor.dtype != dtype:
            tensor.data = tensor.data.to(dtype)

"""The arithmetic that an encoder needs for some texts."""

import torch

from blockq.worker.model.pooling import load_pooling_model


class EncoderSize:
    def __init__(self, model):
        self._loaded = loaded = load_pooling_model(model, torch.device("cpu"))
        config = loaded.module.config
        self._layers, self._width = config.num_hidden_layers, config.hidden_size
        stack = next(
            module
            for module in loaded.module.modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == self._layers
        )
        self._weights = sum(own.numel() for own in stack[0].parameters() if own.dim() == 2)
        self._pools_one = bool(loaded.labels) or loaded.setup.modes in (("cls",), ("lasttoken",))

    def lengths(self, inputs):
        """In tokens, of texts or of pairs."""
        loaded = self._loaded
        tokens = loaded.tokenizer(inputs, truncation=True, max_length=loaded.longest)
        return [len(ids) for ids in tokens["input_ids"]]

    def least_flops(self, lengths):
        """Products and attention. Where one token is pooled, the last layer counts only that."""
        flops = 0
        for length in lengths:
            rows = self._layers * length - self._pools_one * (length - 1)
            flops += rows * (2 * self._weights + 4 * self._width * length)
        return flops

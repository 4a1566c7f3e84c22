"""Reads safetensors checkpoints whose weights are quantized."""

"""How large a model is, found without torch, and without fetching a checkpoint's weights."""

import fnmatch
import os

from huggingface_hub import get_hf_file_metadata, hf_hub_url, list_repo_files

from blockq.worker.model.source.gguf.find import find_gguf
from blockq.worker.model.source.hub import ModelFiles, local_folder

# The first kind that is there counts: a repository may hold its weights in several.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")


def weight_bytes(name: str, dtype: str) -> int:
    """About what they take on a GPU under that --dtype. Raises whatever the hub's client does."""
    if parts := find_gguf(name):
        return sum(part.stat().st_size for part in parts)
    files = ModelFiles(name)
    if not (config := files.read("config.json")) and (adapter := files.read("adapter_config.json")):
        return weight_bytes(adapter["base_model_name_or_path"], dtype)
    size, stored = _file_bytes(files), config.get("dtype") or config.get("torch_dtype")
    if "quantization_config" in config:
        return size
    return size * (4 if dtype == "float32" else 2) // (4 if stored == "float32" else 2)


def _file_bytes(files: ModelFiles) -> int:
    folder = local_folder(files.name) if files.folder or files.has_weights() else None
    listed = os.listdir(folder) if folder else list_repo_files(files.name)
    names = next(filter(None, (fnmatch.filter(listed, kind) for kind in _WEIGHTS)), [])
    if folder:
        size = sum((folder / name).stat().st_size for name in names)
    else:
        size = sum(get_hf_file_metadata(hf_hub_url(files.name, name)).size or 0 for name in names)
    if not size:
        raise ValueError(f"{files.name!r} has no weights")
    return size

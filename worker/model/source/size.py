"""How large a model is, found without torch, and without fetching a checkpoint's weights."""

from fnmatch import fnmatch

from huggingface_hub import model_info

from blockq.worker.model.source.gguf.find import find_gguf
from blockq.worker.model.source.hub import ModelFiles, local_folder

# The first kind that is there counts: a repository may hold its weights in several.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
_HUB_SECONDS = 10


def weight_bytes(name: str, dtype: str) -> int:
    """About what they take on a GPU under that --dtype. Raises whatever the hub's client does."""
    if parts := find_gguf(name):
        return sum(part.stat().st_size for part in parts)
    files = ModelFiles(name)
    if not (config := files.read("config.json")) and (adapter := files.read("adapter_config.json")):
        return weight_bytes(adapter["base_model_name_or_path"], dtype)
    sizes = _file_sizes(files)
    stored = config.get("dtype") or config.get("torch_dtype")
    widening = (4 if dtype == "float32" else 2) / (4 if stored == "float32" else 2)
    for kind in _WEIGHTS:
        if total := sum(size for file, size in sizes.items() if fnmatch(file, kind)):
            return total if "quantization_config" in config else int(total * widening)
    raise ValueError(f"{name!r} has no weights")


def _file_sizes(files: ModelFiles) -> dict[str, int]:
    if files.folder or files.has_weights():
        return {path.name: path.stat().st_size for path in local_folder(files.name).iterdir()}
    listed = model_info(files.name, files_metadata=True, timeout=_HUB_SECONDS).siblings or []
    return {file.rfilename: file.size or 0 for file in listed}

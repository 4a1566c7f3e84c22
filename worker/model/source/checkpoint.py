"""The files of a model: where they are, what they hold, and the memory that mapping them takes."""

import ctypes
import hashlib
import json
import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from blockq.worker.model.source.gguf.find import find_gguf
from blockq.worker.model.source.identity import file_digest

Pieces = tuple[Sequence[int], Sequence[Tensor]]  # a tensor's shape, and its values in equal parts

INDEX = "model.safetensors.index.json"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SAMPLES, _SAMPLE_LENGTH = 4, 256
_mapped: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()


def _safetensors(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    # The index comes first: shards may have other names, or lie beside those of an earlier save.
    index = json.loads((folder / INDEX).read_bytes()) if (folder / INDEX).exists() else {}
    listed = [folder / name for name in shard_names(index)]
    if listed and all(path.exists() for path in listed):
        return listed
    return sorted(folder.glob("model*-of-*.safetensors"))


def shard_names(index: dict[str, dict[str, str]]) -> list[str]:
    return sorted(set(index.get("weight_map", {}).values()))


def mapped(folder: Path) -> dict[str, Tensor]:
    """All tensors. None takes memory until it is read."""
    return {name: own for path in _safetensors(folder) for name, own in load_file(path).items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Of one file, in either of the formats that small parts of a model come in."""
    if path.name.endswith(".safetensors"):
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def stored_dtype(folder: Path) -> torch.dtype | None:
    """The dtype of the weights, if all have the same. A config's word for it can be wrong."""
    names: set[str] = set()
    for path in _safetensors(folder):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            names.update(file.get_slice(key).get_dtype() for key in keys)
    found = names & _FLOATS.keys()
    return _FLOATS[found.pop()] if len(found) == 1 else None


def read_converted(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """All tensors, converted one by one so that the file is never resident beside them."""
    tensors = {}
    for path in _safetensors(folder):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(key)
                tensors[key] = tensor.to(dtype) if tensor.is_floating_point() else tensor
                release(tensor)
    return tensors


def fingerprint(module: nn.Module) -> str:
    """A hash of every tensor's name and shape, and of a few stretches of its values."""
    return fingerprint_of({name: (own.shape, [own]) for name, own in module.named_parameters()})


def fingerprint_of(tensors: Mapping[str, Pieces]) -> str:
    digest = hashlib.sha256()
    for name, (shape, pieces) in sorted(tensors.items()):
        digest.update(f"{name}{tuple(shape)}".encode())
        size, total = pieces[0].numel(), math.prod(shape)
        for start in range(0, total, max(total // _SAMPLES, _SAMPLE_LENGTH)):
            end = min(start + _SAMPLE_LENGTH, total)
            for at in range(start - start % size, end, size):
                piece = pieces[at // size].detach()
                stretch = piece.flatten()[max(start - at, 0) : end - at]
                digest.update(stretch.float().cpu().numpy().tobytes())
        for piece in pieces:
            if piece.nbytes > 1 << 16:
                release(piece)
    return digest.hexdigest()[:16]


def full_digest(path: Path) -> str:
    """A hash of the config and of every byte of the weights, of a folder or a GGUF file."""
    if not (files := find_gguf(str(path))):
        weights = _safetensors(path) or sorted([*path.glob("*.safetensors"), *path.glob("*.bin")])
        files = [path / "config.json", *weights]
    return hashlib.sha256(bytes.fromhex("".join(map(file_digest, files)))).hexdigest()


def release(tensor: Tensor) -> None:
    """Takes a tensor that is mapped from a checkpoint out of resident memory. It stays valid."""
    storage = tensor.untyped_storage()
    # Memory that torch allocated itself is resizable, and never a file's.
    if not tensor.is_cpu or storage.resizable() or not tensor.is_contiguous():
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start >= end:
        return
    if storage not in _mapped:  # finding out takes longer than packing a piece
        _mapped[storage] = _is_checkpoint(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    if _mapped[storage]:
        size = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def discard(tensor: Tensor) -> None:
    """Frees all the memory of which a tensor is a view. Nothing in it may be read again."""
    storage = tensor.untyped_storage()
    if storage.resizable():
        storage.resize_(0)
    else:
        release(torch.empty(0, dtype=torch.uint8).set_(storage))


def _is_checkpoint(start: int, end: int) -> bool:
    """Whether a file backs these addresses. Anywhere else, dropping pages would zero them."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                low, high = (int(part, 16) for part in line[: line.index(b" ")].split(b"-"))
                if start < high:
                    return low <= start and end <= high and line.split()[4] != b"0"
    except OSError:
        pass
    return False

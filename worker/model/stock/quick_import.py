"""Spares a worker the imports that transformers makes for training, sharding and compiling.

They take longer than all the rest of a small model's start. Like private.py, this file knows the
insides of transformers, and tests/model/test_quick_start.py checks it after an upgrade.
"""

import builtins
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from blockq.worker.model.source.memo import Memo

_COMPILER = "torch._dynamo"
# From these, transformers takes only classes and functions that a worker seldom or never uses.
_POSTPONED = {
    *("accelerate", "accelerate.hooks", "accelerate.utils", "accelerate.utils.modeling"),
    f"{_COMPILER}._trace_wrapped_higher_order_op",
}
_MARKING = {"torch._compile", "torch.compiler"}  # these import the compiler to mark a function

# For each set of packages that they need: the modules of all families, and the names in each.
_Index = dict[frozenset[str], dict[str, set[str]]]
_StoredIndex = list[tuple[frozenset[str], dict[str, set[str]]]]


@contextmanager
def quick_imports() -> Iterator[None]:
    """Around the first import of transformers, and the loading of a model."""
    if {"transformers", _COMPILER} & sys.modules.keys() or not find_spec("torch"):
        yield
        return
    import torch

    # Transformers makes torch load Triton wherever it is installed, which takes 70 MB.
    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    plain, unloaded = builtins.__import__, _UnloadedCompiler()
    builtins.__import__, vars(torch)["_dynamo"] = partial(_import, plain), unloaded
    try:
        yield
    finally:
        builtins.__import__ = plain
        if vars(torch).get("_dynamo") is unloaded:
            del vars(torch)["_dynamo"]


def _import(
    plain: Callable[..., Any],
    name: str,
    globals: dict[str, Any] | None = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    importer = str((globals or {}).get("__name__"))
    if name == _COMPILER and importer in _MARKING and not fromlist:
        return sys.modules["torch"]
    at_the_top = importer.startswith("transformers.") and locals is globals
    if name in _POSTPONED and at_the_top and fromlist and not level:
        names = {each: _Postponed(each, (), {"__module__": name}) for each in fromlist}
        return SimpleNamespace(**names)
    module = plain(name, globals, locals, fromlist, level)
    if (importer, name) == ("transformers", "utils.import_utils"):
        _trim(module)
    return module


class _Postponed(type):
    """Stands for a class or a function, whose module is imported when it is first used."""

    def __call__(cls, *given: Any, **named: Any) -> Any:
        return cls._real()(*given, **named)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__module__ in sys.modules and isinstance(instance, cls._real())

    def _real(cls) -> Any:
        return pkgutil.resolve_name(f"{cls.__module__}:{cls.__name__}")


class _UnloadedCompiler:
    """Its marks on functions matter only to torch.compile. All else loads the real one."""

    def __getattr__(self, name: str) -> Any:
        is_mark = name in ("allow_in_graph", "assume_constant_result", "disable")
        if is_mark and _COMPILER not in sys.modules:
            return _unmarked
        return getattr(import_module(_COMPILER), name)


def _unmarked(function: Any = None, *_: Any, **__: Any) -> Any:
    return _unmarked if function is None else function


def _trim(import_utils: Any) -> None:
    """Called before transformers uses any of that module, or has imported a model."""
    # A worker never shards a model, so transformers may take torch for a build without that.
    distributed: Any = import_module("torch.distributed")
    real, distributed.is_available = distributed.is_available, lambda: False
    import_utils.is_torch_distributed_available()  # which keeps its first answer
    distributed.is_available = real
    import_utils.define_import_structure = partial(_index, import_utils.define_import_structure)


def _index(build: Callable[..., _Index], path: str | Path, prefix: str | None = None) -> _Index:
    """transformers reads the source of all its families for this, twice at each start."""
    folder = Path(path).parent if os.path.isfile(path) else Path(path)
    if folder.name != "models":
        return build(path, prefix)
    memo = Memo("imports", f"{folder} {prefix}", _stamp(folder))
    if stored := memo.read():
        return dict(msgspec.json.decode(stored, type=_StoredIndex))
    index = build(path, prefix)
    memo.write(msgspec.json.encode(list(index.items())).decode())
    return index


@cache
def _stamp(folder: Path) -> str:
    families = (each.path for each in os.scandir(folder) if each.is_dir())
    files = (each for family in families for each in os.scandir(family) if each.name[-3:] == ".py")
    return str(sorted((each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files))

"""Remembers that a model has passed the check of the fused path, so that a next start skips it."""

import platform
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
import transformers

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.levels import cpu_flags
from blockq.worker.model.source.identity import file_digest, read_model
from blockq.worker.model.source.memo import Memo

_LEAST_PARAMETERS = 10**7  # a smaller model is quickly checked again
_PASSED = "passed"


class Proof:
    """It holds only for the very same files, settings, code and kind of CPU. No failure is kept.

    `identity` is that of `module` as it was loaded, in case its files have changed since.
    """

    def __init__(
        self,
        module: Any,
        identity: str,
        settings: EngineSettings,
        kernels: Kernels,
        dtype: torch.dtype,
    ) -> None:
        self._memo = None
        if module.num_parameters() >= _LEAST_PARAMETERS and (files := read_model(settings)):
            model = files.identities, identity, module.config.to_dict()
            machine = platform.machine(), sorted(cpu_flags()), torch.get_num_threads()
            code = torch.__version__, transformers.__version__, _own_code()
            stamp = model, machine, code, kernels.level, dtype
            self._memo = Memo("checks", repr(astuple(settings)), repr(stamp))

    @property
    def exists(self) -> bool:
        return self._memo is not None and self._memo.read() == _PASSED

    def keep(self) -> None:
        if self._memo:
            self._memo.write(_PASSED)


def _own_code() -> list[str]:
    """The worker's, with its kernels. Between releases, a version number would not tell."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return [file_digest(path) for path in files if path.suffix in (".py", ".so")]

"""The libraries of the `tables` extra are imported at first need."""

from importlib.util import find_spec

from blockq.protocol.errors import SetupError


def require_extra(purpose: str, module: str) -> None:
    if find_spec(module) is None:
        remedy = "in blockq's folder, run: pip install '.[tables]'"
        raise SetupError(f"{purpose} needs {module}; {remedy}")

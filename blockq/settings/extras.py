"""The libraries of an extra are imported at first need, and a missing one gets this advice."""

from importlib.util import find_spec

from blockq.protocol.errors import SetupError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise missing_extra(extra, purpose, module)


def missing_extra(extra: str, purpose: str, module: str | None) -> SetupError:
    """`purpose` is the subject of a sentence, as "reading a URL"."""
    remedy = f"in blockq's folder, run: pip install '.[{extra}]'"
    return SetupError(f"{purpose} needs {module}; {remedy}")

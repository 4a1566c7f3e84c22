"""A durable queue for LLM inference. The names in `__all__` are public; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blockq.protocol.errors import BlockqError, InvalidRequest, QueueFull, Unavailable
from blockq.protocol.result import RequestFailed, Result

if TYPE_CHECKING:
    from blockq.producer.sdk.async_client import AsyncClient, AsyncHandle
    from blockq.producer.sdk.client import Client, Handle
    from blockq.producer.sdk.job_handle import AsyncJobHandle, JobHandle
    from blockq.supervisor.local import local

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "AsyncJobHandle",
    "BlockqError",
    "Client",
    "Handle",
    "InvalidRequest",
    "JobHandle",
    "QueueFull",
    "RequestFailed",
    "Result",
    "Unavailable",
    "local",
]

# Loaded on first use, so that one role's process does not import the others.
_HOMES = {
    "AsyncClient": "blockq.producer.sdk.async_client",
    "AsyncHandle": "blockq.producer.sdk.async_client",
    "Client": "blockq.producer.sdk.client",
    "Handle": "blockq.producer.sdk.client",
    "JobHandle": "blockq.producer.sdk.job_handle",
    "AsyncJobHandle": "blockq.producer.sdk.job_handle",
    "local": "blockq.supervisor.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'blockq' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

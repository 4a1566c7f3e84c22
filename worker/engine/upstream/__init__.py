"""An engine that hands its work to an OpenAI-compatible server."""

from blockq.worker.engine.upstream.engine import UpstreamEngine

__all__ = ["UpstreamEngine"]

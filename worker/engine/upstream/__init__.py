"""An engine that hands its work to an OpenAI-compatible server."""

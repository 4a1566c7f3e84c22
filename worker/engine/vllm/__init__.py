"""vLLM as a child process of the worker, which the upstream engine feeds."""

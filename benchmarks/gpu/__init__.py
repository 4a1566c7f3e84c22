"""Benchmarks of the CUDA path. They need no Redis, no network and no installed blockq."""

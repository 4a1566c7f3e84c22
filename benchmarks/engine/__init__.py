"""Benchmarks of a worker that generates text."""

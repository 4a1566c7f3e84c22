"""Finds and reads checkpoints."""

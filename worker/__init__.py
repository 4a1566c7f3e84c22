"""Pulls blocks, generates, and publishes results."""

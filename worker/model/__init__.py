"""Loads a model and runs one step of it."""

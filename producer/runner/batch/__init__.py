"""Runs the batches of the Batch API."""

"""Turns requests into text. Nothing here knows of Redis."""

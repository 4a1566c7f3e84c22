"""Reads requests from files and writes their results."""

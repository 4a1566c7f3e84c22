"""Reads a queue's health."""

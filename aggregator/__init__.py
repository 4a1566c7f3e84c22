"""Turns waiting requests into length-sorted blocks."""

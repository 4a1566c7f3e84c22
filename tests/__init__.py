"""Tests of blockq."""

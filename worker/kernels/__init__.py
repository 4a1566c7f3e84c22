"""Arithmetic for the CPU and for CUDA, and the reference that both are held to."""

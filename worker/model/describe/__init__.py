"""A model as data, from which the fused paths are built."""

"""From results to the bytes of a file. It starts at `writers.py`."""

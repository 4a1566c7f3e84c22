"""A script for each figure in the docs. Run one from the checkout: `python -m benchmarks.scale`."""

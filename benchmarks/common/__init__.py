"""What the benchmarks share. Only `harness` needs the libraries of the queue."""

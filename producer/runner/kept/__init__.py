"""The runner's side of kept jobs: driving them, and carrying their parts."""

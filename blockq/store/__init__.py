"""The queue as it lies in Redis, and each transition between its states."""

"""The list of a queue's jobs: one record for each, whatever its kind, with its controls."""

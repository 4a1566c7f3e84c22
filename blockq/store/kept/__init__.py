"""What Redis holds of kept jobs, beside their records in the list."""

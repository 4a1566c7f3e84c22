"""Which call is sent when, and how many are in flight."""

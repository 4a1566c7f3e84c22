"""The one driver for many rows."""

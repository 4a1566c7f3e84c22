"""The dashboard's page and routes, and /metrics."""

"""RQ jobs: file batches and webhooks."""

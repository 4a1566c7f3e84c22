"""Everything that sends requests: the SDK, files, the HTTP gateway and RQ jobs."""

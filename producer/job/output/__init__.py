"""Where finished rows go: a stream, a file or a folder of shards, here or behind a URL."""

"""Who holds which KV pages and recurrent states."""

"""`map`, and what is made of it: `embed` and `rerank`."""

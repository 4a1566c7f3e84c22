"""What sentence-transformers saves beside an embedder, a reranker or a classifier."""

"""The work for each kind of request: generating, scoring, embedding and reranking."""

"""All that touches transformers' models and private names."""

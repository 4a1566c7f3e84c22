"""Tables of prompts. Their rows go through `read` and `prompts`, and results through `write`.

`frames` takes the place of `read` and `write` for a table in memory.
"""

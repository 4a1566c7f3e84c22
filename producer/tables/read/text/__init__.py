"""The formats that are text, and their encodings."""

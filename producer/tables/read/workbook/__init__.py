"""Workbooks: which library can read one in bounded memory, and its sheets as rows of cells."""

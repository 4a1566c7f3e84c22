"""A row's way through the steps of a recipe."""

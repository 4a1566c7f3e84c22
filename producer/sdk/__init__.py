"""The clients, and the sending and watching of single requests."""

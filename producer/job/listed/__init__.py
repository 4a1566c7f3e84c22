"""A job in the queue's list: what it reports there, and how it obeys."""

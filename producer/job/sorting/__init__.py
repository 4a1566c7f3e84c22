"""The order in which the rows of a job run, and the way back into that of the input."""

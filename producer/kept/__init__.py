"""Jobs that outlive their client: handing them over, keeping them, and getting their results."""

"""What the roles say to each other: requests, results and errors, and their stored forms."""

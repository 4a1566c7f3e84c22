"""What a job will take, for `blockq run --dry-run`: its tokens, and its time."""

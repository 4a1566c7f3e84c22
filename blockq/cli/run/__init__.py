"""What `blockq run` does: answer one prompt or a whole file, or only try the file."""

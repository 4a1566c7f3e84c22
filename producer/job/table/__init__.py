"""The job of a table: `blockq run` and `Client.table`, with the journal that resumes it."""

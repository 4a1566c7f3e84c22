"""The benchmark behind `blockq bench`."""

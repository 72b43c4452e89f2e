"""Reading and writing files, with no knowledge of ranks."""

"""Tasks: their pairs, their instructions and the files they come from."""

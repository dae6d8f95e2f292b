"""A pytest benchmark for function vectors."""

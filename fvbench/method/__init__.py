"""The steps that lead from a task to function vectors and their outcomes."""

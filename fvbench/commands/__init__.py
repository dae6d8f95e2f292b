"""The subcommands of `fvbench`, one a file."""

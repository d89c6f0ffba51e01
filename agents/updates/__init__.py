"""Rules that turn an estimate into a step, one to a file."""

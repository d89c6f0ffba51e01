"""What is maximised: one criterion to a file, with its equations and its optimum."""

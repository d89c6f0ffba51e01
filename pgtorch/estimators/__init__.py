"""Estimators of the gradient: one method to a file, with its equation first."""

"""Walks through an MDP, and the sums along them. Nothing here uses the solver."""

"""Walks through an MDP, and the sums along them."""

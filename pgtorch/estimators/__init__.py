"""Sampled gradients, and what can be said exactly about them."""

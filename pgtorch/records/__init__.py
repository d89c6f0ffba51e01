"""Runs: their settings, how they are put together and carried out, and what they leave on disk."""

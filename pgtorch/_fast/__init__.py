"""Kernels that repeat a definition for speed, and the replay. With these switched off, everything still works."""

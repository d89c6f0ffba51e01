"""Compiling, caching, threads and memory, and every private call into PyTorch or Numba."""

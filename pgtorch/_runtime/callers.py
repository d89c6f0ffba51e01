"""Telling a user's own code from that of libraries."""

import functools


@functools.cache
def is_within(module: str, packages: tuple[str, ...]) -> bool:
    """Whether a module is one of these, or inside one. `random_walk` is no part of `random`."""
    return any(module == package or module.startswith(f"{package}.") for package in packages)

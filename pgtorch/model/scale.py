"""Sizes that hold at any scale of the rewards: a square overflows past 1e154, and vanishes under 1e-162."""

from typing import Any

import numpy as np


def unit_of(values: Any, axis: Any = None) -> Any:
    """A power of two near the largest size among `values`. Dividing by it changes no digit."""
    return np.ldexp(0.5, np.frexp(np.max(np.abs(values), axis, initial=0.0))[1])


def norm(values: Any, axis: int | None = None) -> Any:
    """The Euclidean norm, of everything or along the first axis."""
    unit = unit_of(values, axis)
    scaled = np.divide(values, unit)
    return unit * np.sqrt((scaled * scaled).sum(axis))

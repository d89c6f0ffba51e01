"""The simplex method in exact arithmetic, for the small linear programs of a constrained optimum.

A solver in floating point has one tolerance for all its numbers, so a huge cost hides a small one.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from pgtorch._runtime.compiled import Array


def _whole(numbers: Sequence[Fraction]) -> tuple[Array, int]:
    """The numbers as integers, and what they were multiplied by."""
    scale = math.lcm(*(number.denominator for number in numbers))
    return np.array([int(number * scale) for number in numbers], object), scale


class Simplex:
    """Maximise gain · x over x ≥ 0 with A x ≤ `bounds`, which are positive. Columns may be added between solves.

    It holds the inverse of the basis as integers over one `divisor`, with the objective as its last row.
    """

    def __init__(self, bounds: Sequence[Fraction]) -> None:
        self.rows = len(bounds)
        self.inverse = np.eye(self.rows + 1, dtype=int).astype(object)
        self.divisor = 1
        self.bounds, self.bounds_scale = _whole([*bounds, Fraction(0)])
        self.columns = [(column, 1) for column in self.inverse[:-1].copy()]  # first the slacks
        self.basis = list(range(self.rows))

    def add(self, column: Sequence[Fraction], gain: Fraction) -> None:
        self.columns.append(_whole([*column, -gain]))

    def solve(self) -> tuple[list[Fraction], list[Fraction]]:
        """x, and the price of each bound. Bland's rule, of the first column and row that will do, cannot cycle."""
        while (entering := self._first_that_gains()) is not None:
            column = self.inverse @ self.columns[entering][0]
            values = self.inverse @ self.bounds
            limiting = (row for row in range(self.rows) if column[row] > 0)
            row = min(limiting, key=lambda row: (Fraction(values[row], column[row]), self.basis[row]))
            kept = self.inverse[row].copy()
            self.inverse = (self.inverse * column[row] - np.outer(column, kept)) // self.divisor
            self.inverse[row], self.divisor, self.basis[row] = kept, column[row], entering
        x = [Fraction(0)] * len(self.columns)
        for index, value in zip(self.basis, self.inverse @ self.bounds, strict=False):
            x[index] = Fraction(value * self.columns[index][1], self.divisor * self.bounds_scale)
        return x[self.rows :], [Fraction(price, self.divisor) for price in self.inverse[-1, :-1]]

    def _first_that_gains(self) -> int | None:
        return next((k for k, (column, _) in enumerate(self.columns) if self.inverse[-1] @ column < 0), None)

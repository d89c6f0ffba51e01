"""A uniform random number that knows only its interval, and splits that when it is compared."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np

from pgtorch.sampling.chance import MAX_WAYS, Chance, Unlistable, users_line

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal)


@dataclass
class _Interval:
    """All that is known so far of one draw from [0, 1)."""

    chance: Chance
    run: int
    low: float = 0.0
    high: float = 1.0


class Uniform:
    """scale · u + shift, for a draw u."""

    def __init__(self, interval: _Interval, scale: float = 1.0, shift: float = 0.0) -> None:
        self._interval, self._scale, self._shift = interval, scale, shift

    @classmethod
    def drawn(cls, chance: Chance) -> Self:
        return cls(_Interval(chance, chance.runs))

    def settled(self, thresholds: Any) -> float:
        """A number on the same side of each threshold as this one, which chance now decides."""
        known = self._interval
        if known.run != known.chance.runs:
            raise Unlistable(f"{users_line()} uses a random number that an earlier step drew, which is hidden state")
        cuts = ((np.asarray(thresholds, float).ravel() - self._shift) / self._scale).tolist()
        edges = [known.low, *sorted({cut for cut in cuts if known.low < cut < known.high}), known.high]
        lengths = [(high - low) / (known.high - known.low) for low, high in itertools.pairwise(edges)]
        piece = known.chance.pick(lengths, refines=known.high - known.low < 1)
        known.low, known.high = edges[piece : piece + 2]
        return self._scale * (known.low + known.high) / 2 + self._shift

    def _compare(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        return compare(self.settled(other), other)

    def _rounded(self, rounding: Callable[[float], int], offset: float = 0.0) -> int:
        low, high = sorted((self._shift, self._shift + self._scale))
        if high - low > MAX_WAYS:
            raise Unlistable(f"{users_line()} turns a random number into more than {MAX_WAYS:,} whole ones")
        return rounding(self.settled(np.arange(math.floor(low), high + 1) + offset))

    def _affine(self, scale: Any, shift: Any) -> Any:
        if not isinstance(scale, Real) or not isinstance(shift, Real):
            self._refuse()
        if scale == 0:
            return shift
        return Uniform(self._interval, float(scale) * self._scale, float(scale) * self._shift + float(shift))

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unlistable(f"{users_line()} uses a continuous random number, and does not only compare it")

    def __lt__(self, other: Any) -> Any:
        return self._compare(operator.lt, other)

    def __gt__(self, other: Any) -> Any:
        return self._compare(operator.gt, other)

    def __add__(self, other: Any) -> Any:
        return self._affine(1, other)

    def __sub__(self, other: Any) -> Any:
        return self._affine(1, -other)

    def __rsub__(self, other: Any) -> Any:
        return self._affine(-1, other)

    def __mul__(self, other: Any) -> Any:
        return self._affine(other, 0)

    def __truediv__(self, other: Any) -> Any:
        return self._affine(1 / other, 0)

    def __neg__(self) -> Any:
        return self._affine(-1, 0)

    def __int__(self) -> int:
        return self._rounded(int)

    def __floor__(self) -> int:
        return self._rounded(math.floor)

    def __round__(self, digits: int | None = None) -> int:
        return self._refuse() if digits else self._rounded(round, 0.5)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    # It equals a threshold with chance 0.
    __le__, __ge__, __radd__, __rmul__ = __lt__, __gt__, __add__, __mul__
    __float__ = __hash__ = __pow__ = __rtruediv__ = __mod__ = __abs__ = _refuse

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        """An array of thresholds splits it in one draw."""
        if function in _COMPARISONS:
            number = self.settled(operands[1] if operands[0] is self else operands[0])
            return function(*(number if operand is self else operand for operand in operands))
        if function is np.floor:
            return float(math.floor(self))
        if function not in (np.add, np.subtract, np.multiply, np.divide):
            self._refuse()
        return function(*(np.array(operand, object) for operand in operands))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.searchsorted:
            return function(arguments[0], self.settled(arguments[0]), *arguments[2:], **options)
        return (
            function(self.settled(arguments[1]), *arguments[1:], **options)
            if function is np.digitize
            else self._refuse()
        )

"""Stand-ins for NumPy's and Python's random generators, which make each draw by `Chance.pick`."""

import math
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from pgtorch.envs.readers.uniform import Uniform
from pgtorch.sampling.chance import MAX_WAYS, Chance, Unlistable, users_line


class _StandIn:
    def __init__(self, chance: Chance) -> None:
        self._chance = chance

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*_: Any, **__: Any) -> None:
            raise Unlistable(f"{users_line()} draws by `{name}`, whose values cannot be listed")

        return refuse

    def seed(self, seed: Any = None) -> None:
        if seed is not None:
            raise Unlistable(f"{users_line()} seeds a generator with a fixed number, so its draws are hidden state")

    def _below(self, count: int) -> int:
        if count > MAX_WAYS:
            raise Unlistable(f"{users_line()} draws one of {count:,} numbers, and at most {MAX_WAYS:,} are listed")
        if count < 1:
            raise ValueError("there is nothing to draw from")
        return self._chance.pick([1 / count] * count)

    def _weighted(self, weights: Any) -> int:
        shares = np.asarray(weights, float)
        return self._chance.pick((shares / shares.sum()).tolist())

    def _order(self, count: int) -> Iterator[int]:
        """A random order of range(count), drawn only as far as it is read."""
        left = list(range(count))
        while left:
            yield left.pop(self._below(len(left)))

    def shuffle(self, items: Any) -> None:
        before = items.copy()
        for place, index in enumerate(self._order(len(items))):
            items[place] = before[index]


def _filled(draw: Callable[..., Any], size: Any, dtype: Any, *parameters: Any) -> Any:
    """One draw for each entry, with the `parameters` broadcast as NumPy does."""
    if size is None and all(np.ndim(parameter) == 0 for parameter in parameters):
        return draw(*parameters) if dtype is object else np.dtype(dtype).type(draw(*parameters))
    result = np.empty(np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size, dtype)
    spread = [np.broadcast_to(parameter, result.shape) for parameter in parameters]
    for index in np.ndindex(result.shape):
        result[index] = draw(*(parameter[index] for parameter in spread))
    return result


class _Permutation:
    """The result of `permutation`. Most of one is usually never read, and so need not multiply the ways."""

    def __init__(self, items: Any, order: Iterator[int]) -> None:
        self._items, self._order = items, order
        self._drawn: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        places = np.arange(len(self))[key]
        for place in np.ravel(places).tolist():
            if place not in self._drawn:
                self._drawn[place] = next(self._order)
        return self._items[
            np.reshape([self._drawn[place] for place in np.ravel(places).tolist()], places.shape).astype(int)
        ]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self[:], dtype)

    def __deepcopy__(self, _: Any) -> Any:
        raise Unlistable("it keeps a random permutation for later steps, which is hidden state")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[:], name)


class NumpyStandIn(_StandIn):
    """For a `Generator`, a `RandomState`, and the functions of `np.random`."""

    def random(self, size: Any = None, dtype: Any = None) -> Any:
        return _filled(lambda: Uniform.drawn(self._chance), size, object)

    random_sample = random

    def rand(self, *size: int) -> Any:
        return self.random(size or None)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _filled(lambda low, high: self.random() * (high - low) + low, size, object, low, high)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return _filled(
            lambda low, high: int(low) + self._below(int(high) - int(low) + endpoint), size, dtype, low, high
        )

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        drawn = self.integers(low, high, size, dtype)
        return drawn if np.ndim(drawn) else int(drawn)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        def draw(n: int, p: float) -> int:
            return self._chance.pick([math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)])

        return _filled(draw, size, int, n, p)

    def multinomial(self, n: int, pvals: Any) -> Any:
        return np.bincount([self._weighted(pvals) for _ in range(n)], minlength=len(pvals))

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, **_: Any) -> Any:
        items = np.arange(operator.index(a)) if np.ndim(a) == 0 else np.asarray(a)
        weights = np.ones(len(items)) if p is None else np.array(p, float)

        def draw() -> int:
            index = self._weighted(weights)
            weights[index] *= replace
            return index

        return items[_filled(draw, size, int)]

    def permutation(self, x: Any) -> _Permutation:
        items = np.arange(operator.index(x)) if np.ndim(x) == 0 else np.asarray(x)
        return _Permutation(items, self._order(len(items)))


class PythonStandIn(_StandIn):
    """For a `random.Random`, and the functions of `random`."""

    def random(self) -> Uniform:
        return Uniform.drawn(self._chance)

    def uniform(self, a: float, b: float) -> Any:
        return self.random() * (b - a) + a

    def choice(self, seq: Sequence[Any]) -> Any:
        return seq[self._below(len(seq))]

    def randrange(self, *bounds: int) -> int:
        return int(self.choice(range(*bounds)))

    def randint(self, a: int, b: int) -> int:
        return self.randrange(a, b + 1)

    def getrandbits(self, k: int) -> int:
        return self._below(2**k)

    def choices(self, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1) -> list[Any]:
        if weights is None:
            weights = np.ones(len(population)) if cum_weights is None else np.diff(cum_weights, prepend=0)
        return [population[self._weighted(weights)] for _ in range(k)]

    def sample(self, population: Sequence[Any], k: int) -> list[Any]:
        order = self._order(len(population))
        return [population[next(order)] for _ in range(k)]


GENERATORS: dict[type, type[_StandIn]] = {
    np.random.Generator: NumpyStandIn,
    np.random.RandomState: NumpyStandIn,
    random.Random: PythonStandIn,
}

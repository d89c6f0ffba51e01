"""Stand-ins for NumPy's and Python's random generators, which make each draw by `Chance.pick`.

Each call of NumPy's is first made on a real generator. That checks the arguments, and shows the form of the result.
"""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self

import numpy as np

from pgtorch.envs.readers.uniform import Uniform
from pgtorch.envs.readers.unknown import Unknown, is_number
from pgtorch.sampling.chance import MAX_WAYS, NEGLIGIBLE, Chance, Unlistable, users_line

_FEW = 5  # items, up to which a permutation is drawn at once


def _refuse(name: str) -> NoReturn:
    raise Unlistable(f"{users_line()} calls the generator's `{name}`, whose values cannot be listed")


class _StandIn:
    stands_in = True

    def __init__(self, chance: Chance) -> None:
        self._chance = chance

    def __deepcopy__(self, _: object) -> Self:
        return self

    def seed(self, seed: object = None, version: int = 2) -> None:
        if seed is not None:
            raise Unlistable(f"{users_line()} seeds a generator with a fixed number, so its draws are hidden state")

    def _continuous(self, name: str, like: object) -> Unknown:
        return Unknown(self._chance, f"{users_line()} draws by `{name}` a continuous random number", like)

    def _randbelow(self, count: int) -> int:
        if count > MAX_WAYS:
            raise Unlistable(f"{users_line()} draws one of {count:,} numbers, and at most {MAX_WAYS:,} are listed")
        return self._chance.pick([1 / count] * count)

    def _weighted(self, weights: Iterable[float]) -> int:
        shares = np.fromiter(weights, float)
        return self._chance.pick((shares / shares.sum()).tolist())

    def _order(self, count: int) -> Iterator[int]:
        """A random order of range(count), drawn only as far as it is read."""
        left = list(range(count))
        while left:
            yield left.pop(self._randbelow(len(left)))

    def _shuffle(self, x: Any, axis: int = 0) -> None:
        items = x.swapaxes(0, axis) if axis else x
        before = items.copy()
        for place, index in enumerate(self._order(len(items))):
            items[place] = before[index]

    def _binomial(self, n: int, p: float) -> int:
        if n <= 1000 or p in (0, 1):
            return self._chance.pick([math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)])
        return self._chance.pick(_by_ratios(lambda k: (n - k) / (k + 1) * p / (1 - p)))


def _by_ratios(ratio: Callable[[int], float]) -> list[float]:
    """The chances of 0, 1, 2 and so on, from ratio(k) = Pr(k + 1) / Pr(k), until the tail is lost in rounding."""
    logs, top = [0.0], 0.0
    while (step := ratio(len(logs) - 1)) > 0 and (step >= 1 or logs[-1] - top > math.log(NEGLIGIBLE * (1 - step))):
        if len(logs) > MAX_WAYS:
            raise Unlistable(f"{users_line()} draws from a distribution with more than {MAX_WAYS:,} likely values")
        logs.append(logs[-1] + math.log(step))
        top = max(top, logs[-1])
    weights = np.exp(np.array(logs) - top)
    return list(np.where(weights > NEGLIGIBLE**2, weights / weights.sum(), 0).tolist())


def _in_form(like: Any, values: list[Any]) -> Any:
    """With the type, dtype and shape of the real result."""
    if not isinstance(like, np.ndarray):
        return values[0] if isinstance(like, float | np.floating) else type(like)(values[0])
    kind = object if like.dtype.kind == "f" else like.dtype  # only that can hold stand-ins for continuous numbers
    return np.fromiter(values, kind, like.size).reshape(like.shape)


def _each(like: Any, draw: Callable[..., Any], *parameters: Any) -> Any:
    """One draw for each entry, with the `parameters` broadcast as NumPy does."""
    count = like.size if isinstance(like, np.ndarray) else 1
    spread = [
        [own] * count if is_number(own) else np.broadcast_to(own, np.shape(like)).ravel().tolist() for own in parameters
    ]
    return _in_form(like, [draw(*entry) for _, *entry in zip(range(count), *spread, strict=True)])


class _Permutation(np.lib.mixins.NDArrayOperatorsMixin):
    """A long one. Most of it is usually never read, and so need not multiply the ways."""

    stands_in = True

    def __init__(self, items: Any, order: Iterator[int], chance: Chance) -> None:
        self._items, self._order, self._chance, self._run = items, order, chance, chance.runs
        self._drawn: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        if self._run != self._chance.runs:
            raise Unlistable(f"{users_line()} uses a random permutation from an earlier step, which is hidden state")
        places = np.arange(len(self))[key]
        for place in np.ravel(places).tolist():
            if place not in self._drawn:
                self._drawn[place] = next(self._order)
        drawn = [self._drawn[place] for place in np.ravel(places).tolist()]
        return self._items[np.reshape(drawn, places.shape).astype(int)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(function, method)(*(self[:] if own is self else own for own in operands), **options)

    def __eq__(self, other: object) -> Any:
        return isinstance(other, _Permutation) or self[:] == other  # to a search, all that are left over are alike

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[:], name)


class NumpyStandIn(_StandIn):
    """For a generator like `real`, which is a `Generator` or a `RandomState`. `own` is the class of the user's."""

    def __init__(self, chance: Chance, real: Any, own: type | None = None) -> None:
        super().__init__(chance)
        self._real, self._own = real, own or type(real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._real, name):
            return getattr(self._own, name).__get__(self)  # a method that the user's class has added
        if not callable(getattr(self._real, name)):
            _refuse(name)

        def call(*arguments: Any, **options: Any) -> Any:
            if name == "shuffle":
                return self._shuffle(*arguments, **options)
            if name == "choice":
                return self._choice(*arguments, **options)
            like = getattr(self._real, name)(*arguments, **options)
            if options.get("out") is None and (draw := getattr(type(self), f"_draw_{name}", None)):
                return draw(self, like, *arguments, **options)
            if "out" in options or name == "permuted" or not isinstance(like, float | np.floating | np.ndarray):
                _refuse(name)
            if np.asarray(like).dtype.kind != "f":
                _refuse(name)
            if name == "normal" and not np.any(options.get("scale", [*arguments, 1, 1][1])):
                return like
            return _each(like, lambda: self._continuous(name, 0.5))

        vars(self)[name] = call
        return call

    def _draw_random(self, like: Any, *_: Any, **__: Any) -> Any:
        return _each(like, lambda: Uniform(self._chance))

    _draw_random_sample = _draw_rand = _draw_random

    def _draw_uniform(self, like: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _each(like, lambda low, high: Uniform(self._chance) * (high - low) + low, low, high)

    def _draw_integers(
        self, like: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = None, endpoint: bool = False
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return _each(like, lambda low, high: int(low) + self._randbelow(int(high) - int(low) + endpoint), low, high)

    _draw_randint = _draw_integers

    def _draw_binomial(self, like: Any, n: Any, p: Any, size: Any = None) -> Any:
        return _each(like, lambda n, p: self._binomial(int(n), float(p)), n, p)

    def _draw_poisson(self, like: Any, lam: Any = 1.0, size: Any = None) -> Any:
        return _each(like, lambda lam: self._chance.pick(_poisson(float(lam))), lam)

    def _draw_geometric(self, like: Any, p: Any, size: Any = None) -> Any:
        return _each(like, lambda p: 1 + self._chance.pick(_negative_binomial(1.0, float(p))), p)

    def _draw_negative_binomial(self, like: Any, n: Any, p: Any, size: Any = None) -> Any:
        return _each(like, lambda n, p: self._chance.pick(_negative_binomial(float(n), float(p))), n, p)

    def _draw_logseries(self, like: Any, p: Any, size: Any = None) -> Any:
        return _each(like, lambda p: 1 + self._chance.pick(_by_ratios(lambda k: p * (k + 1) / (k + 2))), p)

    def _draw_hypergeometric(self, like: Any, ngood: Any, nbad: Any, nsample: Any, size: Any = None) -> Any:
        def draw(good: int, bad: int, n: int) -> int:
            ways = math.comb(good + bad, n)
            return self._chance.pick([math.comb(good, k) * math.comb(bad, n - k) / ways for k in range(n + 1)])

        return _each(like, draw, ngood, nbad, nsample)

    def _draw_multinomial(self, like: Any, n: Any, pvals: Any, size: Any = None) -> Any:
        """The last outcome has whatever chance the others leave."""
        shares = np.broadcast_to(np.asarray(pvals, float), like.shape).reshape(-1, like.shape[-1])
        counts = []
        for trials, row in zip(np.broadcast_to(n, like.shape[:-1]).ravel().tolist(), shares, strict=True):
            left = 1 - math.fsum(row[:-1])
            weights = [*row[:-1], row[-1] if abs(left - row[-1]) < 1e-15 else max(left, 0)]
            if trials == 1:
                counts += np.eye(len(row), dtype=int)[self._weighted(weights)].tolist()
                continue
            for k, weight in enumerate(weights):
                counts.append(self._binomial(trials, weight / (math.fsum(weights[k:]) or 1)))
                trials -= counts[-1]
        return _in_form(like, counts)

    def _choice(self, a: Any, size: Any = None, replace: Any = True, p: Any = None, *more: Any, **options: Any) -> Any:
        """It draws places, in the form that the real one gives them for a number `a`."""
        options |= dict(zip(("axis", "shuffle"), more, strict=False))
        self._real.choice(a, size, replace, p, **options)
        items, axis = np.asarray(a), options.get("axis", 0)
        count = items.shape[axis] if items.ndim else operator.index(a)
        weights = np.ones(count) if p is None else np.array(p, float)
        if not replace and p is None and not options.get("shuffle", True):
            _refuse("choice(shuffle=False)")

        def draw() -> int:
            place = self._weighted(weights)
            weights[place] *= bool(replace)
            return place

        places = _each(self._real.choice(count, size, replace, p), draw)
        return items[(slice(None),) * (axis % items.ndim) + (places,)] if items.ndim else places

    def _draw_permutation(self, like: Any, x: Any, axis: int = 0) -> Any:
        items = np.arange(len(like)) if np.ndim(x) == 0 else np.asarray(x)
        if len(items) > _FEW and not axis:
            return _Permutation(items, self._order(len(items)), self._chance)
        return items.take(np.fromiter(self._order(items.shape[axis]), int), axis)


@functools.lru_cache(maxsize=256)
def _poisson(mean: float) -> list[float]:
    return _by_ratios(lambda k: mean / (k + 1))


@functools.lru_cache(maxsize=256)
def _negative_binomial(successes: float, chance: float) -> list[float]:
    return _by_ratios(lambda k: (1 - chance) * (k + successes) / (k + 1))


class PythonStandIn(_StandIn, random.Random):
    """Python's own methods do the rest, as they draw through `random` and `_randbelow`."""

    _randbelow, shuffle, gauss_next = _StandIn._randbelow, _StandIn._shuffle, None

    def __init__(self, chance: Chance) -> None:
        super().__init__(chance)
        self._real = random.Random(0)

    def random(self) -> Any:
        return Uniform(self._chance)

    def getrandbits(self, k: int) -> int:
        return self._randbelow(2**k)

    def binomialvariate(self, n: int = 1, p: float = 0.5) -> int:
        return self._binomial(n, p)

    def choices(self, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1) -> list[Any]:
        weights = None if weights is None else list(weights)
        self._real.choices(population, weights, cum_weights=cum_weights)
        if cum_weights is not None:
            weights = [after - before for before, after in itertools.pairwise([0, *cum_weights])]
        return [population[self._weighted(weights or [1] * len(population))] for _ in range(k)]

    def sample(self, population: Any, k: int, *, counts: Any = None) -> list[Any]:
        if counts is not None:
            return super().sample(population, k, counts=counts)
        self._real.sample(population, k)
        return [population[place] for place in itertools.islice(self._order(len(population)), k)]

    def getstate(self) -> NoReturn:
        _refuse("getstate")

    def setstate(self, state: object) -> NoReturn:
        _refuse("setstate")


def _continuous_method(name: str) -> Callable[..., Any]:
    def method(self: PythonStandIn, *arguments: Any, **options: Any) -> Any:
        first, second = (getattr(self._real, name)(*arguments, **options) for _ in range(2))
        is_constant = name in ("gauss", "normalvariate") and first == second
        return first if is_constant else self._continuous(name, 0.5)

    return method


for _name in vars(random.Random).keys() - vars(PythonStandIn).keys():
    if _name.endswith("variate") or _name in ("gauss", "triangular"):
        setattr(PythonStandIn, _name, _continuous_method(_name))

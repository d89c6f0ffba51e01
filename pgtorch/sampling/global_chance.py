"""NumPy's and Python's global generators, from which some environments draw in place of their own `np_random`."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

_NUMPY: Any = np.random  # whose annotations leave out the global bit generator


class GlobalChance:
    """A seeded state of both global generators. Inside `in_use()` they draw from it, and it keeps its place."""

    def __init__(self, seed: int) -> None:
        self._numpy: np.random.BitGenerator = np.random.PCG64([seed, 1])  # not the stream of `reset(seed=seed)`
        self._python = random.Random(seed).getstate()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The user's own generators are put back afterwards."""
        users_numpy = _NUMPY.get_bit_generator()
        users_python = random.getstate()
        _NUMPY.set_bit_generator(self._numpy)
        random.setstate(self._python)
        try:
            yield
        finally:
            self._python = random.getstate()
            _NUMPY.set_bit_generator(users_numpy)
            random.setstate(users_python)


def seeded_globals(seed: int) -> AbstractContextManager[None]:
    return GlobalChance(seed).in_use()

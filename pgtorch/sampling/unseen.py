"""Noticing a draw from any random generator at all, wherever that is kept.

An exact listing is right only if all chance goes through it. A generator that exists beforehand shows by its state. One
that is made along the way shows by asking the operating system for a seed, unless it has a seed and so is no chance.
"""

import gc
import itertools
import os
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pgtorch._runtime.private import private

_Random = random.Random  # the real one, even while a stand-in has its name


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))


def state_of(generator: object) -> object:
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, _Random):
        return _Random.getstate(generator)
    return private("numba_chance").rnd_get_state(generator)


class AllGenerators:
    """The states of all NumPy's and Python's generators that now exist, and of PyTorch's and Numba's global ones."""

    def __init__(self) -> None:
        kinds = _family(np.random.BitGenerator) | _family(random.Random) - _family(random.SystemRandom)
        everything = gc.get_objects()
        found = [*itertools.compress(everything, map(kinds.__contains__, map(type, everything)))]
        numpys = np.random.get_bit_generator()  # type: ignore[attr-defined]
        shared = {"NumPy": numpys, "Python": vars(random)["_inst"], "PyTorch": torch.default_generator}
        self._names = {id(generator): f"{owner}'s global generator" for owner, generator in shared.items()}
        if numba := private("numba_chance"):
            found += (addresses := [numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()])
            self._names |= dict.fromkeys(map(id, addresses), "Numba's generator")
        self._states = [(generator, state_of(generator)) for generator in (*found, *shared.values())]

    def look_again(self) -> None:
        """Take the present states of the same generators."""
        self._states = [(generator, state_of(generator)) for generator, _ in self._states]

    def moved(self) -> str | None:
        """The name of one that has moved since."""
        for generator, state in self._states:
            if state_of(generator) != state:
                return self._names.get(id(generator)) or _name_of(generator)
        return None


def _name_of(generator: object) -> str:
    """By the variable that holds it, or that holds what it is a part of."""
    holders, kind = [generator], type(generator).__name__
    for _ in range(3):
        found = [own for own in gc.get_referrers(*holders) if not isinstance(own, list | tuple)]
        for scope in found:
            for name, value in (scope if isinstance(scope, dict) else getattr(scope, "__dict__", {})).items():
                if any(value is own for own in holders) and isinstance(name, str):
                    return f"the generator `{name}`"
        holders = found
    return f"a {kind} generator"


class NoTorchGenerators(TorchFunctionMode):
    """Calls refuse(name) at a draw from one. The garbage collector does not list them, but each draw must name one."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self.refuse = refuse

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if options and options.get("generator") is not None:
            self.refuse(f"a torch.Generator, by `{function.__name__}`")
        return function(*arguments, **options or {})


@contextmanager
def no_system_chance(refuse: Callable[[str], None]) -> Iterator[None]:
    """Call refuse(name) at a draw from the operating system's generator."""
    seed, real = random.Random.seed, os.urandom

    def urandom(size: int) -> bytes:
        refuse("the operating system's generator, as `secrets` and a new generator with no seed do")
        return real(size)

    def seeded(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, urandom(32) if a is None else a, version)

    with patch("os.urandom", urandom), patch("random._urandom", urandom), patch.object(random.Random, "seed", seeded):
        yield

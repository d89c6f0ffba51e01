"""Swapping the random generators that an environment can reach, for a while."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from gymnasium.utils import seeding
from gymnasium.wrappers import PassiveEnvChecker

from pgtorch.envs.readers.insides import own_packages
from pgtorch.envs.readers.snapshots import Baseline
from pgtorch.envs.readers.stand_ins import NumpyStandIn, PythonStandIn
from pgtorch.envs.readers.toy_text import Env
from pgtorch.sampling.chance import Chance, Unlistable, users_line
from pgtorch.sampling.global_chance import seeded_globals
from pgtorch.sampling.unseen import AllGenerators, NoTorchGenerators, no_system_chance

_NUMPY_KINDS = np.random.Generator, np.random.RandomState
_PYTHON_KINDS = random.Random, random.SystemRandom


class UnseenChance(Unlistable):
    """A generator that has no stand-in has moved."""


def layers_of(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    while hasattr(env, "__dict__"):
        yield env
        env = vars(env).get("env")


def _in_place_of(value: Any, other: Callable[[Any], Any]) -> Any:
    """For a generator or one of its methods, the same of other(generator). Anything else stays."""
    owner = getattr(value, "__self__", None) if callable(value) and not isinstance(value, type) else value
    if type(owner) not in _PYTHON_KINDS and not _is_numpys(type(owner)):
        return value
    return other(owner) if owner is value else getattr(other(owner), value.__name__)


def _is_numpys(kind: type) -> bool:
    """A subclass counts if it only adds methods, as the old Gym's does."""
    base = next((base for base in _NUMPY_KINDS if issubclass(kind, base)), None)
    return kind is base or bool(base and not any(name in dir(base) for name in vars(kind) if name[0] != "_"))


def _spare(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return type(generator)(np.random.PCG64(1))
    return random.Random(1) if isinstance(generator, random.Random) else type(generator)(1)


@contextmanager
def borrowed(env: Env) -> Iterator[None]:
    """Step `env` without drawing it, and with seeded generators. Afterwards it and all that it holds are as before."""
    classes = (kind for layer in layers_of(env) for kind in type(layer).__mro__)
    token = own_packages.set(frozenset(kind.__module__.partition(".")[0] for kind in classes))
    before = Baseline(env)
    try:
        before.substitute(lambda value: _in_place_of(value, _spare))
        for part in (node.value for node in before.nodes.values()):
            if type(part) is PassiveEnvChecker:  # which acts otherwise on its first steps
                vars(part).update(step=part.env.step, reset=part.env.reset)
            elif isinstance(getattr(type(part), "np_random", None), property):  # it is made on first use
                vars(part).update(_first_generator(part))
        vars(env.unwrapped)["render_mode"] = None
        with torch.random.fork_rng([]), seeded_globals(0):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        before.undo()
        own_packages.reset(token)


def _first_generator(owner: Any) -> dict[str, Any]:
    generator = owner.np_random
    return {name: _in_place_of(own, _spare) for name, own in vars(owner).items() if own is generator}


@contextmanager
def standing_in(env: Env, chance: Chance) -> Iterator[Callable[[], None]]:
    """Make the generators that `env` can reach draw by `chance`. It gives a check that no other one has moved."""
    before, unseen = Baseline(env), AllGenerators()
    generator, legacy = (NumpyStandIn(chance, real) for real in (np.random.default_rng(0), np.random.RandomState(0)))
    python = PythonStandIn(chance)
    seeding_one: list[object] = []  # making a seeded RandomState asks the operating system too, to no effect

    def stand_in(real: Any) -> Any:
        if isinstance(real, _PYTHON_KINDS):
            return python
        return NumpyStandIn(chance, (legacy if isinstance(real, _NUMPY_KINDS[1]) else generator)._real, type(real))

    def unless_seeded(make: Any, unseeded: Any) -> type:
        """A new generator stands in too, unless it has a seed, as for a fixed layout."""

        class Maker(type):
            def __call__(cls, seed: Any = None) -> Any:
                if seed is None or hasattr(seed, "stands_in"):
                    return unseeded
                seeding_one.append(seed)
                made = make(seed)
                seeding_one.pop()
                return made

            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, make)

        return Maker(make.__name__, (), {})

    makers = {np.random.default_rng: generator, np.random.RandomState: legacy, random.Random: python}
    swaps: dict[int, Any] = {id(make): unless_seeded(make, own) for make, own in makers.items()}
    swaps[id(seeding.np_random)] = unless_seeded(seeding.np_random, (generator, 0))
    swaps |= {id(np.random.sample): legacy.random, id(np.random.ranf): legacy.random, id(np.random.seed): legacy.seed}

    def other(value: Any) -> Any:
        return swaps[id(value)] if id(value) in swaps else _in_place_of(value, stand_in)

    def refuse(name: str) -> None:
        if not seeding_one:
            raise UnseenChance(f"{users_line()} draws from {name}, which cannot be listed")

    def check() -> None:
        if name := unseen.moved():
            raise UnseenChance(f"it draws from {name} in a way that cannot be listed. Draw from `self.np_random`")

    with ExitStack() as stack:
        stack.callback(before.undo)
        before.substitute(other)
        stack.enter_context(no_system_chance(refuse))
        stack.enter_context(NoTorchGenerators(refuse))
        modules = np.random, random, seeding
        changes = [(own, name, other(value)) for own in modules for name, value in vars(own).items()]
        for module, name, value in changes:
            if value is not vars(module)[name]:
                stack.enter_context(patch.object(module, name, value))
        try:
            yield check
        finally:  # whatever else went wrong may have come from that
            check()

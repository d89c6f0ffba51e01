"""Where an environment keeps its random generators, and swapping them for a while."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from pgtorch._runtime.callers import is_within
from pgtorch.envs.readers.stand_ins import GENERATORS, NumpyStandIn, PythonStandIn
from pgtorch.sampling.chance import Chance

_OURS = ("pgtorch", "gymnasium", "numpy", "builtins", "typing", "abc")
_DEEPEST = 3  # objects within objects in which a generator is looked for


def layers_of(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    while hasattr(env, "__dict__"):
        yield env
        env = vars(env).get("env")


def _holders(owner: Any, depth: int = 0) -> Iterator[Any]:
    """An object, and those among its attributes that may have generators of their own."""
    yield owner
    if isinstance(owner, gymnasium.Space):
        _ = owner.np_random  # which makes it
    for member in list(vars(owner).values()) if depth < _DEEPEST else ():
        inner = (
            member.values() if isinstance(member, dict) else member if isinstance(member, list | tuple) else [member]
        )
        for part in inner if len(inner) < 100 else ():
            is_users = not is_within(type(part).__module__, _OURS) and not isinstance(part, type | gymnasium.Env)
            if hasattr(part, "__dict__") and (is_users or isinstance(part, gymnasium.Space)):
                yield from _holders(part, depth + 1)


def _scopes(env: Any) -> list[dict[str, Any]]:
    """The attributes of the environment and its parts, and the globals of the user's modules that define them."""
    holders = [holder for layer in layers_of(env) for holder in _holders(layer)]
    names = {kind.__module__ for holder in holders for kind in type(holder).__mro__}
    modules = [sys.modules[name] for name in names if name in sys.modules and not is_within(name, (*_OURS, "random"))]
    return [vars(holder) for holder in (*holders, *modules)]


def _swaps(scopes: list[dict[str, Any]], other: Callable[[type], Any]) -> list[tuple[dict[str, Any], str, Any]]:
    """For each generator, or bound method of one: its scope, its name, and the same from other(its kind)."""
    swaps = []
    for scope in scopes:
        for name, value in list(scope.items()):
            owner = getattr(value, "__self__", None) if callable(value) else value
            if kind := next((kind for kind in GENERATORS if isinstance(owner, kind)), None):
                swaps.append((scope, name, other(kind) if owner is value else getattr(other(kind), value.__name__)))
    return swaps


@contextmanager
def _swapped(swaps: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    before = [(scope, name, scope[name]) for scope, name, _ in swaps]
    try:
        for scope, name, value in swaps:
            scope[name] = value
        yield
    finally:
        for scope, name, value in before:
            scope[name] = value


@contextmanager
def spare_generators(env: Any) -> Iterator[None]:
    """Give `env` seeded generators for a while, so that the user's own stay as they are."""
    spares = {kind: np.random.default_rng(1) if kind is np.random.Generator else kind(1) for kind in GENERATORS}
    with _swapped(_swaps(_scopes(env), spares.__getitem__)):
        yield


@contextmanager
def standing_in(env: Any, chance: Chance) -> Iterator[None]:
    """Make every generator that `env` can be seen to use draw by `chance`, for a while."""
    _ = env.unwrapped.np_random  # which makes it
    swaps = _swaps([*_scopes(env), vars(np.random), vars(random)], lambda kind: GENERATORS[kind](chance))
    swaps.append((vars(np.random), "seed", NumpyStandIn(chance).seed))
    for module, name, stand_in in (
        (np.random, "default_rng", NumpyStandIn),
        (np.random, "RandomState", NumpyStandIn),
        (random, "Random", PythonStandIn),
    ):
        swaps.append((vars(module), name, _unless_seeded(getattr(module, name), stand_in(chance))))
    with _swapped(swaps):
        yield


def _unless_seeded(make: Any, stand_in: Any) -> Any:
    """A new generator stands in too, unless it has a seed, as for a fixed layout."""

    class Maker(type):
        def __call__(cls, seed: Any = None) -> Any:
            return stand_in if seed is None else make(seed)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, make)

    return Maker(make.__name__, (), {})

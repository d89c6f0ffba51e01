"""Copies of an environment, by which a search goes back to a state."""

import copy
import pickle
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from pgtorch.envs.readers.generators import layers_of

_LARGE = 2000  # bytes of a member, from which sharing it saves time


def _members(env: Any) -> list[Any]:
    return [member for layer in layers_of(env) for name, member in vars(layer).items() if name != "env"]


def _is_copyable(member: Any) -> bool:
    try:
        copy.deepcopy(member)
    except Exception:  # a window, a font or a file may raise anything
        return False
    return True


def _content(member: Any) -> bytes:
    with suppress(Exception):  # whatever cannot be pickled is simply not shared
        return pickle.dumps(member)
    return b""


class Copier:
    """Its copies share the members that cannot be copied, and what no step changes."""

    def __init__(self, env: Any) -> None:
        self._shared = [member for member in _members(env) if not _is_copyable(member)]
        self._watched: list[tuple[Any, bytes]] = []

    def share_constants(self, env: Any, shares_large: bool) -> None:
        """The spaces of `env` and, if it `shares_large` ones, members such as a table. `are_constant` checks those."""
        self._shared += [member for member in _members(env) if isinstance(member, gymnasium.Space | EnvSpec)]
        contents = [(member, _content(member)) for member in _members(env) if shares_large]
        self._watched = [
            (own, content) for own, content in contents if len(content) > _LARGE and not self._is_shared(own)
        ]

    def _is_shared(self, member: Any) -> bool:
        return any(member is other for other in self._shared)

    def are_constant(self) -> bool:
        return all(_content(member) == content for member, content in self._watched)

    def __call__(self, env: Any) -> Any:
        copies = {id(member): member for member in (*self._shared, *(member for member, _ in self._watched))}
        inner = env.unwrapped
        if isinstance(inner, EzPickle):  # whose own copy would start afresh
            copies[id(inner)] = twin = object.__new__(type(inner))
            vars(twin).update(copy.deepcopy(vars(inner), copies))
        return copy.deepcopy(env, copies)

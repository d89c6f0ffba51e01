"""Any environment with finitely many observations, as one that observes state numbers."""

import copy
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from pgtorch.envs.readers.toy_text import Env, NoModel, discrete, own_generator, step
from pgtorch.envs.readers.unknown import is_unknown

_MOST_LISTED, _PLAYED_STEPS = 100_000, 20_000
_DIGITS = 12  # of a fractional observation, so that 0.1 + 0.2 is 0.3


def key_of(observation: Any) -> Hashable:
    if is_unknown(observation):
        observation.refuse()
    if isinstance(observation, Mapping):
        return tuple(key_of(observation[name]) for name in sorted(observation))
    if isinstance(observation, tuple | list):
        return tuple(map(key_of, observation))
    if isinstance(observation, np.ndarray):
        rounded = observation.astype(float).round(_DIGITS) if observation.dtype.kind == "f" else observation
        entries = rounded.ravel().tolist()
        entries = list(map(key_of, entries)) if observation.dtype.hasobject else entries
        return tuple(entries) if observation.ndim else entries[0]
    return round(float(observation), _DIGITS) if isinstance(observation, float | np.floating) else observation


class Numbered(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes `numbers[key]` of what `env` shows. Anything else is state `other`, or −1."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.numbers: dict[Hashable, int] = {}
        self.shown: dict[Hashable, Any] = {}  # the observation of a key, where that is more than the key
        self.other = -1
        #: The steps (key, action, next key) whose truncation comes from the state, and so ends the episode.
        self.cuts = set[tuple[Hashable, int, Hashable]]()
        self._key: Hashable = None

    def key(self, observation: Any) -> Hashable:
        return key_of(observation)

    def count(self, keys: Any) -> Self:
        """Number these keys, in order."""
        self.numbers = {key: number for number, key in enumerate(keys)}
        self.observation_space = spaces.Discrete(len(self.numbers))
        return self

    def observations(self) -> list[Any]:
        return [self.shown.get(key, key) for key in self.numbers]

    def around(self, env: Env) -> "Numbered":
        """The same numbering of another copy of the environment."""
        twin = copy.copy(self)
        twin.env, twin.observation_space = env, copy.copy(self.observation_space)
        return twin

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        self._key = self.key(observation)
        return self.numbers.get(self._key, self.other), info

    def step(self, action: Any) -> tuple[int, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated = step(self.env, action)
        before, self._key = self._key, self.key(observation)
        terminated = terminated or (truncated and (before, action, self._key) in self.cuts)
        state = self.numbers.get(self._key, 0 if terminated else self.other)  # nothing follows an end
        return state, reward, terminated, truncated, {}


def _ranges(space: Any) -> list[range] | None:
    """The values of each entry of an array of whole numbers."""
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    if isinstance(space, spaces.MultiDiscrete):
        return list(map(range, space.start.ravel().tolist(), (space.start + space.nvec).ravel().tolist()))
    if isinstance(space, spaces.Box) and space.dtype.kind in "iub":
        lows = space.low.ravel().tolist()
        highs = space.high.ravel().tolist()
        return [range(low, high + 1) for low, high in zip(lows, highs, strict=True)]
    return None


def elements_of(space: Any) -> list[Any] | None:
    """All that a space holds, if that is few enough."""
    if isinstance(space, spaces.Discrete):
        return list(range(space.start, space.start + space.n)) if space.n <= _MOST_LISTED else None
    parts: Any = _ranges(space)
    if isinstance(space, spaces.Tuple | spaces.Dict):
        members = space if isinstance(space, spaces.Tuple) else [space[name] for name in sorted(space)]
        parts = list(map(elements_of, members))
    if parts is None or any(part is None for part in parts):
        return None
    if math.prod(part.stop - part.start if isinstance(part, range) else len(part) for part in parts) > _MOST_LISTED:
        return None
    if isinstance(space, spaces.Tuple):
        return list(itertools.product(*parts))
    if isinstance(space, spaces.Dict):
        return [dict(zip(sorted(space), element, strict=True)) for element in itertools.product(*parts)]
    return list(np.array(list(itertools.product(*parts)), space.dtype).reshape(-1, *space.shape))


def random_play(env: Env, steps: int) -> Iterator[tuple[Any, bool]]:
    """Each observation that uniform actions meet, and whether it came with termination."""
    n_actions, first = discrete(env.action_space, "actions")
    random = own_generator()
    yield env.reset(seed=0)[0], False
    for count, action in enumerate(random.integers(n_actions, size=steps).tolist(), 1):
        observation, _, terminated, truncated = step(env, first + action)
        yield observation, terminated
        if terminated or truncated or count % 500 == 0:
            yield env.reset()[0], False


def numbered_for_sampling(env: Env) -> tuple[Numbered, str]:
    """By its space if that can be listed, and otherwise by what random play meets, with a note that says so."""
    numbered = Numbered(env)
    if elements := elements_of(env.observation_space):
        numbered.shown = {key_of(element): element for element in elements}
        return numbered.count(numbered.shown), ""
    met, seen = [], numbered.shown
    for observation, terminated in random_play(env, _PLAYED_STEPS):
        if not terminated:
            met.append(key_of(observation))
            if met[-1] not in seen:
                seen[met[-1]] = copy.deepcopy(observation)
    early = set(met[: len(met) * 9 // 10])
    if len(seen) - len(early) > len(met) / 100:
        raise NoModel(
            "Nor can it be sampled: random play keeps meeting new observations, and a table needs finitely many."
        )
    numbered.count([*seen, None]).other = len(seen)
    return numbered, f" Its states are the {len(seen):,} observations that random play met, and one for all others."

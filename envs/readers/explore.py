"""The exact MDP of a deterministic environment, by a breadth-first search over its real `step`."""

import copy
from collections import deque
from collections.abc import Hashable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete
from gymnasium.utils import EzPickle

from pgtorch._runtime.compiled import Array
from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.toy_text import Env, NoModel, discrete, only_start, unpacked
from pgtorch.model.mdp import TabularMDP

MAX_STATES = 50_000


class Explored(Numbered):
    """A state is whatever is observed, and the search goes back to one through copies of the environment."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.shown: dict[Hashable, Any] = {}  # the observation of each key met in the search

    def begin(self) -> tuple[Hashable, Any]:
        """The first state's key, and what `attempt` needs to act from it."""
        space = self.env.observation_space
        first = self.env.reset(seed=0)[0]
        if isinstance(space, Discrete):
            if space.n > MAX_STATES:
                raise NoModel(f"it has no table, and its {space.n:,} states are more than the {MAX_STATES:,} explored.")
            self.count(range(space.start, space.start + space.n))
            self.shown = {key: key for key in self.numbers}
        _check_whole(self.key(first))
        key = only_start(self.env, self.key)
        self.shown.setdefault(key, copy.deepcopy(first))
        info = self.env.reset(seed=0)[1]
        # Copies share what a step cannot change, and the generator, so that any use of it shows.
        self._shared: list[object] = [self.env.np_random]
        layer: Any = self.env
        while layer is not None:
            self._shared += [part for part in vars(layer).values() if isinstance(part, gymnasium.Space | EnvSpec)]
            layer = vars(layer).get("env")
        return key, (self.env, info)

    def allowed(self, saved: Any) -> Array:
        """The actions that may be taken there, by `action_masks()` or else `info["action_mask"]`."""
        env, info = saved
        n_actions = discrete(env.action_space, "actions")[0]
        if env.has_wrapper_attr("action_masks"):
            masks = env.get_wrapper_attr("action_masks")
            mask = masks() if callable(masks) else masks
        else:
            mask = info.get("action_mask") if isinstance(info, dict) else None
        mask = np.ones(n_actions, bool) if mask is None else np.array(mask, bool).ravel()
        if len(mask) != n_actions or not mask.any():
            raise NoModel(f"its action mask must have {n_actions} flags, and allow an action until the episode ends.")
        return mask

    def attempt(self, saved: Any, action: int) -> tuple[Hashable, Any, float, bool]:
        """The key and saved form of the next state, the reward, and whether the episode ended."""
        copies = {id(part): part for part in self._shared}
        inner = saved[0].unwrapped
        try:
            if isinstance(inner, EzPickle):  # whose own copy would start afresh
                copies[id(inner)] = twin = object.__new__(type(inner))
                vars(twin).update(copy.deepcopy(vars(inner), copies))
            env = copy.deepcopy(saved[0], copies)
        except (TypeError, copy.Error) as error:
            raise NoModel(f"it has no table, and cannot be copied to explore it ({error}).") from None
        result = env.step(action)
        observation, reward, terminated, _ = unpacked(result)
        if (key := self.key(observation)) not in self.shown:
            _check_whole(key)
            self.shown[key] = copy.deepcopy(observation)
        return key, (env, result[4]), reward, terminated


def _check_whole(key: Hashable) -> None:
    for part in key if isinstance(key, tuple) else ():
        _check_whole(part)
    if isinstance(key, float | np.floating) and not float(key).is_integer():
        raise NoModel("its observations are continuous, so it has no finite set of states to explore.")


def explore(env: Explored) -> TabularMDP:
    """Number the states of `env`, and tabulate them. Observations that never occur are terminal states."""
    n_actions, first_action = discrete(env.action_space, "actions")
    key, saved = env.begin()
    start = env.numbers.setdefault(key, 0)
    random = env.np_random.bit_generator
    untouched = random.state
    queue = deque([(start, saved)])
    outcomes = []
    found = {start: env.allowed(saved)}  # the action mask of each state
    while queue:
        state, saved = queue.popleft()
        for action in np.flatnonzero(found[state]).tolist():
            key, after, reward, terminated = env.attempt(saved, first_action + action)
            following = state if terminated else env.numbers.setdefault(key, len(env.numbers))
            outcomes.append((state, action, 1.0, following, reward, terminated))
            if following not in found:
                found[following] = env.allowed(after)
                queue.append((following, after))
            elif not terminated and not np.array_equal(found[following], env.allowed(after)):
                raise NoModel("one observation came with two action masks, so its observations hide part of its state.")
        if random.state != untouched:
            raise NoModel("its `step` draws random numbers, and it has no table that gives their chances.")
        if len(found) > MAX_STATES:
            raise NoModel(f"it has no table, and more than the {MAX_STATES:,} states that are explored.")
    n_states = len(env.numbers)
    outcomes += [(s, a, 1.0, s, 0.0, True) for s in range(n_states) if s not in found for a in range(n_actions)]
    env.observation_space = Discrete(n_states)
    allowed = np.ones((n_states, n_actions), bool)
    allowed[list(found)] = list(found.values())
    mdp = TabularMDP.from_outcomes(*np.array(outcomes, float).T, np.eye(1, n_states, start)[0], allowed)  # type: ignore[call-arg]
    mdp.observations = [env.shown[key] for key in env.numbers]
    return mdp

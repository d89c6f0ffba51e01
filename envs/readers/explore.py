"""The exact MDP of a deterministic environment, by a breadth-first search over its real `step`."""

import copy
from collections import deque
from collections.abc import Hashable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, flatten, flatten_space

from pgtorch.envs.readers.toy_text import Env, NoModel, discrete, only_start, step
from pgtorch.mdp import TabularMDP

MAX_STATES = 50_000


class Numbered(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment whose observations are the numbers of its explored states.

    A state is whatever is observed, and the search goes back to one through copies of the environment.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.numbers: dict[Hashable, int] = {}
        self.shown: dict[Hashable, Any] = {}  # the observation of each key met in the search

    def key(self, observation: Any) -> Hashable:
        space = self.env.observation_space
        return int(observation) if isinstance(space, Discrete) else np.asarray(flatten(space, observation)).tobytes()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.numbers.get(self.key(observation), -1), info

    def step(self, action: Any) -> tuple[int, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.numbers.get(self.key(observation), -(not terminated)), reward, terminated, truncated, info

    def begin(self) -> tuple[Hashable, Any]:
        """The first state's key, and what `attempt` needs to act from it."""
        space = self.env.observation_space
        if isinstance(space, Discrete):
            if space.n > MAX_STATES:
                raise NoModel(f"it has no table, and its {space.n:,} states are more than the {MAX_STATES:,} explored.")
            self.numbers = {int(space.start) + s: s for s in range(space.n)}
            self.shown = {key: key for key in self.numbers}
        elif not space.is_np_flattenable or np.issubdtype(flatten_space(space).dtype, np.floating):
            raise NoModel("its observations are continuous, so it has no finite set of states.")
        key = only_start(self.env, self.key)
        self.shown.setdefault(key, copy.deepcopy(self.env.reset()[0]))
        # Copies share what a step cannot change, and the generator, so that any use of it shows.
        self._shared: list[object] = [self.env.np_random]
        layer: Any = self.env
        while layer is not None:
            self._shared += [
                v for v in vars(layer).values() if isinstance(v, gymnasium.Space | gymnasium.envs.registration.EnvSpec)
            ]
            layer = vars(layer).get("env")
        return key, self.env

    def attempt(self, saved: Any, action: int) -> tuple[Hashable, Any, float, bool]:
        """The key and saved form of the next state, the reward, and whether the episode ended."""
        try:
            env = copy.deepcopy(saved, {id(part): part for part in self._shared})
        except (TypeError, copy.Error) as error:
            raise NoModel(f"it has no table, and cannot be copied to explore it ({error}).") from None
        observation, reward, terminated, _ = step(env, action)
        if (key := self.key(observation)) not in self.shown:
            self.shown[key] = copy.deepcopy(observation)
        return key, env, reward, terminated


def explore(env: Numbered) -> TabularMDP:
    """Number the states of `env`, and tabulate them. Observations that never occur are terminal states."""
    n_actions, first_action = discrete(env.action_space, "actions")
    key, saved = env.begin()
    start, random = env.numbers.setdefault(key, 0), env.np_random.bit_generator
    untouched, queue, found, outcomes = random.state, deque([(start, saved)]), {start}, []
    while queue:
        state, saved = queue.popleft()
        for action in range(n_actions):
            key, after, reward, terminated = env.attempt(saved, first_action + action)
            following = state if terminated else env.numbers.setdefault(key, len(env.numbers))
            outcomes.append((state, action, 1.0, following, reward, terminated))
            if following not in found:
                found.add(following)
                queue.append((following, after))
        if random.state != untouched:
            raise NoModel("its `step` draws random numbers, and it has no table that gives their chances.")
        if len(found) > MAX_STATES:
            raise NoModel(f"it has no table, and more than the {MAX_STATES:,} states that are explored.")
    n_states = len(env.numbers)
    outcomes += [(s, a, 1.0, s, 0.0, True) for s in range(n_states) if s not in found for a in range(n_actions)]
    env.observation_space = Discrete(n_states)
    mdp = TabularMDP.from_outcomes(*np.array(outcomes, float).T, np.eye(1, n_states, start)[0])  # type: ignore[call-arg]
    mdp.observations = [env.shown[key] for key in env.numbers]
    return mdp

"""An agent's streams of experience in copies of a real environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pgtorch._runtime.compiled import Array
from pgtorch.agents.estimators.env_reinforce import choose, copies_of, state_of
from pgtorch.envs.readers.toy_text import Env, discrete, step
from pgtorch.estimators.trace import Trace
from pgtorch.sampling.global_chance import GlobalChance
from pgtorch.sampling.streams import BITS, STATE, TIME, Steps


class RealStreams:
    """A copy of the environment for each stream. An episode under way is kept as its seed and actions, to resume it."""

    def __init__(self, make_env: Callable[[], Env], count: int) -> None:
        self.envs = copies_of(make_env, count)
        self.n_states = discrete(self.envs[0].observation_space, "observations")[0]
        self.n_actions, self._first_action = discrete(self.envs[0].action_space, "actions")
        self.episodes: list[list[int]] = [[] for _ in self.envs]
        self.first_states = [0] * count  # of each stream's latest episode
        self._chances: dict[int, GlobalChance] = {}  # of each stream's episode

    def play(self, acting: Array, streams: Array, rollout: int | None, trace: Trace) -> Steps:
        rows = []
        cumulative = acting.cumsum(-1)
        for index, stream in enumerate(streams):
            random = np.random.default_rng(int(stream[BITS]) % 2**64)
            for k in range(rollout or trace.horizon):
                if stream[STATE] < 0 or stream[TIME] >= trace.horizon:
                    self.episodes[index] = [int(random.integers(2**31))]
                    stream[STATE] = self._reset(index)
                    stream[TIME] = 0
                state, time = int(stream[STATE]), int(stream[TIME])
                self.episodes[index].append(action := int(choose(cumulative[state], random.random())))
                reward, following, truncated = self._step(index, action, trace.returns.long_run)
                following += (following >= 0) * self.n_states * min(time + 1, trace.tables - 1)
                over = following < 0 or truncated or time + 1 == trace.horizon
                stream[STATE] = -1 if over else following
                stream[TIME] = time + 1
                rows.append((state, action, float(reward), following, time, over or k + 1 == rollout))
                if over and not rollout:
                    break
            stream[BITS] = random.integers(2**63)
        return Steps(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))

    def _reset(self, index: int) -> int:
        env, seed = self.envs[index], self.episodes[index][0]
        self._chances[index] = GlobalChance(seed)
        with self._chances[index].in_use():
            self.first_states[index] = state_of(env, env.reset(seed=seed)[0])
        return self.first_states[index]

    def _step(self, index: int, action: int, restarts: bool) -> tuple[float, int, bool]:
        env = self.envs[index]
        with self._chances[index].in_use():
            observation, reward, terminated, truncated = step(env, action + self._first_action)
            if terminated:
                return reward, state_of(env, env.reset()[0]) if restarts else -1, False
        return reward, state_of(env, observation), truncated

    def replay(self, episodes: Any, streams: Array) -> None:
        self.episodes = [list(episode) for episode in episodes]
        for index in np.flatnonzero(streams[:, STATE] >= 0).tolist():
            self._reset(index)
            for action in self.episodes[index][1:]:
                self._step(index, action, restarts=True)

"""The time to find the exact model of a grid with a random start and goal, from its own code."""

import itertools
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import pgtorch as pg

MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


class Grid(gymnasium.Env):
    def __init__(self, side):
        self.side, self.action_space = side, spaces.Discrete(4)
        self.observation_space = spaces.Dict({name: spaces.Box(0, side - 1, (2,), int) for name in ("agent", "goal")})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.agent = self.goal = self.np_random.integers(0, self.side, size=2, dtype=int)
        while np.array_equal(self.agent, self.goal):
            self.goal = self.np_random.integers(0, self.side, size=2, dtype=int)
        return {"agent": self.agent, "goal": self.goal}, {}

    def step(self, action):
        self.agent = np.clip(self.agent + MOVES[action], 0, self.side - 1)
        arrived = np.array_equal(self.agent, self.goal)
        return {"agent": self.agent, "goal": self.goal}, float(arrived), arrived, False, {}


if __name__ == "__main__":
    pg.make_mdp("FrozenLake-v1")  # so that imports are not timed
    print("| Grid | States | Time |\n|---|---|---|")
    for side in (5, 10):
        began = time.perf_counter()
        mdp = pg.make_mdp(Grid(side))
        print(f"| {side}×{side} | {mdp.n_states:,} | {time.perf_counter() - began:.2g} s |", flush=True)
        pairs = itertools.permutations(np.ndindex(side, side), 2)
        expected = np.mean([0.9 ** (abs(a - c) + abs(b - d) - 1) for (a, b), (c, d) in pairs])
        np.testing.assert_allclose(pg.optimum(mdp, pg.AverageValue(0.9)).value, expected, rtol=1e-12)

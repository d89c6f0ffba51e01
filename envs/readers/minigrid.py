"""Minigrid's worlds, whose observations hide most of the state."""

import copy
from collections.abc import Hashable
from typing import Any

from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.search import Outcome, Search
from pgtorch.envs.readers.toy_text import Env, NoModel
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.chance import Chance, Ways

NOTE = (
    "Minigrid's layout is fixed to that of seed {seed}. Success pays 1, not Minigrid's reward, which shrinks "
    "with a step count that is no part of the state."
)


def is_minigrid(env: Env) -> bool:
    return any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)


class NumberedMinigrid(Numbered):
    """One layout, in which a state is the position, the direction, the object carried and the grid."""

    def __init__(self, env: Env, seed: int) -> None:
        self.world: Any = _quick_copy(env.unwrapped)
        super().__init__(self.world)
        self.seed, self.time_limit = seed, self.world.max_steps
        self.world.max_steps = 2**62

    def around(self, env: Env) -> Numbered:
        return NumberedMinigrid(env, self.seed).count(self.numbers)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        self.world.reset(seed=self.seed)
        things = [thing for thing in self.world.grid.grid if thing is not None]
        things += [thing.contains for thing in things if thing.contains is not None]
        self._names = {thing: name for name, thing in enumerate(things)}
        self._grid: list[Any] = []
        self._doors = [thing for thing in things if thing.type == "door"]
        return self.numbers.get(self.key(None), -1), {}

    def save(self) -> Any:
        world = self.world
        doors = tuple((door.is_open, door.is_locked) for door in self._doors)
        return tuple(map(int, world.agent_pos)), int(world.agent_dir), doors, world.carrying, world.grid.grid

    def key(self, observation: Any) -> Hashable:
        *pose, carried, grid = self.save()
        if grid != self._grid:  # most steps leave it as it was
            self._grid = list(grid)
            self._grid_key = repr([self._names.get(thing) for thing in grid])
        return *pose, self._names.get(carried), self._grid_key

    def load(self, saved: Any) -> None:
        world = self.world
        world.agent_pos, world.agent_dir, doors, world.carrying, grid = saved
        world.grid.grid = list(grid)
        for door, flags in zip(self._doors, doors, strict=True):
            door.is_open, door.is_locked = flags

    def explore(self) -> TabularMDP:
        if hasattr(self.world, "instrs"):
            raise NoModel("a BabyAI mission keeps its progress outside the grid, where exploring cannot see it.")
        search = _Search(self, Chance())
        search.run()
        return search.mdp()


class _Search(Search):
    """The state is small and known, so it needs no snapshots. The layout is fixed, so nothing may be random."""

    env: NumberedMinigrid

    def run(self) -> None:
        self.env.reset()
        self._saved: dict[Hashable, Any] = {}
        self._untouched = self.env.world.np_random.bit_generator.state
        self.start = self._only_way(0.0, False)
        self.empty_the_queue()

    def expand(self, key: Hashable) -> None:
        super().expand(key)
        if self.env.world.np_random.bit_generator.state != self._untouched:
            raise NoModel("its `step` draws random numbers, which is not explored in Minigrid.")

    def step_ways(self, key: Hashable, action: int) -> Ways:
        self.env.load(self._saved[key])
        _, reward, terminated, _, _ = self.env.world.step(action)
        return self._only_way(float(reward), terminated)

    def _only_way(self, reward: float, terminated: bool) -> Ways:
        env = self.env
        if (key := env.key(None)) not in env.shown:
            env.shown[key] = type(env.world).gen_obs(env.world)
        if not terminated and key not in self._saved:
            self._saved[key] = env.save()
            self.add(key, (True,) * self.n_actions)
        return {Outcome(key, reward, terminated, False): (1.0, None)}


def _quick_copy(world: Any) -> Any:
    """A copy that pays 1 for success and skips drawing the agent's view, which is most of a step's time."""
    world = copy.copy(world)
    world._reward = lambda: 1.0
    world.gen_obs = dict
    return world

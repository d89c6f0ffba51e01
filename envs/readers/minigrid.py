"""Minigrid's worlds, whose observations hide most of the state."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from pgtorch.envs.readers.explore import Explored, Outcome
from pgtorch.envs.readers.toy_text import Env, NoModel
from pgtorch.sampling.chance import Ways

NOTE = (
    "Minigrid's layout is fixed to that of seed {seed}. Success pays 1, not Minigrid's reward, which shrinks "
    "with a step count that is no part of the state."
)


def is_minigrid(env: Env) -> bool:
    return any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)


class NumberedMinigrid(Explored):
    """One layout, in which a state is the position, the direction, the object carried and the grid."""

    def __init__(self, env: Env, seed: int) -> None:
        self.world: Any = _quick_copy(env.unwrapped)
        super().__init__(self.world)
        self.seed, self.time_limit = seed, self.world.max_steps
        self.world.max_steps = 2**62

    def _wrap(self, env: Env) -> "NumberedMinigrid":
        return NumberedMinigrid(env, self.seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        self.world.reset(seed=self.seed)
        things = [thing for thing in self.world.grid.grid if thing is not None]
        things += [thing.contains for thing in things if thing.contains is not None]
        self._names = {thing: name for name, thing in enumerate(things)}
        self._grid: list[Any] = []
        self._doors = [thing for thing in things if thing.type == "door"]
        return self.numbers.get(self.key(None), -1), {}

    def _save(self) -> Any:
        world = self.world
        doors = tuple((door.is_open, door.is_locked) for door in self._doors)
        return tuple(map(int, world.agent_pos)), int(world.agent_dir), doors, world.carrying, world.grid.grid

    def key(self, observation: Any) -> Hashable:
        *pose, carried, grid = self._save()
        if grid != self._grid:  # most steps leave it as it was
            self._grid = list(grid)
            self._grid_key = repr([self._names.get(thing) for thing in grid])
        return *pose, self._names.get(carried), self._grid_key

    @contextmanager
    def searching(self, shares_large: bool) -> Iterator[None]:
        """Its state is small and known, so it needs no copies. Its layout is fixed, so nothing may be random."""
        self.reset()
        if hasattr(self.world, "instrs"):
            raise NoModel("a BabyAI mission keeps its progress outside the grid, where exploring cannot see it.")
        self._untouched = self.world.np_random.bit_generator.state
        yield

    def check_shared(self) -> None:
        if self.world.np_random.bit_generator.state != self._untouched:
            raise NoModel("its `step` draws random numbers, which is not explored in Minigrid.")

    def reset_ways(self) -> Ways:
        return self._only_way(0.0, False)

    def step_ways(self, saved: Any, action: int) -> Ways:
        world = self.world
        world.agent_pos, world.agent_dir, doors, world.carrying, grid = saved
        world.grid.grid = list(grid)
        for door, flags in zip(self._doors, doors, strict=True):
            door.is_open, door.is_locked = flags
        _, reward, terminated, _, _ = world.step(action)
        return self._only_way(float(reward), terminated)

    def _only_way(self, reward: float, terminated: bool) -> Ways:
        if (key := self.key(None)) not in self.shown:
            self.shown[key] = type(self.world).gen_obs(self.world)
        return {Outcome(key, reward, terminated, (True,) * self.world.action_space.n): (1.0, self._save())}


def _quick_copy(world: Any) -> Any:
    """A copy that pays 1 for success and skips drawing the agent's view, which is most of a step's time."""
    world = copy.copy(world)
    world._reward = lambda: 1.0
    world.gen_obs = dict
    return world

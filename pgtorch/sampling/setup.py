"""Getting the sampler ready: seeds, tables and scratch space."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array, step_kernel
from pgtorch._runtime.recording import CannotReplay, random_seeds
from pgtorch._runtime.threads import LONG_WORK
from pgtorch.errors import InputError
from pgtorch.model.arrays import plain_array
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.tables import tables_of
from pgtorch.sampling.walks import TOGETHER, Seen, Walk, Walker, record_episodes, walk_of

#: A generator, one for each member of the batch, or None for PyTorch's global one.
Generators: TypeAlias = torch.Generator | Sequence[torch.Generator] | None

MAX_HORIZON = 10_000_000
STEP_WORK = 5  # nanoseconds


class Request(NamedTuple):
    """One use of the sampler."""

    mdp: TabularMDP
    pi: Array  # [B, S, A]
    start: Array  # [1 or B, S]
    episodes: int
    horizon: int
    group_size: int = 1
    generator: Generators = None

    def members(self) -> list["Request"]:
        """One for each policy, with no batch axes."""
        return [self._replace(pi=pi, start=self.start[k % len(self.start)]) for k, pi in enumerate(self.pi)]


#: A list to which each use is added, so that a check can tell how much an estimator draws.
plays: ContextVar[list[Request] | None] = ContextVar("plays", default=None)


def report(request: Request) -> None:
    if (watched := plays.get()) is not None:
        watched.append(request)


def draw_seeds(generator: Generators, count: int) -> Tensor:
    """A seed for each member of a batch."""
    generators = list(generator) if isinstance(generator, Sequence) else [generator] * count
    if len(generators) != count or not all(g is None or isinstance(g, torch.Generator) for g in generators):
        raise InputError(f"generator must be a torch.Generator, or a list of one for each of the {count} policies.")
    if isinstance(generator, Sequence):
        return torch.cat([random_seeds(own, 1) for own in generator]) if count else torch.zeros(0, dtype=torch.int64)
    return random_seeds(generator, count)


def _layout(mdp: TabularMDP) -> tuple[Array, Array]:
    return mdp.table.starts[:: mdp.n_actions].copy(), np.where(mdp.terminated, -1, mdp.next_state)


def prepare_walks(
    mdp: TabularMDP, pi: Array, start: Array | Tensor, episodes: int, horizon: int, seeds: Tensor, group: int = 1
) -> list[Walk]:
    """A walk for each policy in `pi` [B, S, A], from `start` [1 or B, S], that will play those `episodes`."""
    report(Request(mdp, pi, plain_array(start), episodes, horizon))
    table = mdp.table
    first, following = mdp.derived(_layout)
    states = np.array([0, mdp.n_states])
    starts = [tables_of(states, row) for row in plain_array(start)]
    walks = []
    for member, seed in enumerate(seeds.tolist()):
        outcomes = tables_of(first, pi[member].ravel()[mdp.pair] * table.probability, episodes * horizon)
        own = starts[member % len(starts)]
        restart = tables_of(states, table.initial) if mdp.restarts else own
        walks.append(Walk(outcomes, following, own, restart, mdp.restarts, seed, group))
    return walks


def walker_of(mdp: TabularMDP, start: Array, episodes: int, horizon: int, group: int = 1) -> Walker:
    """For a replay, which plays the same episodes as `prepare_walks` would."""
    if (start != start[0]).any():
        raise CannotReplay("the policies of a batch start from different weights")
    any_seed = torch.zeros(1, dtype=torch.int64)
    (walk,) = prepare_walks(mdp, mdp.mask[None].astype(float), start[:1], episodes, horizon, any_seed, group)
    return Walker(walk, mdp.pair, mdp.table.probability, np.empty(len(mdp.pair)), *pack_space(horizon))


def pack_space(horizon: int) -> tuple[Array, Array]:
    """The `trail` and `cursor` that one thread needs, padded so that no other thread's share a cache line."""
    return np.empty((horizon, TOGETHER), np.uint32), np.empty((7, TOGETHER), np.int64)[2:5]


def episodes_at_once(horizon: int) -> int:
    """As many episodes as a kernel plays before Ctrl-C would have to wait."""
    return TOGETHER * max(1, LONG_WORK // (STEP_WORK * TOGETHER * horizon))


@step_kernel
def sample_in_replay(
    walker: Walker, seen: Seen, pi: Array, seeds: Array,
    states: Array, actions: Array, rewards: Array, next_states: Array, terminated: Array, truncated: Array, mask: Array,
) -> bool:  # fmt: skip
    for k in range(len(pi)):
        fields = states[k], actions[k], rewards[k], next_states[k], terminated[k], truncated[k], mask[k]
        walk = walk_of(walker, pi[k], seeds[k])
        record_episodes(walk, seen, np.int64(0), states.shape[1], walker.trail, walker.cursor, fields)
    return False

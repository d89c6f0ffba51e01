"""Whole trajectories from an MDP's outcome lists."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.threads import LONG_WORK, spread
from pgtorch.arrays import plain_array
from pgtorch.checks import as_policy, plain_policies
from pgtorch.errors import InputError, check_count
from pgtorch.mdp import TabularMDP
from pgtorch.sampling.tables import tables_of
from pgtorch.sampling.walks import LANES, Walk, record_episodes
from pgtorch.values import stationary_distribution
from pgtorch.weights import Weights, fixed_weights, is_stationary

#: A generator, one for each member of the batch, or None for PyTorch's global one.
Generators: TypeAlias = torch.Generator | Sequence[torch.Generator] | None

MAX_HORIZON = 10_000_000
_MAX_RECORDED_STEPS = 200_000_000
_STEP_BYTES = 80
STEP_WORK = 5  # nanoseconds


@dataclass(frozen=True)
class Trajectories:
    """Tensors [..., episodes, horizon]. After an episode ends, `mask` is False and every other entry is 0."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor
    truncated: Tensor  # at the last step of an episode that the horizon cut
    mask: Tensor


def draw_seeds(generator: Generators, count: int, rounds: int = 1) -> Array:
    """Seeds [count, rounds] for the members of a batch, the same whether rounds are drawn together or one by one."""
    generators = list(generator) if isinstance(generator, Sequence) else [generator] * count
    if len(generators) != count or not all(g is None or isinstance(g, torch.Generator) for g in generators):
        raise InputError(f"generator must be a torch.Generator, or a list of one for each of the {count} policies.")
    seeds, sharing = np.empty((count, rounds), np.int64), defaultdict(list)
    for member, own in enumerate(generators):
        sharing[own].append(member)
    for own, members in sharing.items():
        drawn = torch.randint(2**63 - 1, (rounds, len(members)), generator=own, device=own.device if own else "cpu")
        seeds[members] = drawn.numpy(force=True).T
    return seeds


def _layout(mdp: TabularMDP) -> tuple[Array, Array]:
    return mdp.table.starts[:: mdp.n_actions].copy(), np.where(mdp.terminated, -1, mdp.next_state)


def prepare_walks(mdp: TabularMDP, pi: Array, start: Array | Tensor, steps: int, generator: Generators) -> list[Walk]:
    """A walk for each policy in `pi` [B, S, A], from `start` [1 or B, S], that will take up to `steps` in all."""
    table, (first, following), states = mdp.table, mdp.derived(_layout), np.array([0, mdp.n_states])
    starts = [tables_of(states, row) for row in plain_array(start)]
    walks = []
    for member, seed in enumerate(draw_seeds(generator, len(pi))[:, 0].tolist()):
        outcomes = tables_of(first, pi[member].ravel()[mdp.pair] * table.probability, steps)
        own = starts[member % len(starts)]
        restart = tables_of(states, table.initial) if mdp.restarts else own
        walks.append(Walk(outcomes, following, own, restart, mdp.restarts, seed))
    return walks


def lane_space(horizon: int) -> tuple[Array, Array]:
    """The `trail` and `cursor` that one thread needs, padded so that no other thread's share a cache line."""
    return np.empty((horizon, LANES), np.uint32), np.empty((7, LANES), np.int64)[2:5]


def episodes_at_once(horizon: int) -> int:
    """As many episodes as a kernel plays before Ctrl-C would have to wait."""
    return LANES * max(1, LONG_WORK // (STEP_WORK * LANES * horizon))


def sample(
    mdp: TabularMDP,
    pi: Tensor,
    *,
    episodes: int,
    horizon: int,
    start: Weights = "initial",
    generator: Generators = None,
) -> Trajectories:
    """Play `episodes` episodes of at most `horizon` steps. `start` is given like the weights of `average_value`.

    In `mdp.continuing()` nothing terminates: the next state of a last step is the next episode's first.
    """
    pi = as_policy(mdp, pi)
    batch = plain_policies(mdp, pi).numpy()
    episodes, horizon = check_count("episodes", episodes), check_count("horizon", horizon, 1, MAX_HORIZON)
    if (steps := len(batch) * episodes * horizon) > (most := min(_MAX_RECORDED_STEPS, memory_limit() // _STEP_BYTES)):
        raise InputError(f"{steps:,} steps are too many to hold: sample at most {most:,} at a time.")
    if is_stationary(start):
        start = stationary_distribution(mdp, pi.detach())
    walks = prepare_walks(mdp, batch, fixed_weights(mdp, start, pi.shape[:-2]), episodes * horizon, generator)
    outcomes, last = (np.full((len(batch), episodes, horizon), -1), np.empty((len(batch), episodes, 1), np.int64))

    def task(first: int, stop: int) -> None:
        for member, walk in enumerate(walks):
            record_episodes(walk, first, stop, *lane_space(horizon), outcomes[member], last[member, :, 0])

    spread(task, episodes, STEP_WORK * horizon * len(batch))
    mask = outcomes >= 0
    states, actions = np.divmod(mdp.pair[outcomes], mdp.n_actions)
    terminated = mdp.terminated[outcomes] & (not mdp.restarts)
    next_states = np.where(terminated, mdp.next_state[outcomes], np.concatenate([states[..., 1:], last], -1))
    truncated = (np.arange(horizon) == horizon - 1) & ~terminated

    def field(array: Array) -> Tensor:
        kept = torch.from_numpy(np.where(mask, array, array.dtype.type(0)).reshape(*pi.shape[:-2], episodes, horizon))
        return kept.to(pi.device, pi.dtype if kept.is_floating_point() else kept.dtype)

    fields = states, actions, mdp.table.reward[outcomes], next_states, terminated, truncated, mask
    return Trajectories(*map(field, fields))

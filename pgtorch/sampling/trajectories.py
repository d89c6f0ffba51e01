"""Whole trajectories from an MDP's outcome lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array, step_kernel
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.recording import CannotReplay, Kernel, primitive, random_seeds, refuse_replay
from pgtorch._runtime.threads import LONG_WORK, spread
from pgtorch.arrays import plain_array
from pgtorch.checks import as_policy, in_form_of, plain_policies
from pgtorch.errors import InputError, check_count
from pgtorch.mdp import TabularMDP
from pgtorch.sampling.tables import tables_of
from pgtorch.sampling.walks import LANES, Seen, Walk, Walker, record_episodes, walk_of
from pgtorch.values import stationary_distribution
from pgtorch.weights import Weights, fixed_weights, is_stationary

#: A generator, one for each member of the batch, or None for PyTorch's global one.
Generators: TypeAlias = torch.Generator | Sequence[torch.Generator] | None

MAX_HORIZON = 10_000_000
_MAX_RECORDED_STEPS = 200_000_000
_STEP_BYTES = 80
_KINDS = np.int64, np.int64, np.float64, np.int64, np.uint8, np.uint8, np.uint8  # of the fields of Trajectories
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


def prepare_walks(mdp: TabularMDP, pi: Array, start: Array | Tensor, steps: int, seeds: Tensor) -> list[Walk]:
    """A walk for each policy in `pi` [B, S, A], from `start` [1 or B, S], that will take up to `steps` in all."""
    table, (first, following), states = mdp.table, mdp.derived(_layout), np.array([0, mdp.n_states])
    starts = [tables_of(states, row) for row in plain_array(start)]
    walks = []
    for member, seed in enumerate(seeds.tolist()):
        outcomes = tables_of(first, pi[member].ravel()[mdp.pair] * table.probability, steps)
        own = starts[member % len(starts)]
        restart = tables_of(states, table.initial) if mdp.restarts else own
        walks.append(Walk(outcomes, following, own, restart, mdp.restarts, seed))
    return walks


def walker_of(mdp: TabularMDP, start: Array, episodes: int, horizon: int) -> Walker:
    """For a replay, which plays the same episodes as `prepare_walks` would."""
    if (start != start[0]).any():
        raise CannotReplay("the policies of a batch start from different weights")
    (walk,) = prepare_walks(
        mdp, mdp.mask[None].astype(float), start[:1], episodes * horizon, torch.zeros(1, dtype=torch.int64)
    )
    return Walker(walk, mdp.pair, mdp.table.probability, np.empty(len(mdp.pair)), *lane_space(horizon))


def lane_space(horizon: int) -> tuple[Array, Array]:
    """The `trail` and `cursor` that one thread needs, padded so that no other thread's share a cache line."""
    return np.empty((horizon, LANES), np.uint32), np.empty((7, LANES), np.int64)[2:5]


def episodes_at_once(horizon: int) -> int:
    """As many episodes as a kernel plays before Ctrl-C would have to wait."""
    return LANES * max(1, LONG_WORK // (STEP_WORK * LANES * horizon))


@step_kernel
def _sample_in_replay(
    walker: Walker, seen: Seen, pi: Array, seeds: Array,
    states: Array, actions: Array, rewards: Array, next_states: Array, terminated: Array, truncated: Array, mask: Array,
) -> bool:  # fmt: skip
    for k in range(len(pi)):
        fields = states[k], actions[k], rewards[k], next_states[k], terminated[k], truncated[k], mask[k]
        walk = walk_of(walker, pi[k], seeds[k])
        record_episodes(walk, seen, np.int64(0), states.shape[1], walker.trail, walker.cursor, fields)
    return False


@not_compiled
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
    batch = plain_policies(mdp, pi)
    episodes, horizon = check_count("episodes", episodes), check_count("horizon", horizon, 1, MAX_HORIZON)
    if (steps := len(batch) * episodes * horizon) > (most := min(_MAX_RECORDED_STEPS, memory_limit() // _STEP_BYTES)):
        raise InputError(f"{steps:,} steps are too many to hold: sample at most {most:,} at a time.")
    if is_stationary(start):
        start = stationary_distribution(mdp, pi.detach())
    if mdp.live:
        refuse_replay("the model requires grad")
    weights = plain_array(fixed_weights(mdp, start, pi.shape[:-2]))
    seen = Seen(mdp.state, mdp.pair % mdp.n_actions, mdp.table.reward, mdp.next_state)

    def play(batch: Tensor, seeds: Tensor) -> tuple[Tensor, ...]:
        walks = prepare_walks(mdp, batch.numpy(), weights, episodes * horizon, seeds)
        fields = [np.empty((len(batch), episodes, horizon), kind) for kind in _KINDS]

        def task(first: int, stop: int) -> None:
            for member, walk in enumerate(walks):
                record_episodes(walk, seen, first, stop, *lane_space(horizon), tuple(own[member] for own in fields))

        spread(task, episodes, 2 * STEP_WORK * horizon * len(batch))
        return tuple(torch.from_numpy(own.view(bool) if own.dtype == np.uint8 else own) for own in fields)

    def kernel() -> Kernel:
        return Kernel(_sample_in_replay, (walker_of(mdp, weights, episodes, horizon), seen), STEP_WORK * steps)

    def in_form(field: Tensor) -> Tensor:
        field = field.view(*pi.shape[:-2], episodes, horizon)
        return in_form_of(pi, field) if field.is_floating_point() else field.to(pi.device)

    return Trajectories(*map(in_form, primitive(play, kernel, batch, draw_seeds(generator, len(batch)))))

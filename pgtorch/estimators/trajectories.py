"""Whole trajectories as tensors, which are what an estimator of your own starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import float64, gathered, under_func
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.recording import Kernel, primitive, refuse_replay
from pgtorch._runtime.threads import spread
from pgtorch.errors import InputError, check_count
from pgtorch.model.arrays import plain_array
from pgtorch.model.checks import as_policy, as_tensor, checked, in_form_of, one_policy, plain_policies
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.weights import Weights, fixed_weights, is_stationary
from pgtorch.objectives.values import stationary_distribution
from pgtorch.sampling.batches import COUNTLESS, MAX_BATCHES, Batches, stand_in
from pgtorch.sampling.setup import (
    MAX_HORIZON,
    STEP_WORK,
    Generators,
    Request,
    draw_seeds,
    pack_space,
    prepare_walks,
    sample_in_replay,
    walker_of,
)
from pgtorch.sampling.walks import Seen, record_episodes

_MAX_RECORDED_STEPS = 200_000_000
_STEP_BYTES = 80
_KINDS = np.int64, np.int64, np.float64, np.int64, np.uint8, np.uint8, np.uint8  # of the fields of Trajectories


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
    _acting: Tensor = field(repr=False)

    @property
    def log_probs(self) -> Tensor:
        """log π(a|s) of each step under the policy that sampled, with no derivative."""
        return self.log_probs_of(self._acting)

    def log_probs_of(self, pi: Tensor) -> Tensor:
        """log π(a|s) of each step under `pi` [..., S, A], with derivatives, which are finite in the padding."""
        pi, shape = as_tensor(pi), self._acting.shape[-2:]
        if pi.shape[-2:] != shape:
            raise InputError(f"pi must have shape [..., {shape[0]}, {shape[1]}], not {list(pi.shape)}.")
        pairs, table = self.actions.add(self.states, alpha=shape[1]), pi.flatten(-2)
        if table.ndim == 1:
            return table[pairs].where(self.mask, 1).log()
        batch = torch.broadcast_shapes(table.shape[:-1], pairs.shape[:-2])
        taken = table.expand(*batch, -1).gather(-1, pairs.flatten(-2).expand(*batch, -1))
        return taken.view(*batch, *pairs.shape[-2:]).where(self.mask, 1).log()


@dataclass(frozen=True)
class AllSamples(Trajectories):
    """Tensors [batches, episodes, horizon], and the `probabilities` [batches]."""

    probabilities: Tensor


def _request(mdp: TabularMDP, pi: Tensor, episodes: int, horizon: int, start: Weights, group_size: int) -> Request:
    """The checked arguments, but for the policies."""
    episodes, horizon = check_count("episodes", episodes), check_count("horizon", horizon, 1, MAX_HORIZON)
    if episodes % check_count("group_size", group_size):
        raise InputError(f"episodes must be a multiple of group_size, and {episodes} is no multiple of {group_size}.")
    _check_room(pi.shape[:-2].numel() * episodes * horizon)
    start = stationary_distribution(mdp, pi.detach()) if is_stationary(start) else start
    weights = plain_array(fixed_weights(mdp, start, pi.shape[:-2]))
    return Request(mdp, np.zeros(0), weights, episodes, horizon, group_size)


def _check_room(steps: int) -> None:
    if steps > (most := min(_MAX_RECORDED_STEPS, memory_limit() // _STEP_BYTES)):
        raise InputError(f"{steps:,} steps are too many to hold: ask for at most {most:,} at a time.")


def _in_form(pi: Tensor, own: Tensor) -> Tensor:
    return in_form_of(pi, own) if own.is_floating_point() else own.to(pi.device)


@not_compiled
def sample(
    mdp: TabularMDP,
    pi: Tensor,
    *,
    episodes: int,
    horizon: int,
    start: Weights = "initial",
    group_size: int = 1,
    generator: Generators = None,
) -> Trajectories:
    """Play episodes, and give every step of them as tensors.

    In `mdp.continuing()` nothing terminates, and the next state after an episode's last step is the next episode's
    first.

    Args:
        mdp: The environment's model, from `make_mdp`.
        pi: The action probabilities, [..., S, A].
        episodes: How many to play with each policy.
        horizon: The most steps in one. A call may hold 200 million steps in all.
        start: The distribution of the first state, given like the `weights` of `average_value`.
        group_size: Each so many episodes in a row share their first state, as the answers to one prompt do.
        generator: The source of randomness, or a list with one for each policy of a batch.

    Returns:
        An object with `.states`, `.actions`, `.rewards`, `.next_states`, `.terminated`, `.truncated` and `.mask`,
        each [..., episodes, horizon]. After an episode's last step, `.mask` is False and the others are 0. Its
        `.log_probs` are log π(a|s) of each step, with no derivative, and `.log_probs_of(pi)` gives them under any
        policy, with derivatives. Both are 0 after the last step.

    Example:
        >>> steps = pg.sample(pg.make_mdp("pgtorch/Kakade-v0"), [[0, 1], [1, 0]], episodes=1, horizon=3, start=0)
        >>> steps.states.tolist(), steps.rewards.tolist()
        ([[0, 1, 1]], [[0.0, 2.0, 2.0]])
    """
    pi = as_policy(mdp, pi)
    request = _request(mdp, pi, episodes, horizon, start, group_size)
    weights = request.start

    def trajectories(fields: Sequence[Tensor]) -> Trajectories:
        shaped = (_in_form(pi, own.reshape(*pi.shape[:-2], episodes, horizon)) for own in fields)
        return Trajectories(*shaped, pi.detach().clone())  # type: ignore[call-arg]

    if (listed := stand_in.get()) is not None:
        tables = float64(pi.detach()) if under_func() else checked(mdp, pi.detach())  # a first call has checked them
        policies = gathered(tables).reshape(-1, mdp.n_states, mdp.n_actions)
        return trajectories(listed(request._replace(mdp=mdp.snapshot(), pi=policies, generator=generator)))
    batch = plain_policies(mdp, pi)
    if mdp.live:
        refuse_replay("the model requires grad")
    seen = Seen(mdp.state, mdp.pair % mdp.n_actions, mdp.table.reward, mdp.next_state)

    def play(batch: Tensor, seeds: Tensor) -> tuple[Tensor, ...]:
        walks = prepare_walks(mdp, batch.numpy(), weights, episodes, horizon, seeds, group_size)
        fields = [np.empty((len(batch), episodes, horizon), kind) for kind in _KINDS]

        def task(first: int, stop: int) -> None:
            for member, walk in enumerate(walks):
                record_episodes(walk, seen, first, stop, *pack_space(horizon), tuple(own[member] for own in fields))

        spread(task, episodes, 2 * STEP_WORK * horizon * len(batch))
        return tuple(torch.from_numpy(own.view(bool) if own.dtype == np.uint8 else own) for own in fields)

    def kernel() -> Kernel:
        walker = walker_of(mdp, weights, episodes, horizon, group_size)
        return Kernel(sample_in_replay, (walker, seen), STEP_WORK * len(batch) * episodes * horizon)

    return trajectories(primitive(play, kernel, batch, draw_seeds(generator, len(batch))))


@not_compiled
def all_samples(
    mdp: TabularMDP, pi: Tensor, *, episodes: int, horizon: int, start: Weights = "initial", group_size: int = 1
) -> AllSamples:
    """Every batch of episodes that `sample` could give, with its probability. Any exact mean is then a weighted sum.

    Args:
        mdp: The environment's model, from `make_mdp`.
        pi: One policy's action probabilities, [S, A].
        episodes: How many each batch holds. There may be up to ten million batches.
        horizon: The most steps in an episode.
        start: The distribution of the first state, given like the `weights` of `average_value`.
        group_size: Each so many episodes in a row share their first state.

    Returns:
        An object like that of `sample`, whose fields are [batches, episodes, horizon]. It also has the batches'
        `.probabilities` [batches], which are differentiable.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> steps = pg.all_samples(mdp, pi, episodes=1, horizon=2)
        >>> len(steps.probabilities), (steps.probabilities @ steps.rewards.sum((1, 2))).item()
        (8, 1.5)
    """
    pi = as_policy(mdp, pi)
    refuse_replay("`all_samples` has no kernel")
    request = _request(mdp, pi, episodes, horizon, start, group_size)
    batches = Batches(request._replace(pi=one_policy(mdp, pi).numpy(), start=request.start[0]))
    if (count := batches.count()) > MAX_BATCHES:
        raise InputError(
            f"there are {'over ' * (count == COUNTLESS)}{count:,} batches, and at most {MAX_BATCHES:,} are listed. "
            "Use fewer episodes, a shorter horizon or a smaller world."
        )
    _check_room(count * episodes * horizon)
    rows = batches.numbered(np.arange(count))
    weights = fixed_weights(mdp, stationary_distribution(mdp, pi) if is_stationary(start) else start)
    chances = batches.factors(rows, checked(mdp, pi)[0].cpu(), torch.as_tensor(weights)[0].cpu()).prod(-1)
    fields = (_in_form(pi, own) for own in batches.fields(rows))
    return AllSamples(*fields, pi.detach().clone(), in_form_of(pi, chances))  # type: ignore[call-arg]

"""Every batch of episodes that a call of `sample` can give, with its probability.

N possible episodes make N^G groups of G. If their order does not matter there are only C(N + G − 1, G), each as likely
as all its orders together. The same holds for the groups in a batch. A batch is a row of the numbers of its episodes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.compiled import Array
from pgtorch.sampling.setup import Request

COUNTLESS = 10**18  # counts stop here
MAX_BATCHES = 10_000_000


#: What `sample` calls for the fields of its trajectories in place of drawing them, if anything.
stand_in: ContextVar[Callable[[Request], Sequence[Tensor]] | None] = ContextVar("stand_in", default=None)


class Batches:
    """Those of one policy's request. They depend only on which of its probabilities are 0. Count them first."""

    def __init__(self, request: Request) -> None:
        self.group_size, self.horizon = request.group_size, request.horizon
        self.groups = request.episodes // request.group_size
        self.outcomes = outcomes = request.mdp.outcomes
        self.pair = outcomes.state * request.mdp.n_actions + outcomes.action
        self._possible = np.flatnonzero(outcomes.probability.numpy(force=True) * (request.pi.ravel()[self.pair] > 0))
        self._state, self._following, self._ends = (
            column.numpy()[self._possible] for column in (outcomes.state, outcomes.next_state, outcomes.terminated)
        )
        self._n_states, self.starts = len(request.start), np.flatnonzero(request.start)
        #: How many episodes there are from each of the `starts`.
        self.counts = self._count_episodes()

    def _count_episodes(self) -> list[int]:
        counts = np.ones(self._n_states)
        for _ in range(self.horizon):
            longer = np.bincount(self._state, np.where(self._ends, 1, counts[self._following]), self._n_states)
            counts, shorter = longer.clip(max=COUNTLESS), counts
            if np.array_equal(counts, shorter) or counts[self.starts].max() == COUNTLESS:
                break
        return [int(count) for count in counts[self.starts]]

    def count(self, in_order: bool = True) -> int:
        groups = sum(_count_draws(count, self.group_size, in_order) for count in self.counts)
        return _count_draws(groups, self.groups, in_order)

    @cached_property
    def episodes(self) -> Tensor:
        """The outcome at each step of each, [N, horizon], and −1 in the padding. They are sorted by those."""
        first_outcome = np.searchsorted(self._state, np.arange(self._n_states + 1))
        state, is_over = self.starts, np.zeros(len(self.starts), bool)
        steps: list[tuple[Array, Array]] = []
        while len(steps) < self.horizon and not is_over.all():
            counts = np.where(is_over, 1, np.diff(first_outcome)[state])
            before = np.repeat(np.arange(len(state)), counts)
            outcome = np.arange(len(before)) + (first_outcome[state] - counts.cumsum() + counts)[before]
            outcome = np.where(is_over[before], 0, outcome)
            steps.append((before, np.where(is_over[before], -1, self._possible[outcome])))
            state, is_over = self._following[outcome], is_over[before] | self._ends[outcome]
        episodes, places = np.full((self.horizon, len(state)), -1), np.arange(len(state))
        for t, (before, outcome) in reversed(list(enumerate(steps))):
            episodes[t], places = outcome[places], before[places]
        return torch.from_numpy(episodes.T.copy())

    @cached_property
    def single(self) -> list[Tensor]:
        """The fields of `Trajectories`, for each episode."""
        outcomes, mask = self.outcomes, self.episodes >= 0
        columns = outcomes.state, outcomes.action, outcomes.reward, outcomes.next_state, outcomes.terminated
        *seen, terminated = (pad(column, (0, 1))[self.episodes] for column in columns)
        return [*seen, terminated, mask & ~terminated & (torch.arange(self.horizon) == self.horizon - 1), mask]

    def fields(self, batches: Tensor) -> list[Tensor]:
        return [field.index_select(0, batches.flatten()).view(*batches.shape, -1) for field in self.single]

    def step_chances(self, pi: Tensor) -> Tensor:
        """π(a|s) p(outcome | s, a) at each step of each episode, and 1 in the padding."""
        totals = pi.new_zeros(pi.numel()).index_add(0, self.pair, self.outcomes.probability)
        chances = (pi / pi.sum(-1, True)).flatten()[self.pair] * self.outcomes.probability / totals[self.pair]
        return pad(chances, (0, 1), value=1.0)[self.episodes]

    def factors(self, batches: Tensor, pi: Tensor, start: Tensor) -> Tensor:
        """Those of the probability of each of these `batches`: one for each episode, and for each group's start."""
        first_states = self.outcomes.state[self.episodes[:, 0]]
        of_episodes = self.step_chances(pi).prod(-1)
        return torch.cat([of_episodes[batches], start[first_states][batches[:, :: self.group_size]]], 1)

    def numbered(self, numbers: Array) -> Tensor:
        """The batches with these numbers, among all `count()` in order."""
        counts = np.array(self.counts)
        sizes = counts**self.group_size
        groups = _digits(numbers, sizes.sum(), self.groups)
        start = np.searchsorted(sizes.cumsum(), groups, "right")
        within = _digits(groups - (sizes.cumsum() - sizes)[start], counts[start][..., None], self.group_size)
        return torch.from_numpy(((counts.cumsum() - counts)[start][..., None] + within).reshape(len(numbers), -1))

    def in_any_order(self) -> tuple[Tensor, Tensor]:
        """One batch for each choice of episodes, and the logarithm of the number of orders that it stands for."""
        ranges = itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.counts, initial=0)))
        choices = itertools.combinations_with_replacement
        groups = np.array([group for own in ranges for group in choices(own, self.group_size)])
        batches = np.array([*choices(range(len(groups)), self.groups)])
        orders = _log_orders(batches) + _log_orders(groups)[batches].sum(-1)
        return torch.from_numpy(groups[batches].reshape(len(batches), -1)), torch.from_numpy(orders)


def _digits(numbers: Array, base: Array, count: int) -> Array:
    return np.asarray(numbers[..., None] // base ** np.arange(count)[::-1] % base)


def _count_draws(options: int, draws: int, in_order: bool) -> int:
    if options > 1 and min(draws, draws if in_order else options) > 64:
        return COUNTLESS
    return min(options**draws if in_order else math.comb(options + draws - 1, draws), COUNTLESS)


def _log_orders(rows: Array) -> Array:
    """log(n! / Π_k n_k!) for each sorted row of n, in which k stands n_k times."""
    places = np.arange(rows.shape[1])
    firsts = np.maximum.accumulate(places * (np.diff(rows, prepend=-1) != 0), axis=1)
    return np.asarray(np.log((places + 1) / (places - firsts + 1)).sum(-1))

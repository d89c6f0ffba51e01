"""Actor-critic in a replay, where episodes terminate and so the number of steps differs from update to update.

A TD error depends only on the step's kind, and all that learns from advantages is linear in them. So `Experience` does
its arithmetic once for each kind, and a kernel adds the advantages up. The tests hold this equal to the plain way.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.recording import refuse_replay
from pgtorch.estimators.actor_critic import Experience
from pgtorch.estimators.trace import Trace
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.pooled import Episodes, Setting
from pgtorch.sampling.streams import Rules, Steps
from pgtorch.sampling.sums import Tally, sums_at

_MOST_STEPS = 2**22  # for which the kernels keep room


class Pool(NamedTuple):
    """One policy's samples. The G_t of its `episodes` are the advantages, and the rest is for each kind of step."""

    episodes: Episodes
    pairs: Tensor
    ratios: Tensor
    weights: Tensor  # summed over the kind's steps


class PooledExperience(Experience):
    """Its `steps` are one of each kind, and its `advantages` are the sums over the `counts` steps of each."""

    def __init__(
        self, task: TabularMDP, rules: Rules, acting: Tensor, streams: Tensor,
        trace: Trace, bonus: Tensor, ratios: Tensor, max_ratio: float | None,
    ) -> None:  # fmt: skip
        if len(streams) * trace.horizon > _MOST_STEPS:
            refuse_replay(f"its episodes could have over {_MOST_STEPS:,} steps in all. Choose a shorter horizon")
        super().__init__(_kinds(task, trace), len(streams), trace, bonus, ratios, max_ratio)
        self._playing = Setting(rules, 1 / self.episodes * trace.fades()), acting.clone(), streams.clone()

    def advantages(self, errors: Tensor) -> Tensor:
        self._episodes = Episodes(*self._playing, errors, self.trace.decay * self.ratios)
        self._sums = self._episodes.sums()
        self.counts = self._sums.counts
        return self._sums.returns

    def mean_return(self) -> Tensor:
        sums = Episodes(*self._playing, self.rewards, self.trace.returns.gamma * self.full_ratios).sums()
        return (self.full_ratios * sums.first_returns).sum() / self.episodes

    def pool(self, guessed: Tensor | None, value: Tensor) -> tuple[Tally, Pool]:
        """As `tally`, of the last `advantages`, or of those that a critic has `guessed` for each kind."""
        episodes, sums = self._episodes, self._sums
        credits = sums.faded_returns
        if guessed is not None:
            episodes, credits = Episodes(*self._playing, guessed, torch.zeros_like(guessed)), sums.fades * guessed
        credit = sums_at(self.pairs, self.ratios * credits, self.shape.numel()).view(self.shape)
        visits = sums_at(self.pairs, sums.fades, self.shape.numel()).view(self.shape)
        cut = (sums.ends * (self.steps.following >= 0)).sum() / self.episodes
        tally = Tally(credit, visits, value, sums.counts.sum().long(), cut)
        return tally, Pool(episodes, self.pairs, self.ratios, self.ratios * sums.fades)


def _kinds(task: TabularMDP, trace: Trace) -> Steps:
    """A step for each outcome. Within a time limit the last step is paid differently, so it has kinds of its own."""
    times = np.array([-1, trace.horizon - 1] if trace.returns.time_limit else [-1])
    table = task.table
    following = np.where(table.terminated, -1, table.next_state).astype(np.int64)
    state, action = np.divmod(task.pair.astype(np.int64), task.n_actions)
    fields = [np.tile(field, len(times)) for field in (state, action, table.reward, following)]
    return Steps(*map(torch.from_numpy, (*fields, times.repeat(len(state)), fields[-1] < 0)))


@dataclass
class PooledSamples:
    """`Samples` whose episodes are played again when they are first read."""

    pools: list[Pool]
    with_bonus: bool = False

    @cached_property
    def _columns(self) -> list[Tensor]:
        refuse_replay("the number of samples differs from update to update, as episodes terminate. A rollout fixes it")
        columns = []
        for index, pool in enumerate(self.pools):
            kinds, advantages, fades = pool.episodes.steps()
            pairs, (rows, n_actions) = pool.pairs[kinds], pool.episodes.pi.shape
            columns.append(
                [pairs // n_actions + index * rows, pairs % n_actions, advantages, fades * pool.ratios[kinds]]
            )
        return [torch.cat(parts) for parts in zip(*columns, strict=True)]

    states = property(lambda self: self._columns[0])
    actions = property(lambda self: self._columns[1])
    advantages = property(lambda self: self._columns[2])
    weights = property(lambda self: self._columns[3])

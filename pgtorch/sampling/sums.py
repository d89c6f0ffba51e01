"""Sums along sampled trajectories. Their size does not depend on how many there are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array, lean_kernel, step_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.threads import spread
from pgtorch.sampling.setup import STEP_WORK, episodes_at_once, pack_space
from pgtorch.sampling.walks import Credit, TdCredit, Walk, Walker, tally_episodes, walk_of

_MAX_CHUNKS = 16


class Tally(NamedTuple):
    """Means over the sampled trajectories of each policy in a batch."""

    returns: Tensor  # [B, S, A]: the weighted sum of the returns that followed each pair
    visits: Tensor  # [B, S, A]: the sum of those weights
    value: Tensor  # [B]: the estimate of the metric
    steps: Tensor  # [B]: environment steps in all
    cut: Tensor  # [B]: the share of trajectories that did not terminate

    @staticmethod
    def of(sums: Array, totals: Array, episodes: int, weight: float) -> "Tally":
        """From `sums` [B, S, A, 2] of returns and visits, and `totals` [B, 3] of rewards, steps and cuts."""
        share = weight / episodes
        rewards, steps, cuts = totals.T
        means = share * sums[..., 0], share * sums[..., 1], share * rewards, steps.astype(np.int64), cuts / episodes
        return Tally(*map(torch.from_numpy, means))


@step_kernel
def tally_in_replay(
    walker: Walker, credit: Credit, state: Array, paid: Array, sums: Array, episodes: int, weight: float,
    pi: Array, bonus: Array, centers: Array, seeds: Array,
    returns: Array, visits: Array, value: Array, steps: Array, cut: Array,
) -> bool:  # fmt: skip
    """`sum_up` on one thread. `paid` and `sums` are scratch."""
    share = weight / episodes
    for k in range(len(pi)):
        if bonus.size:
            for o in range(len(paid)):
                paid[o] = credit.reward[o] + bonus[k, state[o]]
        reward = paid if bonus.size else credit.reward
        own = Credit(credit.pair, reward, credit.fades, credit.discount, credit.decay, centers[k], credit.final)
        for entry in range(sums.size):
            at(sums, entry)[0] = 0
        walk = walk_of(walker, pi[k], seeds[k])
        total, steps[k], cuts = tally_episodes(walk, own, 0, episodes, walker.trail, walker.cursor, sums)
        value[k] = share * total
        cut[k] = cuts / episodes
        for pair in range(len(sums)):
            at(returns[k], pair)[0] = share * at(sums, 2 * pair)[0]
            at(visits[k], pair)[0] = share * at(sums, 2 * pair)[1]
    return False


@lean_kernel
def _tally_chunks(
    walk: Walk, credit: Credit | TdCredit, bounds: Array, first: int, stop: int,
    trail: Array, cursor: Array, sums: Array, totals: Array,
) -> None:  # fmt: skip
    """Add episodes `first` to `stop` to their chunks. Chunk k has those from bounds[k] to bounds[k + 1]."""
    for k in range(len(sums)):
        low = max(first, bounds[k])
        high = min(stop, bounds[k + 1])
        rewards, steps, cut = tally_episodes(walk, credit, low, high, trail, cursor, sums[k])
        totals[k, 0] += rewards
        totals[k, 1] += steps
        totals[k, 2] += cut


def sum_up(
    walks: Sequence[Walk], credits: Sequence[Credit | TdCredit], episodes: int, shape: tuple[int, ...], weight: float
) -> Tally:
    """Play and credit `episodes` trajectories of each walk. `shape` is (S, A)."""
    horizon = len(credits[0].fades) if credits else 1
    pairs = shape[0] * shape[1]
    # Each chunk has sums of its own. Their number depends on the job alone, so threads cannot change the rounding.
    chunks = max(1, min(_MAX_CHUNKS, episodes // 32, episodes * horizon // (4 * pairs + 50_000)))
    sums, totals = np.zeros((len(walks), chunks, pairs, 2)), np.zeros((len(walks), chunks, 3))
    bounds = np.arange(chunks + 1) * episodes // chunks
    stride = episodes_at_once(horizon)

    def task(first: int, stop: int) -> Iterator[None]:
        space = pack_space(horizon)
        for member in range(first // chunks, -(-stop // chunks)):
            low = max(first - member * chunks, 0)
            high = min(stop - member * chunks, chunks)
            results = sums[member, low:high], totals[member, low:high]
            for episode in range(bounds[low] // stride * stride, bounds[high], stride):
                _tally_chunks(walks[member], credits[member], bounds[low:], episode, episode + stride, *space, *results)
                yield

    spread(task, len(walks) * chunks, STEP_WORK * horizon * episodes / chunks)
    return Tally.of(sums.sum(1).reshape(len(walks), *shape, 2), totals.sum(1), episodes, weight)

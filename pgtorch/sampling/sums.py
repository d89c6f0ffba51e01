"""Sums along sampled trajectories. Their size does not depend on how many there are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.threads import spread
from pgtorch.sampling.trajectories import STEP_WORK, episodes_at_once, lane_space
from pgtorch.sampling.walks import Credit, TdCredit, Walk, tally_episodes

_MAX_CHUNKS = 16


class Tally(NamedTuple):
    """Means over the sampled trajectories of each policy in a batch."""

    returns: Array  # [B, S, A]: the weighted sum of the returns that followed each pair
    visits: Array  # [B, S, A]: the sum of those weights
    value: Array  # [B]: the estimate of the metric
    steps: Array  # [B]: environment steps in all
    cut: Array  # [B]: the share of trajectories that did not terminate

    @staticmethod
    def of(sums: Array, totals: Array, episodes: int, weight: float) -> "Tally":
        """From `sums` [B, S, A, 2] of returns and visits, and `totals` [B, 3] of rewards, steps and cuts."""
        share, (rewards, steps, cuts) = weight / episodes, totals.T
        return Tally(
            share * sums[..., 0], share * sums[..., 1], share * rewards, steps.astype(np.int64), cuts / episodes
        )


def sum_up(
    walks: Sequence[Walk], credits: Sequence[Credit | TdCredit], episodes: int, shape: tuple[int, ...], weight: float
) -> Tally:
    """Play and credit `episodes` trajectories of each walk. `shape` is (S, A)."""
    horizon, pairs = len(credits[0].fades) if credits else 1, shape[0] * shape[1]
    # Each chunk has sums of its own. Their number depends on the job alone, so threads cannot change the rounding.
    chunks = max(1, min(_MAX_CHUNKS, episodes // 32, episodes * horizon // (4 * pairs + 50_000)))
    sums, totals = np.zeros((len(walks), chunks, pairs, 2)), np.zeros((len(walks), chunks, 3))
    stride = episodes_at_once(horizon)

    def task(first: int, stop: int) -> Iterator[None]:
        space = lane_space(horizon)
        for item in range(first, stop):
            member, chunk = place = divmod(item, chunks)
            end = episodes * (chunk + 1) // chunks
            for episode in range(episodes * chunk // chunks, end, stride):
                span = episode, min(episode + stride, end)
                totals[place] += tally_episodes(walks[member], credits[member], *span, *space, sums[place])
                yield

    spread(task, len(walks) * chunks, STEP_WORK * horizon * episodes / chunks)
    return Tally.of(sums.sum(1).reshape(len(walks), *shape, 2), totals.sum(1), episodes, weight)

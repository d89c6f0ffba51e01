"""The estimators that a kernel can stand in for, and their state on the way in and out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pgtorch._runtime.compiled import Array
from pgtorch.agents.compiled.exact import exact_source
from pgtorch.agents.compiled.sampled import BySampling
from pgtorch.agents.learner import Learner
from pgtorch.agents.sampled import Reinforce
from pgtorch.estimators.protocol import exact
from pgtorch.estimators.trace import Trace
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.protocol import returns_of
from pgtorch.sampling.trajectories import STEP_WORK, draw_seeds, prepare_walks
from pgtorch.sampling.walks import LANES
from pgtorch.solver.graph import reaches_several_classes

_MOST_SAMPLED = 2_000_000  # work in one update; past it, the general path gains more from threads


class Source:
    """`kernel` is what `run_stretch` takes. It needs `space` numbers of scratch, and does `work` for each update."""

    is_exact = True

    def __init__(self, kernel: Any, space: int, work: float) -> None:
        self.kernel, self.space, self.work = kernel, space, work

    def load(self, learners: Sequence[Learner], first: int, end: int) -> None:
        pass

    def store(self, learner: Learner, members: slice) -> dict[str, Any]:
        """Give a learner its state back. Returns more fields of its latest `Estimate`."""
        return {}


class _Sampling(Source):
    is_exact = False

    def __init__(self, mdp: TabularMDP, estimator: Reinforce, trace: Trace, weights: Array, count: int) -> None:
        self.trace, self.each, task = trace, len(weights) // count, trace.returns.task(mdp)
        (walk,) = prepare_walks(task, mdp.mask[None].astype(float), weights[:1], torch.Generator())
        size, outcomes, returns = len(weights), len(mdp.pair), trace.returns
        world = walk.outcomes.first, walk.following, mdp.pair, mdp.table.probability, mdp.table.reward
        kernel = BySampling(
            *(*world, walk.start, walk.restart, walk.restarts),
            *(trace.fades(), returns.gamma, trace.decay, trace.weight / estimator.episodes),
            *(returns.long_run / returns.scale, estimator.episodes, estimator.baseline, returns.entropy != 0),
            keep=np.empty((size, outcomes), np.uint64),
            entries=np.empty((size, outcomes, 2), np.uint32),
            levelled=np.zeros((size, *mdp.mask.shape)),
            trails=np.empty((size, trace.horizon, LANES), np.uint32),
            cursors=np.empty((size, 4, LANES), np.int64),
            counts=np.zeros((size, 8), np.int64),
            running=np.zeros((size, mdp.n_states + 1, 2)),
            seeds=np.empty((size, 0), np.int64),
            first_update=0,
        )
        super().__init__(kernel, outcomes + 2 * mdp.mask.size, _work(mdp, estimator, trace))

    def load(self, learners: Sequence[Learner], first: int, end: int) -> None:
        seeds = np.concatenate([draw_seeds(learner.generator, self.each, end - first) for learner in learners])
        self.kernel = self.kernel._replace(seeds=seeds, first_update=first)
        self.kernel.counts[:] = 0
        for own, learner in zip(np.split(self.kernel.running, len(learners)), learners, strict=True):
            estimator: Any = learner.estimator
            own[:] = estimator.running_for((*learner.policy.logits.shape[:-2], *own.shape[1:])).reshape(own.shape)  # type: ignore[index]

    def store(self, learner: Learner, members: slice) -> dict[str, Any]:
        estimator: Any = learner.estimator
        estimator.running = self.kernel.running[members].reshape(estimator.running.shape).copy()
        steps, cuts, all_steps = self.kernel.counts[members, :3].sum(0).tolist()
        learner.env_steps += all_steps - steps
        if estimator.horizon is None:
            self.trace.warn_of_cuts(self.kernel.counts[members, 1] / estimator.episodes)
        return {"env_steps": steps, "logged": {"cut_share": cuts / (self.each * estimator.episodes)}}


def _work(mdp: TabularMDP, estimator: Reinforce, trace: Trace) -> float:
    return STEP_WORK * estimator.episodes * trace.horizon + 20 * len(mdp.pair)


def options_of(estimator: Any) -> tuple[Any, ...] | None:
    """What decides an estimator's source; None if it has none."""
    if type(estimator) is Reinforce:
        return (
            estimator.episodes,
            estimator.horizon,
            estimator.trace_decay,
            estimator.baseline,
            estimator.discount_steps,
        )
    return () if estimator is exact else None


def source_for(mdp: TabularMDP, learner: Learner, weights: Array, count: int) -> Source | None:
    """For `count` learners like this one, whose members have these `weights` [B, S]."""
    estimator, returns = learner.estimator, returns_of(learner.metric)
    if not isinstance(estimator, Reinforce):
        found = exact_source(mdp, returns)
        return found and Source(*found)
    trace = Trace.of(learner.metric, estimator.horizon, estimator.trace_decay, estimator.discount_steps)
    if (returns.long_run and reaches_several_classes(mdp)) or (weights != weights[0]).any():
        return None
    return _Sampling(mdp, estimator, trace, weights, count) if _work(mdp, estimator, trace) <= _MOST_SAMPLED else None

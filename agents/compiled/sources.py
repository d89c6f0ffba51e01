"""The estimators that a kernel can stand in for, and their state on the way in and out."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from pgtorch._runtime.compiled import Array, specialised
from pgtorch._runtime.lanes import WIDTH
from pgtorch.agents.actor_critic import ActorCritic, Samples
from pgtorch.agents.compiled.abreast import run_abreast
from pgtorch.agents.compiled.exact import ByFronts, ByTape, exact_source
from pgtorch.agents.compiled.one_step import OneStep, run_steps
from pgtorch.agents.compiled.rules import SGD
from pgtorch.agents.compiled.sampled import BySampling
from pgtorch.agents.compiled.stretch import Members, run_stretch
from pgtorch.agents.critics import critic_error
from pgtorch.agents.experience import rules_of
from pgtorch.agents.learner import Learner
from pgtorch.agents.sampled import Reinforce
from pgtorch.estimators.protocol import exact
from pgtorch.estimators.trace import Trace
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.protocol import returns_of
from pgtorch.sampling.tables import empty_tables
from pgtorch.sampling.trajectories import STEP_WORK, draw_seeds, lane_space, prepare_walks
from pgtorch.softmax import softmax_rows
from pgtorch.solver.graph import reaches_several_classes
from pgtorch.solver.ordering import is_tiled

_MOST_SAMPLED = 2_000_000  # work in one update; past it, the general path gains more from threads


class Source:
    """`kernel` is what `run_stretch` takes. It needs `space` numbers of scratch, and does `work` for each update."""

    is_exact = True

    def __init__(self, kernel: Any, space: int, work: float) -> None:
        self.kernel, self.space, self.work = kernel, space, work
        self.abreast = WIDTH if isinstance(kernel, ByTape) else 1  # members that are best kept on one thread
        self.calls_back = isinstance(kernel, ByFronts) and is_tiled(kernel.problem.tree)
        self._run_stretch: Callable[..., None] | None = None

    def load(self, learners: Sequence[Learner], first: int, end: int) -> None:
        pass

    def for_thread(self) -> Any:
        """`kernel`, with any scratch of its own made anew."""
        return self.kernel

    def run(self, members: Members, rule: int, first: int, stop: int, end: int) -> None:
        """Take the members from `first` to `stop` up to update `end`."""
        arguments = self.for_thread(), members, rule, first, stop, end, np.empty(self.space)
        if stop - first >= self.abreast > 1:
            run_abreast(self.kernel, members, rule, first, stop, end - 1, self.space)
        self._run_stretch = self._run_stretch or specialised(run_stretch, *arguments)
        self._run_stretch(*arguments)

    def store(self, learner: Learner, members: slice) -> dict[str, Any]:
        """Give a learner its state back. Returns more fields of its latest `Estimate`."""
        return {}


class _Sampling(Source):
    is_exact = False

    def __init__(self, mdp: TabularMDP, estimator: Reinforce, trace: Trace, weights: Array, count: int) -> None:
        self.trace, self.each, task = trace, len(weights) // count, trace.returns.task(mdp)
        self.steps, size, returns = estimator.episodes * trace.horizon, len(weights), trace.returns
        (walk,) = prepare_walks(task, mdp.mask[None].astype(float), weights[:1], self.steps, torch.Generator())
        trail, cursor = lane_space(trace.horizon)
        kernel = BySampling(
            outcomes=walk.outcomes,
            following=walk.following,
            pair=mdp.pair,
            probability=mdp.table.probability,
            reward=mdp.table.reward,
            start=walk.start,
            restart=walk.restart,
            restarts=walk.restarts,
            fades=trace.fades(),
            gamma=returns.gamma,
            decay=trace.decay,
            share=trace.weight / estimator.episodes,
            rate=returns.long_run / returns.scale,
            episodes=estimator.episodes,
            baseline=estimator.baseline,
            has_bonus=returns.entropy != 0,
            trail=trail,
            cursor=cursor,
            counts=np.zeros((size, 8), np.int64),
            running=np.zeros((size, mdp.n_states + 1, 2)),
            seeds=np.empty((size, 0), np.int64),
            first_update=0,
        )
        super().__init__(kernel, len(mdp.pair) + 2 * mdp.mask.size, _work(mdp, estimator, trace))

    def for_thread(self) -> BySampling:
        kernel: BySampling = self.kernel
        trail, cursor = lane_space(self.trace.horizon)
        return kernel._replace(outcomes=empty_tables(kernel.outcomes.first, self.steps), trail=trail, cursor=cursor)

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
            self.trace.check_cuts(self.kernel.counts[members, 1] / estimator.episodes)
        return {"env_steps": steps, "logged": {"cut_share": cuts / (self.each * estimator.episodes)}}


class _Stepping(Source):
    is_exact = False

    def __init__(self, mdp: TabularMDP, agent: ActorCritic, trace: Trace, members: Members) -> None:
        self.mdp, self.trace, self.members = mdp, trace, members
        returns, size = trace.returns, len(members.value)
        kernel = OneStep(
            rules=rules_of(returns.task(mdp), members.by_state[0, 0], trace.horizon),
            fades=trace.fades(),
            discounts=returns.gamma ** np.arange(trace.horizon),
            gamma=returns.gamma,
            weight=returns.scale,
            long_run=returns.long_run,
            critic_lr=agent.critic_lr,
            center_lr=agent.center_lr if returns.long_run else 0.0,
            streams=np.zeros((size, 8), np.int64),
            values=np.empty((size, mdp.n_states)),
            numbers=np.zeros((size, 8)),
        )
        super().__init__(kernel, mdp.n_actions, 50)

    def run(self, members: Members, rule: int, first: int, stop: int, end: int) -> None:
        run_steps(self.kernel, members, first, stop, end, np.empty(self.space))

    def load(self, learners: Sequence[Learner], first: int, end: int) -> None:
        self.count, kernel = end - first, self.kernel
        for index, learner in enumerate(learners):
            agent: Any = learner.estimator
            (own,) = agent.members_for(self.mdp, self.mdp.mask.shape, self.trace, learner.generator)
            kernel.streams[index, :3], kernel.values[index] = own.streams[0], own.critic.values
            kernel.numbers[index, :2] = own.center, own.earned[0]

    def store(self, learner: Learner, members: slice) -> dict[str, Any]:
        agent: Any = learner.estimator
        (own,), kernel, index = agent.members, self.kernel, members.start
        own.center, own.earned[0], state, action, error, fade, before, cut = kernel.numbers[index].tolist()
        own.streams[0], own.critic.values = kernel.streams[index, :3], kernel.values[index].copy()
        learner.env_steps += self.count - 1
        (pi, gradient, advantages), occupancy = self.members.found[index], self.members.by_state[index, 1]
        softmax_rows(pi.copy(), self.members.allowed, pi)
        state, action, weight = int(state), int(action), kernel.weight * fade
        gradient[:] = advantages[:] = occupancy[:] = 0
        gradient[state] = weight * error * ((np.arange(pi.shape[1]) == action) - pi[state])
        occupancy[state] = weight
        values = own.critic.values.copy()
        values[state] = before
        samples = Samples(*(torch.from_numpy(np.array([part])) for part in (state, action, error, weight)))
        judged = critic_error(self.mdp, torch.from_numpy(pi), learner.metric, values)
        return {"env_steps": 1, "samples": samples, "logged": {"cut_share": cut, "critic_error": judged}}


def _work(mdp: TabularMDP, estimator: Reinforce, trace: Trace) -> float:
    return STEP_WORK * estimator.episodes * trace.horizon + 20 * len(mdp.pair)


def options_of(estimator: Any) -> tuple[Any, ...] | None:
    """What decides an estimator's source; None if it has none."""
    if type(estimator) is Reinforce:
        return attrgetter("episodes", "horizon", "trace_decay", "baseline", "discount_steps")(estimator)
    if type(estimator) is ActorCritic and (estimator.episodes, estimator.rollout, estimator.critic) == (1, 1, "table"):
        on_the_model = estimator.behavior is None and estimator.make_env is None
        return (estimator.horizon, estimator.critic_lr, estimator.discount_steps) if on_the_model else None
    return () if estimator is exact else None


def source_for(mdp: TabularMDP, learner: Learner, members: Members, count: int, rule: int) -> Source | None:
    """For `count` learners like this one, and their `members`."""
    estimator, returns = learner.estimator, returns_of(learner.metric)
    weights = members.by_state[:, 0]
    if isinstance(estimator, ActorCritic):
        plain = rule == SGD and not returns.entropy and learner.policy.logits.ndim == 2
        plain = plain and not (returns.long_run and reaches_several_classes(mdp))
        return _Stepping(mdp, estimator, estimator.trace(learner.metric), members) if plain else None
    if not isinstance(estimator, Reinforce):
        found = exact_source(mdp, returns)
        return found and Source(*found)
    trace = Trace.of(learner.metric, estimator.horizon, estimator.trace_decay, estimator.discount_steps)
    if (returns.long_run and reaches_several_classes(mdp)) or (weights != weights[0]).any():
        return None
    return _Sampling(mdp, estimator, trace, weights, count) if _work(mdp, estimator, trace) <= _MOST_SAMPLED else None

"""Actor-critic with a critic that learns from the same steps. Its equations are in `estimators/actor_critic.py`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.guards import is_not_finite
from pgtorch._runtime.recording import Kernel, guard, is_recording, unrecorded
from pgtorch.agents.estimators.critics import LinearCritic, NetworkCritic, TableCritic, critic_error
from pgtorch.agents.estimators.env_streams import EnvStreams
from pgtorch.agents.estimators.pooled import PooledExperience, PooledSamples
from pgtorch.agents.estimators.reinforce import estimate_from
from pgtorch.analysis.moments import Moments, actor_critic_moments
from pgtorch.envs.features import state_features
from pgtorch.envs.readers.toy_text import Env
from pgtorch.errors import InputError, RunError, check_count, check_number
from pgtorch.estimators.actor_critic import GAE_DECAY, Experience, gae_trace
from pgtorch.estimators.behavior import Acting, check_cap, divergence, with_ratios
from pgtorch.estimators.protocol import Estimate
from pgtorch.estimators.trace import Trace, score_gradient
from pgtorch.model.checks import as_tensor, one_policy
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.protocol import Objective, returns_of
from pgtorch.sampling.setup import Generators, draw_seeds
from pgtorch.sampling.streams import check_room, new_streams, play_streams, rules_of, varies_in_length
from pgtorch.sampling.sums import Tally

#: Each kind of critic, with its learning rate for whole episodes and for a rollout.
_RATES = {"table": (0.5, 0.1), "linear": (0.5, 0.1), "mlp": (0.03, 0.003), "action": (0.5, 0.1)}


@dataclass(frozen=True)
class Samples:
    """An entry for each step. The gradient is Σ weights · advantages · ∇log π(actions | states)."""

    states: Tensor  # rows of `pi` once its batch and steps are flattened
    actions: Tensor
    advantages: Tensor
    weights: Tensor
    with_bonus: bool = False  # whether the advantages alone carry the gradient of the entropy bonus and KL penalty


@dataclass
class Member:
    """What one policy's agent has learned, and where its streams are."""

    critic: TableCritic
    streams: Tensor
    center: Tensor
    real: EnvStreams | None

    def state_dict(self) -> dict[str, Any]:
        own = {"critic": self.critic.state_dict(), "streams": self.streams.clone(), "center": self.center.item()}
        return own | ({"episodes": self.real.episodes} if self.real else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])
        self.streams = torch.as_tensor(state["streams"])
        self.center.fill_(state["center"])
        if self.real:
            self.real.resume(state["episodes"], self.streams)


class ActorCritic:
    """An estimator for `ascend` that uses generalised advantage estimation, and learns its critic from the same steps.

    With `episodes=1, rollout=1` it is the textbook's actor-critic, which updates at every step.

    Args:
        episodes: How many are played for each update, or side by side with a `rollout`.
        horizon: The most steps in an episode. By default it is where γᵗ falls to 1e-8, or 1,000 for the average
            reward.
        trace_decay: GAE's λ. At 0 this is one-step actor-critic, and at 1 it is REINFORCE with the critic as its
            baseline.
        rollout: Play only this many more steps of each episode for an update. By default whole episodes are played.
        critic: "table", "linear" or "mlp" for state values, or "action" for a table of action values.
        critic_lr: The critic's learning rate. Its default depends on the critic and on the rollout.
        behavior: The policy that acts, if it is not the one that learns: probabilities [S, A], "uniform", or a
            function of `pi` that is called once for each update, such as `Behavior(sync_every=10)`.
        discount_steps: False leaves out the factor γᵗ on step t, as many implementations do. That is biased.
        max_ratio: V-trace's cap on each importance ratio, usually 1. It lowers the variance, and adds bias.
        make_env: A function that makes a new environment, through whose `step` it then acts.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> *_, last = pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=200, estimator=pg.ActorCritic())
        >>> bool(last.pi[1, 0] > 0.9)  # it has learned to stay in the state that pays more
        True
    """

    def __init__(
        self,
        episodes: int = 16,
        horizon: int | None = None,
        trace_decay: float = GAE_DECAY,
        rollout: int | None = None,
        critic: str = "table",
        critic_lr: float | None = None,
        behavior: Acting = None,
        discount_steps: bool = True,
        *,
        max_ratio: float | None = None,
        make_env: Callable[[], Env] | None = None,
    ) -> None:
        if not isinstance(critic, str) or critic not in _RATES:
            raise InputError(f"critic must be {', '.join(_RATES)}, not {critic!r}.")
        if not isinstance(discount_steps, bool):
            raise InputError("discount_steps must be True or False.")
        check_cap(max_ratio)
        self.episodes = check_count("episodes", episodes)
        self.horizon, self.max_ratio = horizon, max_ratio
        self.trace_decay = check_number("trace_decay", trace_decay, 0, 1)
        self.rollout = None if rollout is None else check_count("rollout", rollout)
        check_room(self.episodes * (self.rollout or 1))
        self.critic_lr = _RATES[critic][bool(rollout)] if critic_lr is None else check_number("critic_lr", critic_lr, 0)
        self.critic, self.behavior, self.discount_steps, self.make_env = critic, behavior, discount_steps, make_env
        self.members: list[Member] = []
        self._loaded: list[dict[str, Any]] = []

    @property
    def center_lr(self) -> float:
        """The rate at which the estimate of r̄ learns from the TD errors."""
        return (0.01 if self.rollout else 0.5) * (self.critic_lr > 0)

    def trace(self, metric: Objective) -> Trace:
        return gae_trace(metric, self.horizon, self.trace_decay, self.discount_steps)

    @not_compiled
    def __call__(self, mdp: Any, pi: Tensor, metric: Objective, *, generator: Generators = None) -> Tensor:
        pi = as_tensor(pi)
        trace = self.trace(metric)
        with unrecorded():
            members = self.members_for(mdp, pi.shape, trace, generator)
        real = members[0].real
        policies = real.policies(mdp, pi, trace) if real else trace.policies(mdp, pi)
        acting, ratios = policies, torch.ones_like(policies)
        if self.behavior is not None:
            sized = real if real and mdp is None else mdp
            acting, ratios = map(trace.rows, with_ratios(self.behavior, sized, pi, self.max_ratio))
        is_judged = mdp is not None and len(members) == 1
        error = critic_error(mdp, pi, metric, self._values(members[0], policies[0])) if is_judged else None
        self._logged = {"critic_error": error} if error else {}
        if not self.rollout:  # whole episodes owe nothing to earlier calls
            for member, seed in zip(members, draw_seeds(generator, len(members)).split(1), strict=True):
                member.streams = new_streams(seed, self.episodes)
        batch = trace.returns.batch(pi)
        tallies, samples, pools, visits = [], [], [], []
        for index, (member, bonus) in enumerate(zip(members, trace.bonuses(mdp, policies), strict=True)):
            seen, start = self._play(mdp, member, acting[index], trace, index, batch, bonus, ratios[index])
            values = self._values(member, policies[index])
            errors = seen.errors(values, member.center)
            value = self._objective(member, seen, errors, values, start)
            advantages = self._learn(member, seen, errors, values)
            states = seen.steps.state + index * len(bonus)
            if isinstance(seen, PooledExperience):
                tally, pool = seen.pool(advantages if self.critic == "action" else None, value)
                pools.append(pool)
            else:
                tally, weights = seen.tally(advantages, value, self.rollout)
                samples.append([states, seen.steps.action, advantages, weights])
            tallies.append([part[None] for part in tally])
            visits.append([states, seen.counts])
        self._samples = PooledSamples(pools) if pools else Samples(*_joined(samples))  # type: ignore[arg-type]
        if self.behavior is not None:
            states, counts = _joined(visits)
            self._logged["behavior_kl"] = partial(_divergence_at, states, counts, acting, policies.clone())
        tally = Tally(*_joined(tallies))
        by_pi = score_gradient(policies, tally.returns)
        self._latest = mdp, trace.returns, tally, pi.detach(), by_pi
        return trace.surrogate(mdp, pi, policies, tally, by_pi)

    def as_estimate(self, objective: Tensor) -> Estimate:
        found = estimate_from(*self._latest, objective)
        return replace(found, samples=self._samples, logged=found.logged | self._logged)

    def next_behavior(self, mdp: TabularMDP, pi: Tensor, metric: Objective) -> tuple[Tensor, Trace]:
        """For an expected update: μ, and its trace. This moves the behaviour on, which owes nothing to samples."""
        return with_ratios(self.behavior, mdp, pi, self.max_ratio)[0], self.trace(metric)

    def moments(self, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
        """The exact mean and variance of the next call, with the critic as it is. It takes no `rollout`."""
        if self.rollout:
            raise InputError("exact moments are of whole episodes, but this estimator has a rollout. Leave that out.")
        table = one_policy(mdp, pi() if isinstance(pi, nn.Module) else pi, bool(returns_of(metric).timed))
        twin = copy.copy(self)  # so that this one sets nothing up
        twin.make_env = None
        (member,) = twin.members_for(mdp, table.shape, self.trace(metric), torch.Generator())
        values = self._values(member, table.flatten(0, -2)).view(table.shape[:-1])
        guessed = member.critic.values.view_as(table) - values[..., None] if self.critic == "action" else None
        return actor_critic_moments(
            mdp, pi, metric, critic=values if guessed is None else None, action_critic=guessed, horizon=self.horizon,
            trace_decay=self.trace_decay, behavior=self.behavior, max_ratio=self.max_ratio,
            center=member.center.item(), discount_steps=self.discount_steps,
        ).averaged(self.episodes)  # fmt: skip

    def mean_is_learned(self, metric: Objective) -> bool:
        """Whether what it learns changes its mean, as a critic does."""
        return self.critic_lr > 0

    def _play(
        self, mdp: Any, member: Member, acting: Tensor, trace: Trace, index: int, batch: tuple[int, ...],
        bonus: Tensor, ratios: Tensor,
    ) -> tuple[Experience, Tensor]:  # fmt: skip
        """The steps, and the distribution of the states that their episodes start in."""
        paying = trace, bonus, ratios, self.max_ratio
        if member.real:
            steps = member.real.play(mdp, acting, member.streams, self.rollout, trace)
            shares = np.bincount(member.real.first_states, minlength=len(acting)) / self.episodes
            return Experience(steps, self.episodes, *paying), torch.from_numpy(shares)
        task, starts = trace.task(mdp, batch)
        start = starts[index % len(starts)]
        rules = rules_of(task, start, trace.horizon)
        if is_recording() and not self.rollout and varies_in_length(rules) and not trace.returns.long_run:
            return PooledExperience(task, rules, acting, member.streams, *paying), torch.tensor(start)
        steps = play_streams(rules, acting, member.streams, self.rollout)
        return Experience(steps, self.episodes, *paying), torch.tensor(start)

    def _values(self, member: Member, pi: Tensor) -> Tensor:
        """The critic's V for each row of `pi`."""
        values = member.critic.values
        return (pi * values.view_as(pi)).sum(-1) if self.critic == "action" else values

    def _objective(self, member: Member, seen: Experience, errors: Tensor, values: Tensor, start: Tensor) -> Tensor:
        """An estimate of the metric. With a rollout no episode need have ended, so the critic must say."""
        if seen.trace.returns.long_run:
            return seen.trace.returns.scale * (member.center + (seen.ratios * errors).mean())
        return start @ values if self.rollout else seen.mean_return()

    def _learn(self, member: Member, seen: Experience, errors: Tensor, values: Tensor) -> Tensor:
        """Move the critic and the centre by the TD errors, and give the advantages by which the actor moves."""
        advantages = errors if self.rollout == 1 else seen.advantages(errors)
        guard(_check_critic, lambda: Kernel(is_not_finite), advantages)
        if seen.trace.returns.long_run:
            member.center += self.center_lr * (seen.ratios * errors).mean()
        if self.critic != "action":
            member.critic.learn(seen.steps.state, seen.ratios * advantages, seen.counts, self.critic_lr)
            return advantages
        guessed = member.critic.values.take(seen.pairs) - values.take(seen.steps.state)
        member.critic.learn(seen.pairs, advantages - seen.counts * guessed, seen.counts, self.critic_lr)
        return guessed

    def members_for(self, mdp: Any, shape: torch.Size, trace: Trace, generator: Generators) -> list[Member]:
        """An agent for each policy of that shape."""
        count = shape[:-2].numel() // trace.tables
        if not self.members:
            if mdp is None and self.make_env is None:
                raise InputError("with no model, ActorCritic needs make_env.")
            seeds = [0] * count if self._loaded else draw_seeds(generator, count).tolist()
            self.members = [self._new_member(mdp, shape, trace, seed) for seed in seeds]
            for member, state in zip(self.members, self._loaded, strict=False):
                member.load_state_dict(state)
            self._loaded = []
        if len(self.members) != count or len(self.members[0].critic.values) != self._critic_size(shape, trace):
            raise InputError("this estimator has learned a critic for a policy of another shape. Make a new one.")
        if self.rollout and (len(self.members[0].streams) != self.episodes or self._rows != trace.tables * shape[-2]):
            raise InputError("this estimator's streams belong to another number of episodes or states. Make a new one.")
        return self.members

    def _critic_size(self, shape: tuple[int, ...], trace: Trace) -> int:
        return trace.tables * shape[-2] * (shape[-1] if self.critic == "action" else 1)

    def _new_member(self, mdp: Any, shape: tuple[int, ...], trace: Trace, seed: int) -> Member:
        self._rows, critic = trace.tables * shape[-2], TableCritic(self._critic_size(shape, trace))
        if self.critic in ("linear", "mlp"):
            features = torch.from_numpy(np.tile(state_features(mdp, shape[-2]), (trace.tables, 1)))
            critic = LinearCritic(features) if self.critic == "linear" else NetworkCritic(features, seed)
        real = None if self.make_env is None else EnvStreams(self.make_env, self.episodes if self.rollout else 1)
        return Member(critic, new_streams(torch.tensor([seed]), self.episodes), critic.values.new_zeros(()), real)

    def state_dict(self) -> dict[str, Any]:
        states = [member.state_dict() for member in self.members]
        behavior = {"behavior": self.behavior.state_dict()} if hasattr(self.behavior, "state_dict") else {}  # type: ignore[union-attr]
        return {"members": states or self._loaded} | behavior

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.members = []
        self._loaded = copy.deepcopy(state["members"])
        if "behavior" in state:
            self.behavior.load_state_dict(state["behavior"])  # type: ignore[union-attr]


def _joined(by_member: list[list[Tensor]]) -> list[Tensor]:
    return by_member[0] if len(by_member) == 1 else [torch.cat(parts) for parts in zip(*by_member, strict=True)]


def _check_critic(advantages: Tensor) -> None:
    if not advantages.sum().isfinite():
        raise RunError("training diverged: the critic is not finite. Lower critic_lr.")


def _divergence_at(states: Tensor, counts: Tensor, acting: Tensor, policies: Tensor) -> float:
    states = states.repeat_interleave(counts.long())
    return divergence(acting.flatten(0, 1)[states], policies.flatten(0, 1)[states], torch.ones(len(states))).item()

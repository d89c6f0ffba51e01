"""Actor-critic as an agent: the estimator of `estimators/actor_critic.py`, with a critic that learns from its steps."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.agents.critics import LinearCritic, NetworkCritic, TableCritic, critic_error
from pgtorch.agents.experience import RealStreams, from_model, new_streams, rules_of
from pgtorch.agents.sampled import estimate_from
from pgtorch.agents.stepped import check_own_start
from pgtorch.checks import as_tensor, plain_policies
from pgtorch.envs.features import state_features
from pgtorch.envs.readers.toy_text import Env
from pgtorch.errors import InputError, RunError, check_count, check_number
from pgtorch.estimators.actor_critic import GAE_DECAY, behaviour_of, gae_trace, values_at_the_cut
from pgtorch.estimators.protocol import Estimate
from pgtorch.estimators.trace import Trace
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.streams import Steps, trace_back
from pgtorch.sampling.sums import Tally
from pgtorch.sampling.trajectories import Generators, draw_seeds

#: Each kind of critic, with its learning rate for whole episodes and for a rollout.
_RATES = {"table": (0.5, 0.1), "linear": (0.5, 0.1), "mlp": (0.03, 0.003), "action": (0.5, 0.1)}


@dataclass(frozen=True)
class Samples:
    """An entry for each step. The gradient is Σ weights · advantages · ∇log π(actions | states)."""

    states: Tensor  # rows of `pi` once its batch and steps are flattened
    actions: Tensor
    advantages: Tensor
    weights: Tensor


@dataclass
class Member:
    """What one policy's agent has learned, and where its streams are."""

    critic: TableCritic
    streams: Array
    earned: Array  # in each stream's episode so far, discounted
    center: float = 0.0
    real: RealStreams | None = None

    def state_dict(self) -> dict[str, Any]:
        own = {"streams": self.streams, "earned": self.earned, "center": self.center}
        return {"critic": self.critic.state_dict()} | own | ({"episodes": self.real.episodes} if self.real else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])
        self.streams, self.earned, self.center = state["streams"], state["earned"], state["center"]
        if self.real:
            self.real.replay(state["episodes"], self.streams)


class ActorCritic:
    """An estimator for `ascend` that gives GAE(λ), and then moves its critic towards the λ-returns of the same steps.

    `critic` is "table", "linear", "mlp", or "action" for a table of action values. Each update plays `episodes` whole
    episodes or, with `rollout=n`, n more steps of that many streams. So `episodes=1, rollout=1` is the textbook's
    one-step actor-critic. `behavior` is μ [S, A], or "uniform". With `make_env` it acts through `env.step`.
    """

    def __init__(
        self,
        episodes: int = 16,
        horizon: int | None = None,
        trace_decay: float = GAE_DECAY,
        rollout: int | None = None,
        critic: str = "table",
        critic_lr: float | None = None,
        behavior: Any = None,
        discount_steps: bool = True,
        *,
        make_env: Callable[[], Env] | None = None,
    ) -> None:
        if not isinstance(critic, str) or critic not in _RATES:
            raise InputError(f"critic must be {', '.join(_RATES)}, not {critic!r}.")
        if not isinstance(discount_steps, bool):
            raise InputError("discount_steps must be True or False.")
        self.episodes, self.horizon = check_count("episodes", episodes), horizon
        self.trace_decay = check_number("trace_decay", trace_decay, 0, 1)
        self.rollout = None if rollout is None else check_count("rollout", rollout)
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

    def __call__(self, mdp: Any, pi: Tensor, metric: Objective, *, generator: Generators = None) -> Tensor:
        pi, trace = as_tensor(pi), self.trace(metric)
        members = self.members_for(mdp, pi.shape, trace, generator)
        sizes: Any = members[0].real or mdp
        policies = trace.rows(plain_policies(sizes, pi)) if self.make_env else trace.policies(mdp, pi)
        allowed = np.ones(pi.shape[-2:]) if mdp is None else mdp.mask
        acting, ratios = behaviour_of(sizes, pi, behaviour_named(self.behavior, allowed), trace)
        sums, totals, samples = np.zeros((*policies.shape, 2)), np.zeros((len(members), 3)), []
        is_judged = mdp is not None and len(members) == 1
        self._error = critic_error(mdp, pi, metric, self.values(members[0], pi)) if is_judged else None
        if not self.rollout:  # whole episodes owe nothing to earlier calls
            for member, seed in zip(members, draw_seeds(generator, len(members))[:, 0].tolist(), strict=True):
                member.streams = new_streams(seed, self.episodes)
        for index, (member, bonus) in enumerate(zip(members, trace.bonuses(mdp, policies), strict=True)):
            steps = self._play(mdp, member, acting[index], trace, index, pi)
            steps = steps._replace(reward=steps.reward + bonus[steps.state])
            pairs, fades = steps.state * pi.shape[-1] + steps.action, trace.fades()[steps.time]
            ratio = ratios[index].ravel()[pairs]
            advantages, totals[index] = self._learn(member, steps, policies[index].numpy(), ratio, trace, pi.shape[-2])
            for column, weights in enumerate((fades * advantages, fades)):
                sums[index].reshape(-1, 2)[:, column] = np.bincount(pairs, weights, acting[index].size)
            samples.append((steps.state + index * len(bonus), steps.action, advantages, fades * ratio))
        weight = trace.returns.scale / (self.rollout or trace.horizon) if trace.returns.long_run else 1.0
        self._tally, self._pi = Tally.of(sums, totals, self.episodes, weight), pi.detach()
        columns = [torch.from_numpy(np.concatenate(part)) for part in zip(*samples, strict=True)]
        columns[-1] *= weight / self.episodes
        self._samples = Samples(*columns)
        return trace.surrogate(mdp, pi, self._tally, ratios=ratios)

    def as_estimate(self, objective: Tensor) -> Estimate:
        found = estimate_from(self._tally, self._pi, objective)
        logged = {"critic_error": self._error} if self._error else {}
        return replace(found, samples=self._samples, logged=found.logged | logged)

    def _play(self, mdp: Any, member: Member, acting: Array, trace: Trace, index: int, pi: Tensor) -> Steps:
        if member.real:
            check_own_start(trace)
            return member.real.play(acting, member.streams, self.rollout, trace)
        task, start = trace.task(mdp, trace.returns.batch(pi))
        rules = rules_of(task, start[index % len(start)], trace.horizon)
        return from_model(rules, np.ascontiguousarray(acting), member.streams, self.rollout)

    def values(self, member: Member, pi: Any) -> Array:
        """The critic's V for each row of `pi`."""
        if self.critic != "action":
            return member.critic.values.copy()
        rows = np.reshape(as_tensor(pi).numpy(force=True), (-1, pi.shape[-1]))
        return np.asarray((rows * member.critic.values.reshape(rows.shape)).sum(-1))

    def _learn(
        self, member: Member, steps: Steps, pi: Array, ratio: Array, trace: Trace, n_states: int
    ) -> tuple[Array, tuple[float, int, int]]:
        """The steps' advantages, and the totals of rewards, steps and cuts. The critic then learns from them."""
        returns, values = trace.returns, self.values(member, pi)
        at_the_end = steps.time == trace.horizon - 1
        later = np.append(values, 0.0)[steps.following]
        later[at_the_end] = np.append(values_at_the_cut(trace, values, n_states), 0.0)[steps.following[at_the_end]]
        errors = steps.reward - member.center + returns.gamma * later - values[steps.state]
        advantages = np.empty(len(ratio))
        trace_back(errors, trace.decay * ratio, steps.last, advantages)
        if not np.isfinite(advantages.sum()):
            raise RunError("training diverged: the critic is not finite. Lower critic_lr.")
        if returns.long_run:
            member.center += self.center_lr * (ratio * errors).mean()
        if self.critic == "action":
            pairs = steps.state * pi.shape[1] + steps.action
            guessed = member.critic.values[pairs] - values[steps.state]
            member.critic.learn(pairs, advantages - guessed)
            advantages = guessed
        else:
            member.critic.learn(steps.state, ratio * advantages)
        cuts = int((steps.following[at_the_end] >= 0).sum())
        return advantages, (self._earned(member, steps, later, trace), len(ratio), cuts)

    def _earned(self, member: Member, steps: Steps, later: Array, trace: Trace) -> float:
        """The streams' rewards. An episode under way counts what it has earned, and the critic's guess at the rest."""
        if trace.returns.long_run:
            return float(steps.reward.sum())
        discounts = trace.returns.gamma**steps.time
        rest = discounts * trace.returns.gamma * later
        if not self.rollout:
            return float(discounts @ steps.reward + (rest[steps.last].sum() if trace.returns.time_limit else 0))
        times, paid = steps.time.reshape(self.episodes, -1), (discounts * steps.reward).reshape(self.episodes, -1)
        current = np.arange(self.rollout) >= self.rollout - 1 - times[:, -1:]
        member.earned = member.earned * (times[:, -1] >= self.rollout) + (paid * current).sum(-1)
        return float((member.earned + rest.reshape(self.episodes, -1)[:, -1]).sum())

    def members_for(self, mdp: Any, shape: tuple[int, ...], trace: Trace, generator: Generators) -> list[Member]:
        """An agent for each policy of that shape."""
        count = math.prod(shape[:-2]) // trace.tables
        if not self.members:
            if mdp is None and self.make_env is None:
                raise InputError("with no model, ActorCritic needs make_env.")
            seeds = [0] * count if self._loaded else draw_seeds(generator, count)[:, 0].tolist()
            self.members = [self._new_member(mdp, shape, trace, seed) for seed in seeds]
            for member, state in zip(self.members, self._loaded, strict=False):
                member.load_state_dict(state)
            self._loaded = []
        if len(self.members) != count or len(self.members[0].critic.values) != self._critic_size(shape, trace):
            raise InputError("this estimator has learned a critic for a policy of another shape. Make a new one.")
        return self.members

    def _critic_size(self, shape: tuple[int, ...], trace: Trace) -> int:
        return trace.tables * shape[-2] * (shape[-1] if self.critic == "action" else 1)

    def _new_member(self, mdp: Any, shape: tuple[int, ...], trace: Trace, seed: int) -> Member:
        critic = TableCritic(lr := self.critic_lr, self._critic_size(shape, trace))
        if self.critic in ("linear", "mlp"):
            features = np.tile(state_features(mdp, shape[-2]), (trace.tables, 1))
            critic = LinearCritic(lr, features) if self.critic == "linear" else NetworkCritic(lr, features, seed)
        real = None if self.make_env is None else RealStreams(self.make_env, self.episodes)
        return Member(critic, new_streams(seed, self.episodes), np.zeros(self.episodes), real=real)

    def state_dict(self) -> dict[str, Any]:
        states = [member.state_dict() for member in self.members]
        return {"members": states or self._loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.members, self._loaded = [], copy.deepcopy(state["members"])


def behaviour_named(behavior: Any, allowed: Array) -> Any:
    if not isinstance(behavior, str):
        return behavior
    if behavior != "uniform":
        raise InputError(f"behavior must be probabilities [S, A] or uniform, not {behavior!r}.")
    return allowed / allowed.sum(-1, keepdims=True)

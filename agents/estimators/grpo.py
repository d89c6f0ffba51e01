"""Group relative policy optimisation (Shao et al., 2024), with RLOO and Dr. GRPO as its settings.

Each group of G episodes shares its first state. Over all N episodes, with returns R and ℓ = log π − log ref,

    ĝ = (1/N) Σ_i (1/D_i) Σ_t (k_t A_i − β γᵗ f′(ℓ_t)) ∇log π(a_t|s_t),    A_i = (R_i − baseline) / (deviation + ε).

The KL penalty is either in the reward, as −β ℓ_t and with f = 0, or in the loss, as k2 = ℓ²/2 or k3 = e^−ℓ − 1 + ℓ.
The episodes come from a behaviour μ, and the loss decides how k_t corrects for that: see `losses.py`.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch import losses
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.recording import number_of
from pgtorch.agents.estimators.actor_critic import Samples
from pgtorch.analysis.door import listed_moments
from pgtorch.analysis.episodes import Listed, Merged
from pgtorch.analysis.groups import Groups, Rule
from pgtorch.analysis.moments import Moments
from pgtorch.analysis.scores import TableScores, scores_of
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.estimators.behavior import Acting, acting_for, divergence
from pgtorch.estimators.protocol import Estimate
from pgtorch.estimators.slopes import Loss, Seen, is_ours
from pgtorch.estimators.trace import Trace, score_gradient
from pgtorch.estimators.trajectories import Trajectories, sample
from pgtorch.model.checks import as_policy, in_form_of
from pgtorch.model.entropy import NEGLIGIBLE, entropy_weights, log_policy
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import plain
from pgtorch.objectives.distribution import MOST_CANCELLED, ROUNDING, Paths, finest_of, longest_episode
from pgtorch.objectives.protocol import Objective, Returns
from pgtorch.sampling.batches import Batches
from pgtorch.sampling.setup import Generators, Request
from pgtorch.sampling.sums import sums_at

_CHOICES = {
    "baseline": ("mean", "leave-one-out"),
    "divide": ("episode", "batch", None),
    "kl_term": ("reward", "k2", "k3"),
}
RLOO: dict[str, Any] = {"baseline": "leave-one-out", "standardize": False, "divide": None}
_LONGEST_DEFAULT = 2000  # every episode is padded to the horizon
_MOST_PADDED = 20_000_000  # steps in a batch with a longer horizon, which take about 3 GB


class _Regularisers(NamedTuple):
    """For each pair, or None."""

    bonus: Tensor | None = None  # what is added to the reward
    pull: Tensor | None = None  # with the penalty in the loss, −β f′(ℓ)
    penalty: Tensor | None = None  # and then −β ℓ


@dataclass(eq=False)
class GRPO:
    """An estimator that compares the returns within groups of episodes that share their first state.

    It is the mean over episodes of the advantage times the sum of ∇log π over the steps, over a divisor. RLOO is
    `baseline="leave-one-out", standardize=False, divide=None`, and Dr. GRPO is `standardize=False, divide=None`.

    Args:
        group_size: The episodes in a group.
        groups: The groups in an update.
        baseline: What is subtracted from a return: its group's "mean", or with "leave-one-out" that of the others.
        standardize: Whether to divide by the group's sample standard deviation plus `eps`. 0 / 0 is 0.
        eps: What is added to that deviation.
        divide: The divisor: "episode" for each episode's length, "batch" for their mean length, or None for 1.
        kl_term: Where the objective's KL penalty goes: in the "reward", or in the loss as "k2" or "k3".
        horizon: The most steps in an episode. By default it is the time limit, or else the longest episode, up to
            2,000.
        loss: One of `pgtorch.losses`, or your own `loss(log_probs, old_log_probs, advantages, mask)`.
        behavior: The policy that samples, if it is not the one that learns: probabilities [S, A], "uniform", or a
            function of `pi` that is called once for each update, such as `Behavior(sync_every=10)`.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> dr_grpo = pg.GRPO(group_size=2, standardize=False, divide=None)
        >>> dr_grpo.moments(mdp, pi, pg.FiniteHorizon(1)).mean.round(decimals=6).tolist()  # half of the gradient
        [[0.0625, -0.0625], [0.125, -0.125]]
    """

    group_size: int = 8
    groups: int = 8
    baseline: str = "mean"
    standardize: bool = True
    eps: float = 1e-6
    divide: str | None = "episode"
    kl_term: str = "reward"
    horizon: int | None = None
    loss: Loss = losses.reinforce
    behavior: Acting = None

    def __post_init__(self) -> None:
        self.group_size, self.groups = check_count("group_size", self.group_size), check_count("groups", self.groups)
        self.eps = check_number("eps", self.eps, 0)
        for name, choices in (_CHOICES | {"standardize": (True, False)}).items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if self.group_size == 1 and (self.standardize or self.baseline == "leave-one-out"):
            need = "a standard deviation" if self.standardize else "the mean of the other episodes"
            raise InputError(f"group_size must be at least 2, as {need} needs two episodes.")
        if not callable(self.loss):
            raise InputError(f"loss must be a function, such as losses.clipped, not {self.loss!r}.")

    @not_compiled
    def __call__(self, mdp: TabularMDP, pi: Tensor, metric: Objective, *, generator: Generators = None) -> Tensor:
        pi = as_policy(mdp, pi)
        trace, start = self._trace(mdp, pi, metric)
        policies = trace.policies(mdp, pi)
        count = self.groups * self.group_size
        if trace.horizon > _LONGEST_DEFAULT and len(policies) * count * trace.horizon > _MOST_PADDED:
            raise InputError(
                f"each episode is padded to the horizon of {trace.horizon:,} steps, and a batch may then hold at most "
                f"{_MOST_PADDED:,}. Use a shorter `horizon`, or fewer episodes."
            )
        shape = {"episodes": count, "horizon": trace.horizon, "group_size": self.group_size}
        acting = policies if self.behavior is None else _acting(self.behavior, mdp, pi, trace).reshape(policies.shape)
        steps = sample(mdp, acting, start=start, generator=generator, **shape)
        is_cut = steps.truncated[..., -1].double()
        if self.horizon is None:
            trace.check_cuts(is_cut)
        rows = steps.states
        if len(policies) > 1:
            rows = rows + mdp.n_states * torch.arange(len(policies))[:, None, None]
        pairs = steps.actions.add(rows, alpha=mdp.n_actions)
        mask = steps.mask.double()
        lengths = mask.sum(-1, True)
        divisor = 1 if self.divide is None else lengths if self.divide == "episode" else lengths.mean(1, True)
        weights = mask * (1 / (count * divisor))

        terms = self._regularisers(mdp, policies, trace.returns)
        returns, sizes = _returns(mdp, steps, pairs, terms.bonus, trace)
        advantages = self._advantages(returns, sizes)[..., None]
        discounts = torch.from_numpy(trace.fades())
        pull = None if terms.pull is None else discounts * terms.pull.take(pairs)
        if terms.penalty is not None:
            returns = returns + (terms.penalty.take(pairs) * mask) @ discounts
        logged = {"cut_share": is_cut.mean(), "length": lengths.mean()}
        samples = None
        if self.behavior is None and self.loss is losses.reinforce:  # which PPO can go on from
            advantages = advantages if pull is None else advantages + pull
            samples = Samples(rows, steps.actions, advantages.expand_as(mask), weights, True)
            slopes = weights * advantages
        else:
            seen = _seen(policies, acting, pairs, steps.mask)
            members = zip(map(Seen, *seen), advantages, weights, strict=True)
            slopes = torch.stack([own.slopes(self.loss, *rest) for own, *rest in members])
            slopes = slopes if pull is None else slopes + weights * pull
            returns = returns * (seen.log_probs - seen.old_log_probs).sum(-1).exp()  # so that their mean is π's
            visits = sums_at(rows.flatten(), mask.flatten(), policies[..., 0].numel())
            logged["behavior_kl"] = divergence(acting, policies, visits.view(policies.shape[:-1]))
        self._latest = lengths.sum().long(), samples, logged
        credit = sums_at(pairs.flatten(), slopes.flatten(), policies.numel()).view_as(policies)
        return trace.with_gradient(mdp, pi, returns.mean(-1), score_gradient(policies, credit))

    def _advantages(self, returns: Tensor, sizes: Tensor) -> Tensor:
        """A_i. The returns are sums of terms of these `sizes`, so a far smaller deviation is only rounding."""
        grouped = deviation = returns.view(-1, self.group_size)
        if self.standardize:
            deviation = grouped.std(-1, keepdim=True)
            deviation = deviation * (deviation > ROUNDING * sizes.view_as(grouped).amax(-1, True))
        return self._rule.advantage(grouped - grouped.mean(-1, True), deviation).view_as(returns)

    @property
    def _rule(self) -> Rule:
        return Rule(*(getattr(self, name) for name in Rule._fields))

    def _regularisers(self, mdp: TabularMDP, pi: Tensor, returns: Returns) -> _Regularisers:
        if not returns.entropy:
            return _Regularisers()
        kl = plain(returns.penalty.weight)
        logs = (entropy_weights(mdp, 1.0, pi) * log_policy(pi).mT).mT  # 0 in a terminal state
        bonus = -(returns.entropy - kl) * logs
        if not kl:
            return _Regularisers(bonus)
        penalty = torch.from_numpy(returns.penalty.rewards(mdp)) - kl * logs
        penalty = penalty * (penalty.abs() > 1e-15 * kl * (1 - logs))  # at the reference, only rounding would be left
        if self.kl_term == "reward":
            return _Regularisers(bonus + penalty)
        return _Regularisers(bonus, penalty if self.kl_term == "k2" else kl * (penalty / kl).expm1(), penalty)

    def _trace(self, mdp: TabularMDP, pi: Tensor, metric: Objective) -> tuple[Trace, Array]:
        """The horizon and the discount, and where episodes start."""
        trace = Trace.of(metric, self.horizon, 1, True)
        if trace.returns.long_run or trace.returns.timed:
            raise InputError("GRPO compares whole episodes of one table, so it takes no long run and no timed policy.")
        start = trace.task(mdp, trace.returns.batch(pi))[1]
        if self.horizon is None and not trace.returns.time_limit:
            trace = trace._replace(horizon=int(min(trace.horizon, _LONGEST_DEFAULT, longest_episode(mdp, start))))
        elif trace.horizon > _LONGEST_DEFAULT:
            trace = trace._replace(horizon=int(min(trace.horizon, longest_episode(mdp, start))))
        return trace, start[0] if len(start) == 1 else start

    def as_estimate(self, objective: Tensor) -> Estimate:
        steps, samples, logged = self._latest
        numbers = {name: number_of(value) for name, value in logged.items()}
        return Estimate(objective, number_of(steps), samples=samples, logged=numbers)

    def next_behavior(self, mdp: TabularMDP, pi: Tensor, metric: Objective) -> tuple[Tensor, Trace]:
        """For an expected update: μ, and its trace. This moves the behaviour on, which owes nothing to samples."""
        trace = self._trace(mdp, pi, metric)[0]
        return _acting(self.behavior, mdp, pi, trace), trace

    def moments(self, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
        """The exact mean and variance of one call, by tabular logits or by a policy module's parameters."""
        scores = scores_of(mdp, pi)
        given, table, model = scores.given, scores.table, mdp.snapshot()
        trace, start = self._trace(model, table, metric)
        trace.returns.penalty.check(model, table)
        acting = table if self.behavior is None else _acting(copy.deepcopy(self.behavior), model, given, trace)
        bonus, pull, _ = self._regularisers(model, table, trace.returns)
        groups: Groups | None
        if self.loss is losses.reinforce:
            groups = Groups(Merged(scores, model, acting, trace, start, self.divide, bonus, pull), self._rule)
        elif not (groups := self._by_listing(scores, model, acting, trace, start, bonus, pull)):
            return listed_moments(replace(self, behavior=acting), mdp, pi, metric)
        if self.horizon is None:
            trace.check_cuts(torch.tensor(groups.episodes.cut_share))
        return Moments(in_form_of(given, groups.mean()), groups.variance, [pi, *trace.returns.asking(mdp)])

    def _by_listing(
        self, scores: TableScores, mdp: TabularMDP, acting: Tensor, trace: Trace, start: Array,
        bonus: Tensor | None, pull: Tensor | None,
    ) -> Groups | None:  # fmt: skip
        """From the loss of each single episode, if that is linear in the advantage on each side of 0."""
        key = mdp.restarts, (acting > 0).numpy().tobytes(), (start > 0).tobytes(), trace.horizon
        batches = mdp.recalled("episodes", key, lambda: Batches(Request(mdp, acting.numpy(), start, 1, trace.horizon)))
        if batches.count() * trace.horizon > _MOST_PADDED:
            raise InputError(
                f"the exact moments of this loss come from listing every episode, which may take {_MOST_PADDED:,} "
                "steps in all, and here there are more. Use a shorter horizon, or test it by `check_estimator`."
            )
        steps = Trajectories(*batches.single, acting)  # type: ignore[call-arg]
        pairs = steps.actions.add(steps.states, alpha=mdp.n_actions)
        origin = np.repeat(np.arange(len(batches.starts)), batches.counts)
        ends = *_returns(mdp, steps, pairs, bonus, trace), steps.mask.sum(-1), steps.truncated[:, -1]
        paths = Paths(batches.starts, [], origin, *map(Tensor.numpy, ends))
        seen = _seen(scores.table, acting, pairs, steps.mask)
        positive, negative, rest = seen.by_sign(self.loss)
        if pull is not None:
            rest = rest + torch.from_numpy(trace.fades()) * pull.take(pairs) * steps.mask
        is_linear = is_ours(self.loss) and positive.equal(negative)
        slopes = [own.numpy() for own in (positive, *[negative] * (not is_linear), *[rest] * bool(rest.any()))]
        chances = batches.step_chances(acting).prod(-1).numpy()
        listed = Listed(scores, paths, chances, start, self.divide, pairs.numpy(), slopes, is_linear)
        groups = Groups(listed, self._rule)
        count = self.groups * self.group_size
        fits = is_ours(self.loss) or seen.has_that_form(self.loss, groups.advantages(), listed.label, count)
        return groups if fits else None

    def state_dict(self) -> dict[str, Any]:
        return dict(self.behavior.state_dict()) if hasattr(self.behavior, "state_dict") else {}  # type: ignore[union-attr]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.behavior.load_state_dict(state)  # type: ignore[union-attr]


def _acting(behavior: Acting, mdp: TabularMDP, pi: Tensor, trace: Trace) -> Tensor:
    acting = acting_for(behavior, mdp, pi)
    trace.returns.penalty.check(mdp, acting)
    return acting


def _seen(pi: Tensor, acting: Tensor, pairs: Tensor, mask: Tensor) -> Seen:
    logs = (own.clamp(min=NEGLIGIBLE).log().take(pairs).where(mask, 0) for own in (pi, acting))
    return Seen(*logs, mask)  # type: ignore[call-arg]


def _returns(
    mdp: TabularMDP, steps: Trajectories, pairs: Tensor, bonus: Tensor | None, trace: Trace
) -> tuple[Tensor, Tensor]:
    """Each episode's return, and the size of the terms that it is a sum of."""
    discounts = torch.from_numpy(trace.fades())
    rewards = steps.rewards if bonus is None else steps.rewards + bonus.take(pairs) * steps.mask
    returns, sizes = rewards @ discounts, rewards.abs() @ discounts
    if len(final := trace.final_values(mdp.n_states)):
        last = trace.fade**trace.horizon * torch.from_numpy(final).take(steps.next_states[..., -1])
        returns, sizes = returns + last * steps.truncated[..., -1], sizes + last.abs() * steps.truncated[..., -1]
    return returns, sizes.minimum(MOST_CANCELLED * returns.abs().clamp(min=finest_of(mdp.table.reward, final)))

"""Actor-critic: the policy gradient from a critic's TD errors, by generalised advantage estimation, GAE(λ).

    δ_t = R_{t+1} − centre + γ V(S_{t+1}) − V(S_t)
    Â_t = δ_t + γλ ρ_{t+1} Â_{t+1},    or Q(S_t, A_t) for a critic of action values
    ĝ   = Σ_t γᵗ ρ_t Â_t ∇log π(A_t|S_t)

In the long run γ is 1, the centre estimates r̄, and the sums go through restarts. Otherwise the centre is 0.
V is 0 after termination. A trajectory that is cut bootstraps, except at an objective's own time limit, where V is its
final values. Actions are drawn by a behaviour policy μ, which is π unless given, and ρ_t = π(A_t|S_t) / μ(A_t|S_t).
V-trace (Espeholt et al., 2018) puts min(ρ_t, `max_ratio`) in place of each ρ_t.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.estimators.behavior import Acting, capped, with_ratios
from pgtorch.estimators.trace import Trace, broadcast, constant, score_gradient
from pgtorch.model.checks import as_policy, as_tensor
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.setup import Generators, Request, draw_seeds, prepare_walks, report
from pgtorch.sampling.streams import Steps, play_episodes, rules_of, trace_back
from pgtorch.sampling.sums import Tally, sum_up, sums_at
from pgtorch.sampling.walks import Credit

GAE_DECAY = 0.95
Values = TypeVar("Values", Tensor, Array)


def td_errors(rewards: Values, values: Values, next_values: Values, gamma: float) -> Values:
    """δ_t = R_{t+1} + γ V(S_{t+1}) − V(S_t)."""
    return rewards + gamma * next_values - values


def gae(errors: Tensor, decay: float, ratios: Tensor, last: Tensor) -> Tensor:
    """Â_t = δ_t + γλ ρ_{t+1} Â_{t+1}, where γλ is `decay`, and Â_t = δ_t at a step that is the `last` of its piece."""
    return trace_back(errors, decay * ratios, last)


class Experience:
    """One policy's `steps` as its objective pays them, from a call that plays that many `episodes` in all.

    The entropy `bonus` is [rows] and the `ratios` are [rows, A]. The results are these steps' share of the call's.
    """

    def __init__(
        self, steps: Steps, episodes: int, trace: Trace, bonus: Tensor, ratios: Tensor, max_ratio: float | None = None
    ) -> None:
        self.steps, self.episodes, self.trace, self.shape = steps, episodes, trace, ratios.shape
        self.pairs = steps.action.add(steps.state, alpha=ratios.shape[1])
        self.counts = torch.ones_like(steps.reward)  # how many steps each entry stands for
        self.full_ratios = ratios.take(self.pairs)
        self.ratios = capped(self.full_ratios, max_ratio)
        self.at_horizon = steps.time == trace.horizon - 1
        self.rewards = steps.reward + bonus[steps.state] if trace.returns.entropy else steps.reward
        if len(final := trace.final_values(len(bonus) // trace.tables)):
            self.rewards = self.rewards + trace.returns.gamma * self._following(torch.tensor(final)) * self.at_horizon

    def _following(self, values: Tensor) -> Tensor:
        return pad(values, (0, 1)).take(self.steps.following)  # −1, for termination, gives 0

    def errors(self, values: Tensor, center: Tensor) -> Tensor:
        returns = self.trace.returns
        rewards = self.rewards - center if returns.long_run else self.rewards
        next_values = self._following(values)
        if self.trace.horizon == returns.time_limit:
            next_values = next_values * ~self.at_horizon
        return td_errors(rewards, values.take(self.steps.state), next_values, returns.gamma)

    def advantages(self, errors: Tensor) -> Tensor:
        return gae(errors, self.trace.decay, self.ratios, self.steps.last)

    def mean_return(self) -> Tensor:
        """The objective by whole episodes. A reward counts by the full ratios up to it, or in the long run its own."""
        returns, steps, ratios = self.trace.returns, self.steps, self.full_ratios
        if returns.long_run:  # a mean over steps, of which a truncated episode has fewer
            totals = trace_back(ratios * self.rewards, torch.ones_like(self.rewards), steps.last)[steps.time == 0]
            return returns.scale * (totals / (steps.time[steps.last] + 1)).sum() / self.episodes
        totals = ratios * trace_back(self.rewards, returns.gamma * ratios, steps.last)
        return (totals * (steps.time == 0)).sum() / self.episodes

    def tally(self, advantages: Tensor, value: Tensor, rollout: int | None = None) -> tuple[Tally, Tensor]:
        """The sums for each pair, and each step's weight γᵗ ρ_t in them."""
        trace, steps = self.trace, self.steps
        share = (trace.returns.scale / (rollout or trace.horizon) if trace.returns.long_run else 1.0) / self.episodes
        fades = (share * torch.from_numpy(trace.fades())).take(steps.time)
        weights = fades * self.ratios
        credit = sums_at(self.pairs, weights * advantages, self.shape.numel()).view(self.shape)
        visits = sums_at(self.pairs, fades, self.shape.numel()).view(self.shape)
        ends = self.at_horizon if rollout else steps.last
        cut = (ends & (steps.following >= 0)).sum(dtype=torch.float64) / self.episodes
        return Tally(credit, visits, value, torch.tensor(len(self.pairs)), cut), weights


def gae_trace(metric: Objective, horizon: int | None, trace_decay: float, discount_steps: bool) -> Trace:
    trace = Trace.of(metric, horizon, check_number("trace_decay", trace_decay, 0, 1), discount_steps)
    return trace._replace(decay=trace.returns.gamma * trace_decay)


class Critic(NamedTuple):
    """V [B, rows], with Q [B, rows, A] if that is the signal."""

    values: Array
    action_values: Array | None

    @staticmethod
    def of(critic: ArrayLike | None, action_critic: ArrayLike | None, pi: Tensor, trace: Trace) -> "Critic":
        rows = trace.tables * pi.shape[-2]
        n_actions = pi.shape[-1]
        if critic is not None and action_critic is None:
            return Critic(_whole("critic", critic, pi.shape[:-1]).reshape(-1, rows), None)
        if critic is not None or action_critic is None:
            raise InputError("give either critic, V [..., S], or action_critic, Q [..., S, A].")
        unused = as_tensor(action_critic).detach().cpu()
        if unused.shape[-2:] == pi.shape[-2:]:  # an action that is not allowed has the value −∞
            action_critic = torch.where(unused.isneginf() & (pi.detach().cpu() == 0), 0, unused)
        q = _whole("action_critic", action_critic, pi.shape, 2).reshape(-1, rows, n_actions)
        return Critic(np.zeros(q.shape[:2]), q)


def _whole(name: str, values: ArrayLike, shape: tuple[int, ...], axes: int = 1) -> Array:
    """It may lack the batch, but must have a number for each state, or pair."""
    numbers = broadcast(name, values, shape)
    if tuple(np.shape(values)[-axes:]) != tuple(shape[-axes:]):
        raise InputError(f"{name} must have shape {list(shape)}, not {list(np.shape(values))}.")
    return numbers


@not_compiled
def actor_critic(
    mdp: TabularMDP,
    pi: Float[Tensor, "*batch S A"],
    metric: Objective,
    *,
    critic: ArrayLike | None = None,
    action_critic: ArrayLike | None = None,
    episodes: int,
    horizon: int | None = None,
    trace_decay: float = GAE_DECAY,
    behavior: Acting = None,
    max_ratio: float | None = None,
    center: ArrayLike = 0.0,
    discount_steps: bool = True,
    generator: Generators = None,
) -> Float[Tensor, "*batch"]:
    """Estimate the gradient of an objective from a given critic, by generalised advantage estimation (GAE).

    Args:
        mdp: The environment's model, from `make_mdp`.
        pi: The action probabilities, [..., S, A].
        metric: The objective.
        critic: Estimates of the state values, [..., S].
        action_critic: Estimates of the action values, [..., S, A], in place of `critic`.
        episodes: How many to sample.
        horizon: The most steps in an episode. By default it is where γᵗ falls to 1e-8, or 1,000 for the average
            reward.
        trace_decay: GAE's λ. At 0 this is one-step actor-critic, and at 1 it is REINFORCE with the critic as its
            baseline.
        behavior: The policy that acts, if it is not `pi`: probabilities [..., S, A], "uniform", or a function of `pi`.
            Importance ratios correct for its actions, but not for the states that it visits.
        max_ratio: V-trace's cap on each importance ratio, usually 1. It lowers the variance, and adds bias.
        center: For the average reward, an earlier estimate of it, which is subtracted from each reward.
        discount_steps: False leaves out the factor γᵗ on step t, as many implementations do. That is biased.
        generator: The source of randomness, or a list with one for each policy of a batch.

    Returns:
        The sampled value of the objective, [...]. Its gradient by `pi` is the estimate.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> pg.actor_critic(mdp, policy(), pg.AverageValue(0.5), critic=[1.25, 1.75], episodes=100_000).backward()
        >>> policy.logits.grad.round(decimals=1).tolist()
        [[0.2, -0.2], [0.6, -0.6]]
    """
    pi = as_policy(mdp, pi)
    trace = gae_trace(metric, horizon, trace_decay, discount_steps)
    returns = trace.returns
    batch = returns.batch(pi)
    policies = trace.policies(mdp, pi)
    acting, ratios = map(trace.rows, with_ratios(behavior, mdp, pi, max_ratio))
    values, action_values = Critic.of(critic, action_critic, pi, trace)
    centers = constant("center", center if returns.long_run else 0.0, batch).ravel()
    bonuses = trace.bonuses(mdp, policies)
    task, start = trace.task(mdp, batch)
    episodes = check_count("episodes", episodes)
    seeds = draw_seeds(generator, len(policies))
    has_ratios = behavior is not None or max_ratio is not None
    if not has_ratios and action_values is None and not returns.long_run and not returns.time_limit:
        # A TD error then depends on its outcome alone, so REINFORCE's faster sampler can add them up as it plays.
        credits = []
        for bonus, own in zip(bonuses.numpy(), values, strict=True):
            paid = task.table.reward + bonus[task.state]
            errors = td_errors(paid, own[task.state], np.append(own, 0)[task.head], returns.gamma)
            credits.append(Credit(task.pair, paid, errors, trace.fades(), returns.gamma, trace.decay, 0.0, np.zeros(0)))
        walks = prepare_walks(task, acting.numpy(), start, episodes, trace.horizon, seeds)
        tally = sum_up(walks, credits, episodes, policies.shape[1:], trace.weight)
    else:
        report(Request(task, acting.numpy(), start, episodes, trace.horizon))
        tally = Tally.zeros(policies)
        for member in range(len(policies)):
            rules = rules_of(task, start[member % len(start)], trace.horizon)
            for steps in play_episodes(rules, acting[member], seeds[member, None], episodes):
                seen = Experience(steps, episodes, trace, bonuses[member], ratios[member], max_ratio)
                if action_values is None:
                    advantages = seen.advantages(seen.errors(torch.tensor(values[member]), centers[member]))
                else:
                    advantages = torch.tensor(action_values[member]).take(seen.pairs)
                tally.add(member, seen.tally(advantages, seen.mean_return())[0])
    return trace.surrogate(mdp, pi, policies, tally, score_gradient(policies, tally.returns))

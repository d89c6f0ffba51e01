"""The exact mean and variance of REINFORCE and of actor-critic, with no sampling.

Each is a `Trace`. Its mean is that of REINFORCE for the mean signal, with visits counted under the behaviour policy,
and actions under ν = μρ. That is π with full ratios, and min(π, max_ratio · μ) with capped ones. `variance.py` has the
second moment.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch._runtime.autograd import refusing
from pgtorch._runtime.compiled import Array
from pgtorch.analysis.scores import scores_of
from pgtorch.analysis.variance import Process, Recursion
from pgtorch.errors import InputError
from pgtorch.estimators.actor_critic import GAE_DECAY, Critic, gae_trace, td_errors
from pgtorch.estimators.behavior import Acting, capped, corrected, unmoved, with_ratios
from pgtorch.estimators.reinforce import TRACE_DECAY
from pgtorch.estimators.trace import Trace, broadcast
from pgtorch.model.checks import in_form_of
from pgtorch.model.entropy import entropy_bonus, entropy_slope
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import norm
from pgtorch.objectives.metrics import AverageValue
from pgtorch.objectives.protocol import Objective, advantages
from pgtorch.objectives.values import chain_of, discounted_occupancy, policy_transitions, stationary_distribution

MAX_STATES = 1000
_NO_DERIVATIVE = "exact moments have no derivatives, but one of their arguments requires grad. Detach it."


class _Final(Tensor):
    """A result that may be read and plotted like plain numbers, but that raises if it is differentiated."""

    @staticmethod
    def of(value: Tensor, sources: Sequence[object]) -> Tensor:
        result = refusing(value, sources, _NO_DERIVATIVE)
        return result.as_subclass(_Final) if result.requires_grad else result

    def numpy(self, *, force: bool = False) -> Array:
        return self.as_subclass(Tensor).detach().numpy(force=force)

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor).detach(), spec)


class Moments:
    """The `mean` of one trajectory's estimate, and its `total_variance`.

    They are by tabular logits [S, A] or, for a policy module, by its parameters, shaped like a record's `gradient`.
    """

    method = "closed form"

    def __init__(self, mean: Tensor, variance: Callable[[], float], sources: Sequence[object] = ()) -> None:
        self.mean, self._variance, self._sources = _Final.of(mean, sources), variance, sources

    @cached_property
    def total_variance(self) -> Tensor:
        """E‖ĝ − Eĝ‖². Asking for it raises if it is infinite, or would take minutes."""
        return _Final.of(self.mean.detach().new_tensor(self._variance()), self._sources)

    def averaged(self, count: int) -> "Moments":
        """Those of the mean of `count` independent estimates."""
        return Moments(self.mean.detach().as_subclass(Tensor), lambda: self._variance() / count, self._sources)

    def __repr__(self) -> str:
        try:
            variance = f"{self.total_variance.item():.6g}"
        except InputError as error:
            variance = f"not known, as {str(error).rstrip('.')}"
        size = norm(self.mean.numpy(force=True))
        return f"Moments(mean of shape {list(self.mean.shape)} and norm {size:.6g}, total_variance {variance})"


def check_size(n_states: int) -> None:
    if n_states > MAX_STATES:
        raise InputError(
            f"exact moments take up to {MAX_STATES:,} states, counted at each step of a timed policy, not {n_states:,}."
        )


def reinforce_moments(
    mdp: TabularMDP,
    pi: Tensor | nn.Module,
    metric: Objective,
    *,
    horizon: float | None = None,
    baseline: Any = None,
    trace_decay: float = TRACE_DECAY,
    center: float = 0.0,
    discount_steps: bool = True,
) -> Moments:
    """The exact mean and variance of the gradient that `reinforce` estimates from one episode.

    With n episodes the mean is the same, and the variance is divided by n.

    Args:
        mdp: The environment's model, of up to 1,000 states.
        pi: One policy, as probabilities [S, A] or as a module.
        metric: The objective.
        horizon: As for `reinforce`, or `math.inf` for episodes that are never truncated.
        baseline: As for `reinforce`.
        trace_decay: As for `reinforce`.
        center: As for `reinforce`.
        discount_steps: As for `reinforce`.

    Returns:
        An object with the `.mean` of the estimate, and its `.total_variance` E‖ĝ − Eĝ‖². They are by the logits of a
        table, [S, A], or by a module's parameters, flattened and joined if it has several.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> pg.reinforce_moments(mdp, pi, pg.AverageValue(0))
        Moments(mean of shape [2, 2] and norm 0.395285, total_variance 0.46875)
    """
    trace = Trace.of(metric, _steps(horizon), trace_decay, discount_steps)
    case = _Case(mdp, pi, trace, horizon, center)
    nothing = np.zeros(len(case.pi))
    by_state = nothing if baseline is None else broadcast("baseline", baseline, case.given.shape[:-1]).ravel()
    return case.moments(Critic(nothing[None], None), by_state, [pi, baseline, center, *trace.returns.asking(mdp)])


def actor_critic_moments(
    mdp: TabularMDP,
    pi: Tensor | nn.Module,
    metric: Objective,
    *,
    critic: Any = None,
    action_critic: Any = None,
    horizon: float | None = None,
    trace_decay: float = GAE_DECAY,
    behavior: Acting = None,
    max_ratio: float | None = None,
    center: float = 0.0,
    discount_steps: bool = True,
) -> Moments:
    """The exact mean and variance of the gradient that `actor_critic` estimates from one episode.

    Args:
        mdp: The environment's model, of up to 1,000 states.
        pi: One policy, as probabilities [S, A] or as a module.
        metric: The objective.
        critic: Estimates of the state values, [S].
        action_critic: Estimates of the action values, [S, A], in place of `critic`.
        horizon: As for `actor_critic`, or `math.inf` for episodes that are never truncated.
        trace_decay: GAE's λ.
        behavior: As for `actor_critic`. A function with a state, such as a `Behavior`, is not moved on.
        max_ratio: As for `actor_critic`.
        center: As for `actor_critic`.
        discount_steps: As for `actor_critic`.

    Returns:
        An object with the `.mean` of the estimate, and its `.total_variance` E‖ĝ − Eĝ‖². They are by the logits of a
        table, [S, A], or by a module's parameters, flattened and joined if it has several.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> moments = pg.actor_critic_moments(mdp, pi, pg.AverageValue(0.5), critic=[0, 0], trace_decay=0)
        >>> moments.mean.round(decimals=6).tolist()
        [[0.25, -0.25], [0.5, -0.5]]
    """
    trace = gae_trace(metric, _steps(horizon), trace_decay, discount_steps)
    trace = trace if action_critic is None else trace._replace(decay=0.0)
    case = _Case(mdp, pi, trace, horizon, center, behavior, max_ratio)
    sources = [pi, critic, action_critic, behavior, center, *trace.returns.asking(mdp)]
    return case.moments(Critic.of(critic, action_critic, case.given, trace), np.zeros(len(case.pi)), sources)


def _steps(horizon: Any) -> Any:
    return None if horizon == math.inf else horizon


class _Case:
    """One policy `pi` [rows, A], sampled by `acting` in the `task` whose states are those rows."""

    def __init__(
        self, mdp: TabularMDP, policy: Any, trace: Trace, horizon: float | None, center: float,
        behavior: Acting = None, max_ratio: float | None = None,
    ) -> None:  # fmt: skip
        returns = trace.returns
        self.scores = scores_of(mdp, policy, returns.timed)
        check_size(mdp.n_states * trace.tables)
        mdp, table, self.given = mdp.snapshot(), self.scores.table, self.scores.given
        returns.penalty.check(mdp, table)
        self.trace = trace
        self.pi = trace.rows(table)[0]
        self.horizon = math.inf if horizon == math.inf and not returns.time_limit else trace.horizon
        task, (self.start,) = trace.task(mdp, returns.batch(table))
        self.task = task.snapshot()
        behavior = unmoved(behavior, mdp, self.given)
        (acting,), (ratios,) = map(trace.rows, with_ratios(behavior, mdp, table, max_ratio))
        self.acting, self.ratios = acting.numpy(), capped(ratios, max_ratio).numpy()
        #: ν / π, the share of each action's probability that the ratios keep.
        self.kept = (corrected(self.pi, acting, max_ratio) / self.pi).where(self.pi > 0, 1).numpy()
        self.mdp = mdp
        self.center = float(broadcast("center", center, ())) if returns.long_run else 0.0

    def moments(self, critic: Critic, baseline: Array, sources: Sequence[object]) -> Moments:
        process = self._process(critic, baseline)
        recursion, weight = Recursion(process, self.scores), self.trace.weight

        def variance() -> float:
            if self.horizon == math.inf and self.trace.returns.long_run:
                raise InputError(
                    "in the long run the variance has a closed form at each horizon, and tends to 0. Give one."
                )
            return weight**2 * recursion.moments(self.horizon)[1]

        if np.array_equal(process.signal, process.last_signal):
            signals = recursion.worth(process.signal)
            visits, worth = self._endless(recursion, signals) if self.horizon == math.inf else self._cut(signals)
            mean = self.scores.gradient(worth + visits[:, None] * process.direct)
        else:
            flat, _ = recursion.moments(self.horizon)
            mean = torch.from_numpy(weight * self.scores.by_parameters(flat)).reshape(self.scores.shape)
        return Moments(in_form_of(self.given, mean).detach(), variance, sources)

    def _process(self, critic: Critic, baseline: Array) -> Process:
        task, trace = self.task, self.trace
        # A restart's signal depends on where it leads, and here each is an outcome of its own.
        state, action, probability, following, reward, ends, *_ = (column.numpy() for column in task.outcomes)
        pair, head = state * task.n_actions + action, np.where(ends, task.n_states, following)
        probability = probability / np.bincount(pair, probability)[pair]
        (values,) = critic.values
        bonus = entropy_bonus(self.mdp, trace.returns.entropy, self.pi).numpy()
        if critic.action_values is None:
            paid = reward + bonus[state] - self.center
            final = np.resize(trace.final_values(self.mdp.n_states), len(values))  # zeros, if there are none
            after = values, final if trace.horizon == trace.returns.time_limit else values
            signal, last = (td_errors(paid, values[state], np.append(v, 0.0)[head], trace.returns.gamma) for v in after)
        else:
            signal = last = critic.action_values.ravel()[pair]
        chance = self.acting.ravel()[pair] * probability
        share = self.kept.ravel()[pair] * probability
        direct = entropy_slope(self.mdp, trace.returns.entropy, self.pi).numpy()
        outcomes = state, pair, head, chance, share, self.ratios.ravel()[pair], signal, last, baseline[state]
        return Process(*outcomes, self.start, direct, trace.decay, trace.fade)

    def _endless(self, recursion: Recursion, signals: Array) -> tuple[Array, Array]:
        """N(s) = Σ_t ωᵗ Pr(S_t = s), and that times the advantages of the signals, discounted by c."""
        trace = self.trace
        acting = torch.from_numpy(self.acting)
        task, is_capped = self.task, (self.kept < 1).any()
        if trace.returns.long_run:
            if trace.decay == 1:
                raise InputError("trace_decay=1 has no limit at horizon=math.inf: its returns never end.")
            visits = trace.returns.scale * stationary_distribution(task, acting)
        elif trace.fade < 1:
            visits = discounted_occupancy(task, acting, trace.fade, self.start)
        elif trace.decay == 1 and not is_capped and np.array_equal(self.acting, self.pi):
            # This raises unless the total is defined. Then states that are visited for ever have no advantage.
            AverageValue(1, self.start)(task.paying(signals.ravel()[task.pair]), self.pi)
            start = torch.tensor(np.r_[self.start, 0.0])[None]
            visits = chain_of(task, acting, 1.0).system.visits(start).plain()[0, :-1]
        else:
            try:
                visits = discounted_occupancy(task, acting, 1.0, self.start)
            except InputError:
                raise InputError(
                    "without γᵗ, horizon=math.inf needs a policy that terminates, or it diverges."
                ) from None
        if is_capped:  # then a baseline does not cancel, and advantages will not do
            return visits.numpy(), visits.numpy()[:, None] * recursion.endless_worth()
        later = advantages(task.paying(signals.ravel()[task.pair]), self.pi, AverageValue(trace.decay, self.start))
        return visits.numpy(), (visits[:, None] * later).numpy()

    def _cut(self, signals: Array) -> tuple[Array, Array]:
        """N(s) = Σ_{t<H} ωᵗ Pr(S_t = s), and the expected sums of signals after each pair, added with those weights.

        Those need M(s, x) = Σ_{t+k<H−1} ωᵗ Pr(S_t = s) ((cP)ᵏ δ)(x), since a later step has less time left. With
        F = ωP_μᵀ and B = cP_νᵀ, the sum T_n = Σ_{t+k<n} Fᵗ d₀ δᵀ Bᵏ doubles: T_2n = Fⁿ T_n + T_n Bⁿ + (Σ_{t<n} Fᵗ d₀)
        (Σ_{k<n} δᵀ Bᵏ). So a horizon costs its logarithm.
        """
        trace, task, start = self.trace, self.task, self.start
        forward = trace.fade * policy_transitions(task, torch.from_numpy(self.acting)).numpy().T
        nu = self.pi.numpy() * self.kept
        mass = nu.sum(-1, keepdims=True)
        in_proportion = np.divide(nu, mass, out=self.acting.copy(), where=mass > 0)
        backward = trace.decay * (mass * policy_transitions(task, torch.from_numpy(in_proportion)).numpy()).T
        paid = (self.pi.numpy() * signals).sum(-1)
        ahead = behind = np.eye(len(start))  # Fⁿ and Bⁿ
        visits, values, both = np.zeros_like(start), np.zeros_like(start), np.zeros_like(forward)
        for bit in f"{trace.horizon - 1:b}":
            both = ahead @ both + both @ behind + visits[:, None] * values
            visits = visits + ahead @ visits
            values = values + values @ behind
            ahead = ahead @ ahead
            behind = behind @ behind
            if bit == "1":
                visits = start + forward @ visits
                values = paid + values @ backward
                both = start[:, None] * values + forward @ both
                ahead = forward @ ahead
                behind = backward @ behind
        visits = start + forward @ visits
        later = np.column_stack([both, task.restarts * (both @ task.table.initial)])[task.state, task.head]
        worth = visits[:, None] * signals + trace.decay * self.kept * task.expected(later)
        return trace.weight * visits, trace.weight * worth

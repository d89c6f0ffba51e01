"""What the score-function estimators share. With ψ_t = ∇log π(A_t|S_t), each gives for one trajectory

    ĝ = weight · Σ_{t<H} ωᵗ ψ_t (G_t − b(S_t)),    where    G_t = δ_t + c G_{t+1}.

They differ in the signal δ, its decay c and the fade ω. As ψ_t depends on the pair (S_t, A_t) alone, the sampler
need only add up ωᵗ G_t and ωᵗ for each pair. `credit_return` in `sampling/walks.py` does that, and `surrogate` turns
the sums into a gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import check_not_vmapped, float64, scaled_by, transformed, unwrapped_apply
from pgtorch._runtime.compiled import Array
from pgtorch.arrays import as_numbers, plain_array
from pgtorch.checks import in_form_of, plain_policies
from pgtorch.entropy import entropy_bonus, entropy_slope
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.protocol import Objective, Returns, returns_of
from pgtorch.sampling.sums import Tally, sum_up
from pgtorch.sampling.trajectories import MAX_HORIZON, Generators, prepare_walks
from pgtorch.sampling.unrolled import unrolled
from pgtorch.sampling.walks import Credit
from pgtorch.solver.graph import reaches_several_classes
from pgtorch.weights import fixed_weights

_NEGLIGIBLE, _LONGEST_DEFAULT, _LONG_RUN_STEPS = 1e-8, 100_000, 1000


def default_horizon(metric: Objective) -> int:
    """The steps until γᵗ ≤ 1e-8, and at most 100,000. In the long run 1,000, and within a time limit all."""
    returns = returns_of(metric)
    if returns.time_limit:
        return returns.time_limit
    if returns.long_run:
        return _LONG_RUN_STEPS
    if returns.gamma in (0, 1):
        return _LONGEST_DEFAULT if returns.gamma else 1
    return min(math.ceil(math.log(_NEGLIGIBLE) / math.log(returns.gamma)), _LONGEST_DEFAULT)


class Trace(NamedTuple):
    """The coefficients of one estimator, for the objective that `returns` describes."""

    returns: Returns
    horizon: int
    weight: float
    fade: float  # ω
    decay: float  # c

    @staticmethod
    def of(metric: Objective, horizon: int | None, trace_decay: float, discount_steps: bool) -> "Trace":
        returns, trace_decay = returns_of(metric), check_number("trace_decay", trace_decay, 0, 1)
        steps = default_horizon(metric) if horizon is None else check_count("horizon", horizon, 1, MAX_HORIZON)
        if not returns.long_run:
            steps = min(steps, returns.time_limit or steps)
            return Trace(returns, steps, 1.0, returns.gamma if discount_steps else 1.0, returns.gamma)
        if not discount_steps:
            raise InputError("discount_steps=False needs fixed weights: in the long run there is no γᵗ to drop.")
        return Trace(returns, steps, returns.scale / steps, 1.0, trace_decay)

    def fades(self) -> Array:
        """ωᵗ for each step."""
        factors = np.full(self.horizon, self.fade)
        factors[0] = 1
        return factors.cumprod()

    def bonuses(self, mdp: Any, policies: Tensor) -> Array:
        """What the entropy adds to each state's reward, [B, S]."""
        entropy = self.returns.entropy
        return entropy_bonus(mdp, entropy, policies).numpy() if entropy else np.zeros(policies.shape[:-1])

    def rows(self, by_pair: Tensor) -> Tensor:
        """A policy's tables as one, [B, S, A] or for a timed policy [B, T·S, A]."""
        return by_pair.reshape(-1, by_pair.shape[-2] * self.tables, by_pair.shape[-1])

    @property
    def tables(self) -> int:
        return self.returns.time_limit or 1 if self.returns.timed else 1

    def final_values(self, n_states: int) -> Array:
        """For each row, or none if they are not reached."""
        if self.returns.final_values is None or self.horizon != self.returns.time_limit:
            return np.zeros(0)
        return np.tile(broadcast("final_values", self.returns.final_values, (n_states,)), self.tables)

    def task(self, mdp: TabularMDP, batch: tuple[int, ...]) -> tuple[TabularMDP, Array]:
        """The MDP whose states are the rows, and where its trajectories start, [1 or B, rows]."""
        start = plain_array(fixed_weights(mdp, self.returns.weights, batch))
        if not self.returns.timed:
            return self.returns.task(mdp), start
        return unrolled(mdp, self.tables), np.pad(start, ((0, 0), (0, (self.tables - 1) * mdp.n_states)))

    def policies(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """The checked `rows` of policies that are to be sampled."""
        returns, policies = self.returns, plain_policies(mdp, pi)
        returns.batch(pi)
        if transformed(pi):
            raise InputError("a sampled gradient has no forward mode. Use `backward` or `torch.autograd.grad`.")
        if returns.long_run and reaches_several_classes(mdp):
            raise InputError(
                "several closed classes can be reached, and sampling for the long run would miss the gradient of "
                "the choice between them. Use the exact gradient, or an average value with fixed weights."
            )
        return self.rows(policies)

    def sample(self, mdp: TabularMDP, pi: Tensor, episodes: int, center: Any, generator: Generators) -> Tally:
        """The sums over `episodes` trajectories of each policy, with δ = the reward less `center`."""
        returns, batch, policies = self.returns, self.returns.batch(pi), self.policies(mdp, pi)
        centers = broadcast("center", center, batch).ravel() if returns.long_run else np.zeros(len(policies))
        (task, start), fades, final = self.task(mdp, batch), self.fades(), self.final_values(mdp.n_states)
        credits = []
        for bonus, own in zip(self.bonuses(mdp, policies), centers, strict=True):
            paid = task.table.reward + bonus[task.state] if returns.entropy else task.table.reward
            credits.append(Credit(task.pair, paid, fades, returns.gamma, self.decay, own, final))
        walks = prepare_walks(
            task, policies.numpy(), start, check_count("episodes", episodes) * self.horizon, generator
        )
        return sum_up(walks, credits, episodes, policies.shape[1:], self.weight)

    def check_cuts(self, cut: Array) -> None:
        """Refuse an estimate if the cap on the default horizon left out a part of the return that still counts."""
        endless = not self.returns.long_run and not self.returns.time_limit
        if endless and cut.max(initial=0) * self.returns.gamma**self.horizon > 100 * _NEGLIGIBLE:
            raise InputError(
                f"episodes were cut at the default horizon of {self.horizon:,} steps while their rewards still "
                "counted, so the estimate would be biased. Choose a `horizon` yourself, or use a smaller gamma."
            )

    def surrogate(
        self, mdp: Any, pi: Tensor, tally: Tally, baseline: Any = None, ratios: Array | float = 1.0
    ) -> Tensor:
        """A tensor whose value is the estimate of the metric, and whose gradient by `pi` is the mean of ĝ.

        Off-policy, each pair's ψ is weighted by its entry of `ratios`.
        """
        policies = float64(pi.detach()).cpu().reshape(tally.visits.shape)
        credit, table = tally.returns, policies.numpy()
        if baseline is not None:
            by_state = broadcast("baseline", baseline, pi.shape[:-1]).reshape(-1, table.shape[1], 1)
            credit = credit - by_state * tally.visits
        gradient = ratios * credit / np.where(table > 0, table, 1)  # ∇log π = ∇π / π
        if self.returns.entropy:  # the bonus also depends on π directly
            gradient += tally.visits.sum(-1, keepdims=True) * entropy_slope(mdp, self.returns.entropy, policies).numpy()
        gradient -= (table * gradient).sum(-1, keepdims=True)
        return _with_gradient(pi, tally.value.reshape(self.returns.batch(pi)), gradient.reshape(pi.shape))


def broadcast(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Finite numbers, with no derivative, broadcast to `shape`."""
    array = np.asarray(as_numbers(name, values.detach() if isinstance(values, Tensor) else values))
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite.")
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(f"{name} must have shape {list(shape)}, not {list(array.shape)}.") from None


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, value: Array, gradient: Array) -> Tensor:
        ctx.save_for_backward(pi)
        ctx.gradient = gradient
        return in_form_of(pi, value)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        if not torch.is_grad_enabled():
            return scaled_by(outer, ctx.gradient), None, None
        check_not_vmapped()
        (pi,) = ctx.saved_tensors
        gradient = _NoDerivative.apply(pi, in_form_of(pi, ctx.gradient))
        return outer[(..., *[None] * (gradient.ndim - outer.ndim))] * gradient, None, None


_with_gradient = unwrapped_apply(_WithGradient)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise InputError("sampling estimates the first derivative only. Use the exact metric for second ones.")

"""REINFORCE: the policy gradient from sampled returns. It never uses the solver.

With ψ_t = ∇log π(A_t|S_t), one trajectory of H steps gives

    fixed weights   Σ_t γᵗ ψ_t (Σ_{k≥t} γ^{k−t} R_{k+1} − b(S_t)),               S₀ ~ weights
    the long run    (1/H) Σ_t ψ_t (Σ_{k≥t} β^{k−t} (R_{k+1} − c) − b(S_t)),      through restarts
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pgtorch._runtime.autograd import check_not_vmapped, float64, transformed
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.threads import spread
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP, as_numbers
from pgtorch.metrics import AverageValue, Metric, discount_of, long_run_scale
from pgtorch.objectives.chain import plain_policies
from pgtorch.objectives.fused import reaches_several_classes
from pgtorch.sampling.trajectories import (
    MAX_HORIZON,
    STEP_WORK,
    Generators,
    episodes_at_once,
    lane_space,
    prepare_walks,
)
from pgtorch.sampling.walks import Credit, tally_episodes
from pgtorch.values import fixed_weights

TRACE_DECAY = 0.97
_NEGLIGIBLE, _LONGEST_DEFAULT, _LONG_RUN_STEPS = 1e-8, 100_000, 1000
_MAX_CHUNKS = 16


def default_horizon(metric: Metric) -> int:
    """The steps until γᵗ ≤ 1e-8, and at most 100,000. For a metric of the long run, 1,000."""
    gamma = discount_of(metric)
    if gamma is None:
        return _LONG_RUN_STEPS
    if gamma in (0, 1):
        return _LONGEST_DEFAULT if gamma else 1
    return min(math.ceil(math.log(_NEGLIGIBLE) / math.log(gamma)), _LONGEST_DEFAULT)


class Scheme(NamedTuple):
    """One of the estimators above: step t counts `weight` · `fade`ᵗ, and returns decay by `decay`."""

    long_run: bool
    horizon: int
    weight: float
    fade: float
    decay: float

    @staticmethod
    def of(metric: Metric, horizon: int | None, trace_decay: float, discount_steps: bool) -> "Scheme":
        gamma, beta = discount_of(metric), check_number("trace_decay", trace_decay, 0, 1)
        steps = default_horizon(metric) if horizon is None else check_count("horizon", horizon, 1, MAX_HORIZON)
        if gamma is not None:
            return Scheme(False, steps, 1.0, gamma if discount_steps else 1.0, gamma)
        if not discount_steps:
            raise InputError("discount_steps=False needs fixed weights: in the long run there is no γᵗ to drop.")
        return Scheme(True, steps, long_run_scale(metric) / steps, 1.0, beta)

    def rule(self) -> tuple[Array, float, float]:
        """The `fades`, `discount` and `decay` of a `Credit`."""
        fades = np.full(self.horizon, self.fade)
        fades[0] = 1
        return np.cumprod(fades), 1.0 if self.long_run else self.decay, self.decay


class Tally(NamedTuple):
    """Means over the sampled trajectories of each policy in a batch. Their size does not depend on how many."""

    returns: Array  # [B, S, A]: the weighted sum of the returns that followed each pair
    visits: Array  # [B, S, A]: the sum of those weights
    value: Array  # [B]: the estimate of the metric
    steps: Array  # [B]: environment steps in all
    cut: Array  # [B]: the share of trajectories that did not terminate


def log_or_zero(pi: Array) -> Array:
    logs: Array = np.log(np.where(pi > 0, pi, 1))
    return logs


def tally(
    mdp: TabularMDP, pi: Tensor, metric: Metric, scheme: Scheme, episodes: int, center: Any, generator: Generators
) -> Tally:
    """Sample `episodes` trajectories for each policy, and keep only their sums."""
    batch, episodes = plain_policies(mdp, pi).numpy(), check_count("episodes", episodes)
    if transformed(pi):
        raise InputError("REINFORCE has no forward-mode derivative. Use `backward` or `torch.autograd.grad`.")
    centers = spread_over("center", center if scheme.long_run else 0.0, pi.shape[:-2]).ravel()
    weights = metric.weights if isinstance(metric, AverageValue) and not scheme.long_run else "initial"
    if scheme.long_run:
        mdp = mdp.continuing()
        if reaches_several_classes(mdp):
            warnings.warn(
                "several closed classes can be reached, and REINFORCE for the long run misses the gradient of "
                "the choice between them. The exact gradient includes it.",
                stacklevel=3,
            )
    walks = prepare_walks(mdp, batch, fixed_weights(mdp, weights, pi.shape[:-2]), generator)
    rewards = [mdp.table.reward] * len(batch)
    if metric.entropy:
        bonuses = -metric.entropy * (batch * log_or_zero(batch)).sum(-1)
        rewards = [reward + bonus[mdp.state] for reward, bonus in zip(rewards, bonuses, strict=True)]
    # Each chunk has sums of its own. Their number depends on the job alone, so threads cannot change the rounding.
    pairs = mdp.n_states * mdp.n_actions
    chunks = max(1, min(_MAX_CHUNKS, episodes // 32, episodes * scheme.horizon // (4 * pairs + 50_000)))
    sums, totals = np.zeros((len(batch), chunks, pairs, 2)), np.zeros((len(batch), chunks, 3))
    rule = scheme.rule()

    stride = episodes_at_once(scheme.horizon)

    def task(first: int, stop: int) -> Iterator[None]:
        space = lane_space(scheme.horizon)
        for member, chunk in (divmod(item, chunks) for item in range(first, stop)):
            credit = Credit(mdp.pair, rewards[member], *rule, centers[member])
            end = episodes * (chunk + 1) // chunks
            for episode in range(episodes * chunk // chunks, end, stride):
                span = episode, min(episode + stride, end)
                totals[member, chunk] += tally_episodes(walks[member], credit, *span, *space, sums[member, chunk])
                yield

    spread(task, len(batch) * chunks, STEP_WORK * scheme.horizon * episodes / chunks)
    return averaged(scheme, episodes, sums.sum(1).reshape(*batch.shape, 2), *totals.sum(1).T)


def averaged(scheme: Scheme, episodes: int, sums: Array, rewards: Array, steps: Array, cut: Array) -> Tally:
    """The tally of sums over `episodes` trajectories."""
    share = scheme.weight / episodes
    return Tally(share * sums[..., 0], share * sums[..., 1], share * rewards, steps.astype(np.int64), cut / episodes)


def warn_of_cuts(scheme: Scheme, counted: Tally) -> None:
    """Say so if the cap on the default horizon left a part of the return out that is not negligible."""
    if not scheme.long_run and counted.cut.max(initial=0) * scheme.decay**scheme.horizon > 100 * _NEGLIGIBLE:
        warnings.warn(
            f"episodes were cut at the default horizon of {scheme.horizon:,} steps while their rewards still "
            "counted, so the estimate is biased. Pass a longer `horizon`, or use a smaller gamma.",
            stacklevel=3,
        )


def spread_over(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Finite numbers, with no derivative, broadcast to `shape`."""
    array = np.asarray(as_numbers(name, values.detach() if isinstance(values, Tensor) else values))
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite.")
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(f"{name} must have shape {list(shape)}, not {list(array.shape)}.") from None


def surrogate(pi: Tensor, counted: Tally, baseline: Any, entropy: float) -> Tensor:
    """A tensor whose value is the estimate of the metric, and whose gradient is the estimate of its gradient."""
    batch = float64(pi.detach()).numpy(force=True).reshape(counted.visits.shape)
    weights = counted.returns
    if baseline is not None:
        weights = (
            weights - spread_over("baseline", baseline, pi.shape[:-1]).reshape(*batch.shape[:2], 1) * counted.visits
        )
    gradient = weights / np.where(batch > 0, batch, 1)
    if entropy:  # the bonus also depends on π directly
        gradient -= entropy * counted.visits.sum(-1, keepdims=True) * log_or_zero(batch)
    gradient -= (batch * gradient).sum(-1, keepdims=True)
    estimate: Tensor = _WithGradient.apply(pi, counted.value, gradient)
    return estimate


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, value: Array, gradient: Array) -> Tensor:
        ctx.save_for_backward(pi)
        ctx.gradient = torch.from_numpy(gradient.reshape(pi.shape)).to(pi.dtype).to(pi.device)
        return torch.tensor(value.reshape(pi.shape[:-2]), dtype=pi.dtype, device=pi.device)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        gradient = ctx.gradient
        if torch.is_grad_enabled():
            check_not_vmapped()
            gradient = _NoDerivative.apply(ctx.saved_tensors[0], gradient)
        return outer[..., None, None] * gradient, None, None


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise InputError("REINFORCE estimates the first derivative only. Use the exact metric for second ones.")


def reinforce(
    mdp: TabularMDP,
    pi: Float[Tensor, "*batch S A"],
    metric: Metric,
    *,
    episodes: int,
    horizon: int | None = None,
    baseline: Any = None,
    trace_decay: float = TRACE_DECAY,
    center: Any = 0.0,
    discount_steps: bool = True,
    generator: Generators = None,
) -> Float[Tensor, "*batch"]:
    """The Monte Carlo estimate of `metric`, whose gradient with respect to `pi` is the REINFORCE estimate.

    With fixed weights the only bias is from `horizon`, which is negligible by default. In the long run an
    episode is one trajectory of `horizon` steps, `trace_decay` is β, `center` is c (an earlier estimate of r̄),
    and there is bias from both β and the horizon. `baseline` [..., S] adds none, if it comes from other samples.
    `discount_steps=False` drops γᵗ, as many implementations do; that is biased.
    """
    scheme = Scheme.of(metric, horizon, trace_decay, discount_steps)
    counted = tally(mdp, pi, metric, scheme, episodes, center, generator)
    if horizon is None:
        warn_of_cuts(scheme, counted)
    return surrogate(pi, counted, baseline, metric.entropy)

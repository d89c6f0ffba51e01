"""The two objectives: the average value v̄_π and the average reward r̄_π."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from pgtorch._runtime.autograd import transformed
from pgtorch.errors import InputError, check_number
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.chain import Chain, check_shape, checked
from pgtorch.objectives.fused import fused, reaches_several_classes
from pgtorch.values import Weights, check_weights, effective_horizon, fixed_weights, is_stationary, restore_batch


def _ordinary(mdp: TabularMDP, pi: Tensor) -> bool:
    """Whether the fused kernel may try. Its answer is the general one, to rounding."""
    check_shape(mdp, pi)
    return pi.is_cpu and not mdp.live and not transformed(pi)


@dataclass(frozen=True)
class AverageReward:
    """The average reward as a value, called as `metric(mdp, pi)`. `entropy` adds τ H(π(·|s)) to r_π(s)."""

    entropy: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "entropy", check_number("entropy", self.entropy, 0))

    def __call__(self, mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch"]:
        def general(pi: Tensor, _: Any = None) -> Tensor:
            chain = Chain(mdp, checked(mdp, pi), "long run", self.entropy)
            return restore_batch(pi, (chain.distribution() * chain.rewards()).sum(-1))

        if _ordinary(mdp, pi) and not reaches_several_classes(mdp):
            return fused(mdp.continuing(), pi, 1.0, self.entropy, None, general)
        return general(pi)


@dataclass(frozen=True)
class AverageValue:
    """The average value as a value, called as `metric(mdp, pi)`. `entropy` adds τ H(π(·|s)) to r_π(s)."""

    gamma: float
    weights: Weights = "initial"
    entropy: float = 0.0

    def __post_init__(self) -> None:
        vars(self).update(
            gamma=check_number("gamma", self.gamma, 0, 1), entropy=check_number("entropy", self.entropy, 0)
        )
        check_weights(self.weights)
        if is_stationary(self.weights):
            effective_horizon(self.gamma)

    def __call__(self, mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch"]:
        if is_stationary(self.weights):
            return AverageReward(self.entropy)(mdp, pi) * effective_horizon(self.gamma)
        ordinary = _ordinary(mdp, pi)
        weights = fixed_weights(mdp, self.weights, pi.shape[:-2])

        def general(pi: Tensor, members: Any = slice(None)) -> Tensor:
            chain = Chain(mdp, checked(mdp, pi), self.gamma, self.entropy)
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=chain.pi.device)
            return restore_batch(pi, chain.average_value(own.expand(len(chain.pi), -1)))

        if ordinary and self.gamma < 1 and not isinstance(weights, Tensor):
            return fused(mdp, pi, self.gamma, self.entropy, weights, general)
        return general(pi)


Metric: TypeAlias = AverageValue | AverageReward


def average_value(
    mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float, weights: Weights = "initial"
) -> Float[Tensor, "*batch"]:
    """v̄_π = Σ_s d(s) v_π(s), where `weights` gives d: "initial", "uniform", a state, or a distribution.

    With "stationary", both d = d_π and v_π are those of `mdp.continuing()`, v̄_π = r̄_π / (1 − γ), and the
    gradient includes the change in d_π. With γ = 1 it is the expected total reward.
    """
    return AverageValue(gamma, weights)(mdp, pi)


def average_reward(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch"]:
    """Long-run reward per step, r̄_π = Σ_s d_π(s) r_π(s).

    Episodes restart when they end. The gradient includes the change in d_π.
    """
    return AverageReward()(mdp, pi)


def discount_of(metric: Metric) -> float | None:
    """γ for a value with fixed weights, and None for a metric of the long run."""
    if isinstance(metric, AverageValue):
        return None if is_stationary(metric.weights) else metric.gamma
    if not isinstance(metric, AverageReward):
        raise InputError(f"metric must be AverageValue(gamma) or AverageReward(), not {metric!r}.")
    return None


def long_run_scale(metric: Metric) -> float:
    """The multiple of r̄_π that a metric of the long run is."""
    return effective_horizon(metric.gamma) if isinstance(metric, AverageValue) else 1.0

"""The public objectives. Each checks its arguments, and hands the work to its criterion in `objectives`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from jaxtyping import Float
from torch import Tensor, nn

from pgtorch._runtime.dynamo import not_compiled
from pgtorch.errors import InputError, check_count
from pgtorch.model.arrays import as_numbers
from pgtorch.model.checks import as_policy
from pgtorch.model.lists import OneOrMany
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.penalty import Penalty
from pgtorch.model.scalars import Scalar, check_scalar, plain
from pgtorch.model.weights import Weights, check_weights, is_stationary
from pgtorch.objectives.discounted import Discounted
from pgtorch.objectives.finite_horizon import TimeLimited
from pgtorch.objectives.long_run import LongRun
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.objectives.replayed import ADVANTAGES, GRADIENT, OCCUPANCY, replayed
from pgtorch.objectives.total import Total

MAX_TIME_LIMIT = 10_000_000
_SCALARS = {"gamma": 1, "entropy": math.inf, "kl": math.inf}  # the most that each may be
Part = TypeVar("Part", covariant=True)


class _Kept(cached_property[Part]):
    """A part of an objective. It is made afresh on each use only if the objective has a tensor that may be trained."""

    def __get__(self, metric: Any, owner: Any = None) -> Part:  # type: ignore[override]
        is_trained = any(isinstance(getattr(metric, name, None), Tensor) for name in _SCALARS)
        return self.func(metric) if is_trained else super().__get__(metric, owner)


class _Metric:
    """An objective with every method of the protocol."""

    entropy: Scalar
    kl: Scalar
    reference: Any

    def __post_init__(self) -> None:
        for name in _SCALARS:
            if hasattr(self, name) and not isinstance(number := self._scalar(name), Tensor):
                vars(self)[name] = number
        if isinstance(self.reference, nn.Module):
            raise InputError("reference must be probabilities [S, A]. For a module, pass `policy().detach()`.")
        vars(self).update(reference=None if self.reference is None else as_numbers("reference", self.reference))
        check_weights(getattr(self, "weights", None))
        _ = self._criterion  # which refuses what does not go together

    def _scalar(self, name: str) -> Scalar:
        return check_scalar(name, getattr(self, name), 0, _SCALARS[name])

    @property
    def _temperature(self) -> Scalar:
        return self._scalar("entropy") + self._scalar("kl")

    @_Kept
    def _penalty(self) -> Penalty:
        return Penalty(self._scalar("kl"), self.reference)

    @_Kept
    def _criterion(self) -> Discounted | LongRun | TimeLimited:
        raise NotImplementedError

    @not_compiled
    @replayed(GRADIENT)
    def __call__(self, mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch"]:
        return self._criterion(self._penalty.applied(mdp, pi), as_policy(mdp, pi))

    @not_compiled
    @replayed(ADVANTAGES)
    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        return self._criterion.advantages(self._penalty.applied(mdp, pi), as_policy(mdp, pi))

    @not_compiled
    @replayed(OCCUPANCY)
    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        return self._criterion.occupancy(self._penalty.applied(mdp, pi), as_policy(mdp, pi))

    @not_compiled
    @replayed(OCCUPANCY)
    def visits(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """Where the policy goes. That is the occupancy, unless there are closed classes."""
        return self._criterion.visits(mdp, as_policy(mdp, pi))

    def optimum(self, mdp: TabularMDP) -> Optimum:
        _Metric.returns(self).check_no_ties()
        return self._criterion.optimum(self._penalty.applied(mdp))

    def returns(self) -> Returns:
        trained = {name: value for name in _SCALARS if isinstance(value := getattr(self, name, None), Tensor)}
        return replace(self._criterion.returns(), penalty=Penalty(plain(self.kl), self.reference), trained=trained)


@dataclass(frozen=True)
class AverageReward(_Metric):
    """The objective r̄_π = Σ_s d_π(s) r_π(s), the reward per step in the long run.

    Call it as `metric(mdp, pi)`, with `pi` [..., S, A], for a differentiable tensor [...]. Episodes restart as they
    end.

    Args:
        entropy: The weight τ of a bonus on each step for the entropy of the policy in that state.
        kl: The weight β of a penalty on each step for the KL divergence of the policy from `reference` in that
            state.
        reference: Probabilities [S, A], copied unless they require grad. The default is uniform over allowed actions.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> round(pg.AverageReward()(mdp, pi).item(), 6)
        0.75
    """

    entropy: Scalar = 0.0
    kl: Scalar = 0.0
    reference: Any = None

    @_Kept
    def _criterion(self) -> LongRun:
        return LongRun(self._temperature)


@dataclass(frozen=True)
class AverageValue(_Metric):
    """The objective v̄_π = Σ_s d(s) v_π(s), the expected discounted return.

    Call it as `metric(mdp, pi)`, with `pi` [..., S, A], for a differentiable tensor [...].

    Args:
        gamma: The discount, from 0 to 1. With 1 the objective is the expected total reward of an episode.
        weights: The distribution d of the first state: "initial" (the environment's own), "uniform", "stationary", a
            state's index, or probabilities [S].
        entropy: The weight τ of a bonus on each step for the entropy of the policy in that state.
        kl: The weight β of a penalty on each step for the KL divergence of the policy from `reference` in that
            state.
        reference: Probabilities [S, A], copied unless they require grad. The default is uniform over allowed actions.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> pg.AverageValue(0.5)(mdp, policy()).backward()
        >>> policy.logits.grad.round(decimals=6).tolist()
        [[0.1875, -0.1875], [0.5625, -0.5625]]
    """

    gamma: Scalar
    weights: Weights = "initial"
    entropy: Scalar = 0.0
    kl: Scalar = 0.0
    reference: Any = None

    @_Kept
    def _criterion(self) -> Discounted | LongRun:
        gamma = self._scalar("gamma")
        if not is_stationary(self.weights):
            return (Total if plain(gamma) == 1 else Discounted)(gamma, self.weights, self._temperature)
        if plain(gamma) == 1:
            raise InputError("stationary weights need gamma < 1, as v̄ = r̄ / (1 − gamma). Use the average reward.")
        return LongRun(self._temperature, scale=1 / (1 - gamma))


@dataclass(frozen=True)
class FiniteHorizon(_Metric):
    """The objective of the expected return within a time limit.

    Call it as `metric(mdp, pi)` for a differentiable tensor [...]. Its `optimum` is the best policy that knows the
    step, [T, S, A].

    Args:
        time_limit: The number of steps T that count.
        gamma: The discount, from 0 to 1.
        weights: The distribution of the first state: "initial", "uniform", a state's index, or probabilities [S].
        entropy: The weight τ of a bonus on each step for the entropy of the policy in that state.
        final_values: What each state is worth after T steps, [S]. An episode that has terminated gets none.
        timed: True if `pi` has a table for each step, [..., T, S, A]. Otherwise it is [..., S, A], and a batch of
            exactly T policies needs False.
        kl: The weight β of a penalty on each step for the KL divergence of the policy from `reference` in that
            state.
        reference: Probabilities [S, A], copied unless they require grad. The default is uniform over allowed actions.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> round(pg.FiniteHorizon(4)(mdp, pi).item(), 6)
        3.0
    """

    time_limit: int
    gamma: Scalar = 1
    weights: Weights = "initial"
    entropy: Scalar = 0
    final_values: Any = None
    timed: bool | None = None
    kl: Scalar = 0
    reference: Any = None

    def __post_init__(self) -> None:
        vars(self).update(time_limit=check_count("time_limit", self.time_limit, 1, MAX_TIME_LIMIT))
        super().__post_init__()
        if is_stationary(self.weights):
            raise InputError("stationary weights belong to the long run, which has no time limit.")

    @_Kept
    def _criterion(self) -> TimeLimited:
        gamma = self._scalar("gamma")
        timed, is_given = bool(self.timed), self.timed is not None
        return TimeLimited(self.time_limit, gamma, self.weights, self._temperature, self.final_values, timed, is_given)


# Making a metric costs a tenth of a small solve, and loops ask for the same one again and again.
_AVERAGE_REWARD, _named_average_value = AverageReward(), lru_cache(maxsize=16)(AverageValue)


def average_value(
    mdp: OneOrMany, pi: Float[Tensor, "*batch S A"], gamma: Scalar, weights: Weights = "initial"
) -> Float[Tensor, "*batch"]:
    """The average value v̄_π = Σ_s d(s) v_π(s), which is `AverageValue(gamma, weights)(mdp, pi)`.

    With stationary weights, episodes restart as they end, v̄_π = r̄_π / (1 − γ), and the gradient includes the
    change in d_π.

    Args:
        mdp: The environment's model, from `make_mdp`, or a list of B models, which are the batch's last axis.
        pi: The action probabilities, [..., S, A].
        gamma: The discount, from 0 to 1.
        weights: The distribution d of the first state: "initial" (the environment's own), "uniform", "stationary", a
            state's index, or probabilities [S].

    Returns:
        v̄_π, [...].

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> round(pg.average_value(mdp, pi, 0.5).item(), 6)
        1.5
    """
    is_named = type(gamma) is float and isinstance(weights, str)
    return (_named_average_value if is_named else AverageValue)(gamma, weights)(mdp, pi)


def average_reward(mdp: OneOrMany, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch"]:
    """The average reward r̄_π = Σ_s d_π(s) r_π(s), which is `AverageReward()(mdp, pi)`.

    Episodes restart as they end. The gradient includes the change in d_π.

    Args:
        mdp: The environment's model, from `make_mdp`, or a list of B models, which are the batch's last axis.
        pi: The action probabilities, [..., S, A].

    Returns:
        r̄_π, [...].

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> round(pg.average_reward(mdp, pi).item(), 6)
        0.75
    """
    return _AVERAGE_REWARD(mdp, pi)

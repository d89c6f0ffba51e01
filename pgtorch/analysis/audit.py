"""How far one call of an estimator is from the true gradient: exactly where that can be had, and by sampling."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.bias import BiasCheck, check_estimator, logit_gradient, rounding_in
from pgtorch.analysis.door import estimator_moments
from pgtorch.analysis.rare import expected_tries
from pgtorch.analysis.scores import scores_of
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import Estimator
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import norm
from pgtorch.objectives.protocol import Objective, is_timed, returns_of

_SAMPLES_INSTEAD = 1000  # calls, where there are no exact figures and none were asked for


class Figures(NamedTuple):
    """Of one call, relative to the true gradient's norm, or for the variance to its square. NaN is unknown."""

    bias: float = math.nan
    angle: float = math.nan  # between the mean and the gradient, in degrees
    scale: float = math.nan  # the mean's projection on the gradient
    variance: float = math.nan

    @property
    def error(self) -> float:
        """The root-mean-square error."""
        return math.hypot(self.bias, math.sqrt(self.variance))

    @property
    def calls(self) -> float:
        """How many must be averaged for an error of 10%: bias² + variance / calls = 0.01."""
        return math.inf if self.bias >= 0.1 else float(np.ceil(self.variance / (0.01 - self.bias**2)).clip(min=1))


class Finding(NamedTuple):
    exact: Figures
    sampled: Figures
    check: BiasCheck | None  # which the sampled figures come from
    notes: list[str]  # why figures are missing, and what stands in for them
    mean: Array | None = None  # the exact one, over the true gradient's norm

    @property
    def best_known(self) -> Figures:
        return Figures(*np.where(np.isnan(self.exact), self.sampled, self.exact).tolist())

    def equals(self, other: "Finding") -> bool:
        """Whether the exact means and variances agree to six digits, which allows for a loss's own small ε."""
        if self.mean is None or other.mean is None:
            return False
        is_near = norm(self.mean - other.mean) <= 1e-6 * norm(self.mean)
        return bool(is_near) and math.isclose(self.exact.variance, other.exact.variance, rel_tol=1e-6)


def true_gradient(mdp: TabularMDP, policy: Tensor | nn.Module, metric: Objective) -> Array:
    """By a table's logits or a module's parameters. It is refused if it has fewer than three good digits."""
    scores, objective = scores_of(mdp, policy, is_timed(metric)), partial(metric, mdp)
    pi = scores.given.detach()
    by_logits = logit_gradient(objective, pi)
    # A state that is hardly visited adds hardly any rounding, unless there is next to no discount.
    visits = expected_tries(mdp, pi, metric).sum(-1, keepdims=True) if returns_of(metric).gamma <= 0.999 else 1
    if norm(truth := scores.pulled(by_logits)) <= 1e3 * rounding_in(objective, pi, by_logits, visits):
        raise InputError("the true gradient is 0 at this policy, to within rounding, so no error can be measured.")
    return truth


def examine(
    estimator: Estimator,
    mdp: TabularMDP,
    policy: Tensor | nn.Module,
    metric: Objective,
    samples: int,
    generator: torch.Generator,
) -> Finding:
    """With 0 `samples`, the estimator is called only if some exact figure cannot be had."""
    truth = true_gradient(mdp, policy, metric)
    size = float(norm(truth))
    exact, sampled, check, notes, mean = Figures(), Figures(), None, [], None
    try:
        moments = estimator_moments(estimator, mdp, policy, metric)
        mean = moments.mean.numpy(force=True) / size
        exact = _of_mean(mean, truth / size)
        if not 1e-150 < size < 1e150:
            raise InputError("the variance is past the range of float64.")
        exact = exact._replace(variance=float(moments.total_variance) / size**2)
    except InputError as error:
        notes.append(f"Exact figures are left out: {error}")
        samples = samples or _SAMPLES_INSTEAD
    if samples:
        try:
            verdict = check_estimator(estimator, mdp, policy, metric, samples=samples, generator=generator)
            if math.isnan(verdict.scale) and verdict.bias < math.inf:
                raise InputError("the gradient is too small for samples to tell from 0.")
            check = verdict
            sampled = Figures(check.bias, check.angle, check.scale, check.noise**2 * (samples - samples % 2))
            if math.isnan(exact.bias):
                notes.append(f"The verdict of {samples:,} calls is {check}.")
        except InputError as error:
            notes.append(f"Sampled figures are left out: {error}")
    return Finding(exact, sampled, check, notes, mean)


def _of_mean(mean: Array, unit: Array) -> Figures:
    along = float(np.vdot(mean, unit))
    angle = math.degrees(math.atan2(norm(mean - along * unit), along)) if mean.any() else math.nan
    return Figures(float(norm(mean - unit)), angle, along)

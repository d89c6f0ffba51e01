"""A statistical test of any estimator against the exact gradient."""

import copy
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.significance import p_value_above_zero
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.estimators.protocol import Estimator, estimate, exact
from pgtorch.model.arrays import as_array, shaped
from pgtorch.model.checks import as_policy, in_form_of, one_policy
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import norm, unit_of
from pgtorch.objectives.protocol import Objective, check_objective, is_timed
from pgtorch.sampling.global_chance import seeded_globals

_SHARED = (TabularMDP, torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_FEWEST_EVENTS = 30  # calls that differ from the usual one, for a verdict of bias
_UNREPEATABLE = (
    "the estimator gave another result for the same generator, so it draws from elsewhere, or it learns through "
    "state that cannot be copied. If it learns, this verdict is on its average over that learning."
)


@dataclass(frozen=True, repr=False)
class BiasCheck:
    """The verdict of `check_estimator`. Sizes are relative to the norm of the exact gradient, unless that is 0."""

    biased: bool
    p_value: float
    confidence: float
    bias: float  # the estimated norm of the mean error, with the noise taken out
    noise: float  # the norm that noise alone gives the mean error: a much smaller bias goes unseen
    mean: Tensor = field(compare=False)  # of the sampled gradients, shaped like `pi`
    angle: float  # between that mean and the exact gradient, in degrees
    scale: float  # the mean's projection on the exact gradient, over that gradient

    def __bool__(self) -> NoReturn:
        raise TypeError("say which way you mean it: `assert not check_estimator(...).biased`")

    def _repr_html_(self) -> str:
        return f"<b>{self}</b>"

    def __repr__(self) -> str:
        verdict = f"biased by about {self.bias:.1%}" if self.biased else "no bias found"
        is_shown = self.biased and not math.isnan(self.angle)
        shape = f": turned by {self.angle:.1f} degrees and scaled by {self.scale:.3g}" if is_shown else ""
        return f"{verdict} (p = {self.p_value:.2g}, confidence {self.confidence:g}, noise {self.noise:.1%}){shape}"


def through_softmax(pi: Tensor, by_pi: Tensor) -> Tensor:
    """π (x − E_π x). Measuring x from the likeliest action keeps that action's entry accurate as π saturates."""
    weighted = torch.where(pi > 0, pi * (by_pi - by_pi.gather(-1, pi.argmax(-1, True))), 0)
    return weighted - pi * weighted.sum(-1, True)


def logit_gradient(function: Callable[[Tensor], Tensor], pi: Tensor) -> Array:
    """The gradient of function(pi) with respect to the logits of a table that gives `pi`."""
    with torch.enable_grad():
        leaf = pi.detach().requires_grad_()
        (by_pi,) = torch.autograd.grad(function(leaf).sum(), leaf)
    return through_softmax(pi, by_pi).cpu().double().numpy(force=True)


def as_it_stands(estimator: Estimator) -> Estimator:
    """The estimator, copied for each call so that it learns nothing. Copies share worlds and random streams."""
    copied: dict[int, Any] = {}
    try:
        copy.deepcopy(estimator, copied)
    except (TypeError, RuntimeError, copy.Error):
        return estimator  # if it then learns, its result will not repeat
    parts = copied.get(id(copied), [])  # where `deepcopy` lists what it has copied
    shared = {id(part): part for part in parts if isinstance(part, _SHARED) or hasattr(type(part), "np_random")}
    return lambda *arguments, **options: copy.deepcopy(estimator, dict(shared))(*arguments, **options)


def rounding_in(objective: Callable[[Tensor], Tensor], pi: Tensor, truth: Array) -> float:
    """The error that rounding may leave in a gradient: from the objective's size, and from the last bits of `pi`."""
    eps = torch.finfo(pi.dtype).eps
    jitter = in_form_of(pi, torch.randn(4, *pi.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
    moved = max(norm(logit_gradient(objective, pi * (1 + max(1e-14, eps) * shift)) - truth) for shift in jitter)
    undecided = norm((pi * (1 - pi)).numpy(force=True))
    return float(10 * moved + max(1e-13, eps) * abs(objective(pi).item()) * undecided)


def check_estimator(
    estimator: Estimator,
    mdp: TabularMDP,
    pi: Tensor,
    metric: Objective,
    *,
    samples: int = 2000,
    confidence: float = 0.999,
    tolerance: float = 1e-5,
    generator: torch.Generator | None = None,
    expected: Any = None,
) -> BiasCheck:
    """Test by sampling whether the mean of an estimator's gradient is the exact gradient.

    Half of the calls choose the most suspicious direction, and the other half give one test along it. So an unbiased
    estimator fails with probability at most about 1 − `confidence`, however many logits there are. An estimator that
    learns is judged as it stands, and is left unchanged.

    Args:
        estimator: A function `estimator(mdp, pi, metric, *, generator)` that gives a tensor to differentiate.
        mdp: The environment's model, from `make_mdp`.
        pi: One policy's probabilities, [S, A]. Gradients are by the logits of that table.
        metric: The objective.
        samples: How many times to call the estimator.
        confidence: How sure a verdict of bias must be.
        tolerance: The relative bias that is allowed.
        generator: The source of randomness. By default it has a fixed seed.
        expected: The mean to test against, [S, A], for an estimator that is meant to be biased.

    Returns:
        An object with the verdict `.biased`, its `.p_value` and the `.confidence`. `.bias` is the estimated size of
        the mean error and `.noise` its uncertainty, both over the norm of the gradient. `.mean` [S, A] is the
        sampled mean, `.angle` its angle to the gradient in degrees, and `.scale` its projection on the gradient,
        over the gradient.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> verdict = pg.check_estimator(pg.Reinforce(discount_steps=False), mdp, pi, pg.AverageValue(0.5), samples=100)
        >>> verdict.biased, verdict.scale > 10
        (True, True)
    """
    given = as_policy(mdp, pi)
    half = check_count("samples", samples, 20) // 2
    pi = one_policy(mdp, given, is_timed(metric))
    pi = (pi.float() if given.is_mps else pi).to(given.device)
    confidence = check_number("confidence", confidence, 0.5, 1)
    generator = generator or torch.Generator().manual_seed(0)
    estimator = as_it_stands(estimator)
    check_objective(metric)
    truth = logit_gradient(lambda pi: estimate(exact, mdp, pi, metric, None).objective, pi)
    rounding = rounding_in(partial(metric, mdp), pi, truth)
    if expected is not None:
        truth = as_array("expected", shaped("expected", expected, tuple(pi.shape)))
    allowed = check_number("tolerance", tolerance, 0) * norm(truth) + rounding

    def error(generator: torch.Generator) -> Array:
        sampled = logit_gradient(lambda pi: estimate(estimator, mdp, pi, metric, generator).objective, pi)
        return np.ravel(sampled - truth)

    def seeded_error() -> Array:
        with seeded_globals(0), torch.random.fork_rng([]):  # so that an estimator that draws from those can be repeated
            torch.default_generator.manual_seed(0)
            return error(torch.Generator().manual_seed(0))

    first = seeded_error()
    untouched = generator.get_state()
    total, largest, sizes, along = np.zeros(truth.size), np.zeros(truth.size), np.zeros(2 * half), np.zeros(half)
    direction, varies = total, False
    for call in range(2 * half):
        latest = error(generator)
        if not np.isfinite(latest).all():
            return BiasCheck(True, 0.0, confidence, math.inf, math.nan, pi * math.nan, math.nan, math.nan)
        if call == half:
            direction = total / (norm(total) or 1)
        if call >= half:
            along[call - half] = latest @ direction
        sizes[call] = norm(latest)
        total = total + latest
        largest = latest if sizes[call] > norm(largest) else largest
        varies = varies or not np.array_equal(latest, first)

    if not np.array_equal(seeded_error(), first):
        warnings.warn(_UNREPEATABLE, stacklevel=2)
    unusual = len(sizes) - np.unique(sizes, return_counts=True)[1].max()
    if sizes.max() <= allowed:
        p_value = 1.0
    elif not varies and torch.equal(generator.get_state(), untouched):  # it draws nothing, so its error is its bias
        p_value = 0.0
    else:
        p_value = p_value_above_zero(along - allowed, min(along.min(), -abs(largest @ direction)) - allowed)
        if not varies or (p_value < 1 - confidence and unusual < min(_FEWEST_EVENTS, half / 2)):
            which = "nearly every" if varies else "every"
            raise InputError(
                f"{which} estimate was {'the same' if (first + truth.ravel()).any() else 0}, as if a reward was hardly "
                "ever met, so there is no verdict. Sample more, or use an easier world."
            )
    scale = norm(truth) if norm(truth) > rounding else 1.0
    bias, noise = _bias_and_noise(norm(total) / len(sizes), sizes)
    mean = truth + total.reshape(truth.shape) / len(sizes)
    shape = angle_and_scale(mean, truth) if norm(truth) > rounding else (math.nan, math.nan)
    errors = float(bias / scale), float(noise / scale)
    return BiasCheck(p_value < 1 - confidence, p_value, confidence, *errors, in_form_of(given, mean), *shape)


def angle_and_scale(mean: Array, truth: Array) -> tuple[float, float]:
    """How far `mean` is turned from `truth`, in degrees, and its projection on `truth` as a multiple of that."""
    direction = truth / norm(truth)
    along = float((mean * direction).sum())
    angle = math.degrees(math.atan2(norm(mean - along * direction), along)) if mean.any() else math.nan
    return angle, along / float(norm(truth))


def _bias_and_noise(mean: float, sizes: Array) -> tuple[float, float]:
    """The two parts of the norm of the `mean` error, given the norm of each call's error."""
    unit = unit_of(sizes)
    mean_square = (mean / unit) ** 2
    noise_square = max(np.mean((sizes / unit) ** 2) - mean_square, 0) / (len(sizes) - 1)
    return unit * math.sqrt(max(mean_square - noise_square, 0)), unit * math.sqrt(noise_square)

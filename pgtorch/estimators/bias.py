"""A statistical test of any estimator against the exact gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import Metric
from pgtorch.solver.chain import plain_policies


@dataclass(frozen=True)
class BiasCheck:
    """The verdict of `check_estimator`. Sizes are relative to the norm of the exact gradient, unless that is 0."""

    biased: bool
    p_value: float
    confidence: float
    bias: float  # the estimated norm of the mean error, with the noise taken out
    noise: float  # the norm that noise alone gives the mean error: a much smaller bias goes unseen

    def __bool__(self) -> NoReturn:
        raise TypeError("say which way you mean it: `assert not check_estimator(...).biased`")

    def __str__(self) -> str:
        verdict = f"biased by about {self.bias:.1%}" if self.biased else "no bias found"
        return f"{verdict} (p = {self.p_value:.2g}, confidence {self.confidence:g}, noise {self.noise:.1%})"


def differentiable(estimate: object) -> Tensor:
    """What an estimator returned, if it has a gradient."""
    if not isinstance(estimate, Tensor) or not estimate.requires_grad:
        raise InputError("an estimator must return a tensor that depends on pi, so that it has a gradient.")
    return estimate


def one_policy(mdp: TabularMDP, pi: Tensor) -> Tensor:
    """`pi` as normalised float64 [S, A] on the CPU."""
    batch = plain_policies(mdp, pi)
    if pi.ndim != 2:
        raise InputError(f"pi must be one policy, [S, A], not a batch of shape {list(pi.shape)}.")
    return batch[0] / batch[0].sum(-1, True)


def through_softmax(pi: Tensor, by_pi: Tensor) -> Tensor:
    """π (x − E_π x). Measuring x from the likeliest action keeps that action's entry accurate as π saturates."""
    weighted = torch.where(pi > 0, pi * (by_pi - by_pi.gather(-1, pi.argmax(-1, True))), 0)
    return weighted - pi * weighted.sum(-1, True)


def logit_gradient(function: Callable[[Tensor], Tensor], pi: Tensor) -> Array:
    """The gradient of function(pi) with respect to the logits of a table that gives `pi`."""
    with torch.enable_grad():
        leaf = pi.detach().requires_grad_()
        (by_pi,) = torch.autograd.grad(differentiable(function(leaf)).sum(), leaf)
    return through_softmax(pi, by_pi).numpy(force=True)


def check_estimator(
    estimator: Callable[..., Tensor],
    mdp: TabularMDP,
    pi: Tensor,
    metric: Metric,
    *,
    samples: int = 2000,
    confidence: float = 0.999,
    tolerance: float = 1e-5,
    generator: torch.Generator | None = None,
) -> BiasCheck:
    """Test whether the mean of `estimator`'s gradient, by tabular logits, is the exact gradient.

    Half of the `samples` calls choose the most suspicious direction. The other half, which are independent of
    that choice, give one t-test along it, so an unbiased estimator fails with chance about 1 − `confidence`
    however many logits there are. A relative bias under `tolerance` is allowed. The default generator is seeded.
    """
    pi, half = one_policy(mdp, pi), check_count("samples", samples, 20) // 2
    confidence, tolerance = (check_number("confidence", confidence, 0.5, 1), check_number("tolerance", tolerance, 0))
    generator = generator or torch.Generator().manual_seed(0)
    truth = logit_gradient(lambda pi: metric(mdp, pi), pi).ravel()
    scale = float(np.linalg.norm(truth))
    scale = scale if scale > 1e-12 else 1.0
    total, squares, direction, along = np.zeros_like(truth), 0.0, truth, []
    for call in range(2 * half):
        error = logit_gradient(lambda pi: estimator(mdp, pi, metric, generator=generator), pi).ravel() - truth
        if not np.isfinite(error).all():
            return BiasCheck(True, 0.0, confidence, math.inf, math.nan)
        if call == half:
            direction = total / (np.linalg.norm(total) or 1)
        if call >= half:
            along.append(error @ direction / scale)
        total, squares = total + error, squares + error @ error
    mean = total / (2 * half)
    if truth.any() and np.abs(mean + truth).max() <= 1e-9 * np.abs(truth).max() and scale != 1:
        raise InputError("every estimate was 0, as if no reward was ever met. Sample more, or use an easier world.")
    noise = max(float(squares / (2 * half) - mean @ mean), 0) / (2 * half - 1)
    t = (np.mean(along) - tolerance) / max(np.std(along, ddof=1) / math.sqrt(half), 1e-15)
    p_value, bias = float(stdtr(half - 1, -t)), math.sqrt(max(float(mean @ mean) - noise, 0))
    return BiasCheck(p_value < 1 - confidence, p_value, confidence, bias / scale, math.sqrt(noise) / scale)

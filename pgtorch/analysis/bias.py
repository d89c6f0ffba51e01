"""A statistical test of any estimator against the exact gradient."""

import copy
import math
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pgtorch._runtime.autograd import grad_or_zeros
from pgtorch._runtime.compiled import Array
from pgtorch.analysis.rare import Rarities, SeenTries, expected_tries
from pgtorch.analysis.scores import ModuleScores, scores_of, through_softmax
from pgtorch.analysis.significance import p_value_above_zero
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.estimators.protocol import Estimator, estimate, exact
from pgtorch.model.arrays import as_array, shaped
from pgtorch.model.checks import in_form_of
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import trainable
from pgtorch.model.scale import norm, unit_of
from pgtorch.objectives.protocol import Objective, check_objective, is_timed
from pgtorch.sampling.global_chance import seeded_globals
from pgtorch.sampling.setup import Request, plays
from pgtorch.sampling.unseen import AllGenerators, state_of

_SHARED = (TabularMDP, torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_FEWEST_EVENTS = 30  # calls that differ from the usual one, for a verdict of bias
_PROBES = 20  # calls at the uniform policy, which show whether an estimator draws anything
_TOO_RARE = (
    "the error rests on actions or outcomes that so few samples hardly ever draw, so there is no verdict. Sample more, "
    "or use a less certain policy. If the estimator has its own sampler, return an `Estimate` with its `env_steps`."
)
_PADDING = (
    "the gradient is NaN because of the padding, whose state and action are 0: pi[0, 0] is 0, and log 0 times the mask "
    "is NaN. Take the logarithms from `log_probs_of(pi)`, which is safe there."
)
_UNREPEATABLE = (
    "the estimator gave another result for the same generator, so it draws from elsewhere, or it learns through "
    "state that cannot be copied. If it learns, this verdict is on its average over that learning."
)


@dataclass(frozen=True, repr=False)
class BiasCheck:
    """The verdict of `check_estimator`. Sizes are relative to the norm of the exact gradient, unless that is 0."""

    biased: bool
    turned: bool  # whether the bias changes the direction, and not only the length
    p_value: float
    confidence: float
    bias: float  # the estimated norm of the mean error, with the noise taken out
    noise: float  # the norm that noise alone gives the mean error: a much smaller bias goes unseen
    mean: Tensor = field(compare=False)  # of the sampled gradients, shaped like `pi` or a module's parameters
    angle: float  # between that mean and the exact gradient, in degrees, with the noise taken out
    scale: float  # the mean's projection on the exact gradient, over that gradient

    def __bool__(self) -> NoReturn:
        raise TypeError("say which way you mean it: `assert not check_estimator(...).biased`")

    def _repr_html_(self) -> str:
        return f"<b>{self}</b>"

    def __repr__(self) -> str:
        if self.bias == math.inf:
            return "biased: an estimate was not finite"
        verdict = f"biased by about {self.bias:.1%}" if self.biased else "no bias found"
        turn = f"turned by {self.angle:.1f} degrees" if self.turned else "no turn found"
        shape = f": scaled by {self.scale:.3g}, and {turn}" if self.biased and not math.isnan(self.scale) else ""
        return f"{verdict} (p = {self.p_value:.2g}, confidence {self.confidence:g}, noise {self.noise:.1%}){shape}"


def logit_gradient(function: Callable[[Tensor], Tensor], pi: Tensor) -> Array:
    """The gradient of function(pi) with respect to the logits of a table that gives `pi`."""
    with torch.enable_grad():
        leaf = pi.detach().requires_grad_()
        (by_pi,) = torch.autograd.grad(function(leaf).sum(), leaf)
    return through_softmax(pi, by_pi).cpu().double().numpy(force=True)


def as_it_stands(estimator: Estimator, kept: Sequence[Tensor] = ()) -> Estimator:
    """The estimator, copied for each call so that it learns nothing. Copies share worlds, generators and `kept`."""
    copied: dict[int, object] = {}
    try:
        copy.deepcopy(estimator, copied)
    except (TypeError, RuntimeError, copy.Error):
        return estimator  # if it then learns, its result will not repeat
    parts = cast(list[object], copied.get(id(copied), []))  # where `deepcopy` lists what it has copied
    common = [part for part in parts if isinstance(part, _SHARED) or hasattr(type(part), "np_random")]
    shared = {id(part): part for part in (*common, *kept)}
    return lambda *arguments, **options: copy.deepcopy(estimator, dict(shared))(*arguments, **options)


def rounding_in(objective: Callable[[Tensor], Tensor], pi: Tensor, truth: Array, visits: Array | int = 1) -> float:
    """The error that rounding may leave in a gradient: from the objective's size, and from the last bits of `pi`."""
    eps = torch.finfo(pi.dtype).eps
    jitter = in_form_of(pi, torch.randn(4, *pi.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
    moved = max(norm(logit_gradient(objective, pi * (1 + max(1e-14, eps) * shift)) - truth) for shift in jitter)
    undecided = norm(visits * (pi * (1 - pi)).numpy(force=True))
    return float(10 * moved + max(1e-13, eps) * abs(objective(pi).item()) * undecided)


class _Calls:
    """Calls of an estimator at one policy, each of which gives a gradient by the logits."""

    def __init__(
        self, estimator: Estimator, mdp: TabularMDP, pi: Tensor, metric: Objective, parameters: Sequence[Tensor]
    ) -> None:
        self.estimator, self.parameters = as_it_stands(estimator, parameters), parameters
        self.mdp, self.pi, self.metric = mdp, pi, metric
        self.forget()

    def forget(self) -> None:
        """Start the sums over the calls at `pi` afresh."""
        self.count, self.steps, self.total, self.seen = 0, 0, np.zeros(self.pi.shape), SeenTries(self.pi)

    def tries(self, played: list[Request]) -> Array:
        """How often they took each action, if each used the sampler as one did that `played`."""
        tries = self.count * expected_tries(self.mdp, self.pi, self.metric, played, self.steps // self.count)
        return tries if played else np.maximum(tries, self.seen.count())

    @torch.enable_grad()
    def gradient(self, generator: torch.Generator, pi: Tensor | None = None) -> Array:
        leaf = (self.pi if pi is None else pi).detach().requires_grad_()
        found = estimate(self.estimator, self.mdp, leaf, self.metric, generator)
        by_pi, *direct = grad_or_zeros(found.objective.sum(), [leaf, *self.parameters])
        if any(part.any() for part in direct):
            raise InputError("the estimator uses the policy's parameters other than by `pi`. Use `estimator_moments`.")
        by_logits = through_softmax(leaf.detach(), by_pi).cpu().double().numpy()
        if not np.isfinite(by_logits).all():
            is_log_of_zero = ((leaf == 0) & ~by_pi.isfinite()).flatten()
            if is_log_of_zero[0] and not is_log_of_zero[1:].any():
                raise InputError(_PADDING)
        elif pi is None:
            self.count += 1
            self.steps += int(found.env_steps)
            self.total += by_logits
            self.seen.add(by_pi)
        return by_logits

    def seeded(self) -> tuple[Array, list[Request]]:
        """A call that repeats even if it draws from the global generators, and its uses of the sampler."""
        played: list[Request] = []
        token = plays.set(played)
        try:
            with seeded_globals(0), torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                return self.gradient(torch.Generator().manual_seed(0), self.pi), played
        finally:
            plays.reset(token)

    def is_random(self) -> bool:
        """Whether it moves a generator or varies at the uniform policy. At `pi` its draws may never show."""
        generator, others = torch.Generator(), AllGenerators()
        before, uniform = state_of(generator), self.pi.sign() / self.pi.sign().sum(-1, True)
        results = {self.gradient(generator, uniform).tobytes() for _ in range(_PROBES)}
        return len(results) > 1 or state_of(generator) != before or others.moved() is not None


class _Test:
    """Whether the samples' mean is above 0 along a direction that earlier samples chose."""

    def __init__(self, direction: Array) -> None:
        self.direction = direction / (norm(direction) or 1)
        self.along: list[float] = []

    def add(self, sample: Array) -> None:
        self.along.append(float(np.vdot(sample, self.direction)))

    def p_value(self, allowed: float, largest: Array) -> float:
        """A sample that was never drawn may be as far below 0 as the `largest` is from it."""
        lowest = min(*self.along, -abs(np.vdot(largest, self.direction)))
        return p_value_above_zero(np.array(self.along) - allowed, lowest - allowed)


def check_estimator(
    estimator: Estimator,
    mdp: TabularMDP,
    pi: Tensor | nn.Module,
    metric: Objective,
    *,
    samples: int = 2000,
    confidence: float = 0.999,
    tolerance: float = 1e-5,
    generator: torch.Generator | None = None,
    expected: Tensor | ArrayLike | None = None,
) -> BiasCheck:
    """Test by sampling whether the mean of an estimator's gradient is the exact gradient.

    Half of the calls choose the most suspicious direction, and the other half give one test along it. So an unbiased
    estimator fails with probability at most about 1 − `confidence`, however many logits there are. If the error
    rests on actions or outcomes that were hardly drawn, there is no verdict, and it raises `InputError`. An estimator
    that learns is judged as it stands, and is left unchanged.

    Args:
        estimator: A function `estimator(mdp, pi, metric, *, generator)` that gives a tensor to differentiate.
        mdp: The environment's model, from `make_mdp`.
        pi: One policy, as probabilities [S, A] or as a module. Gradients are by that table's logits, or by the
            module's parameters, flattened and joined if it has several.
        metric: The objective.
        samples: How many times to call the estimator.
        confidence: How sure a verdict of bias must be.
        tolerance: The relative bias that is allowed.
        generator: The source of randomness. By default it has a fixed seed.
        expected: The mean to test against, shaped like a gradient, for an estimator that is meant to be biased.

    Returns:
        An object with the verdict `.biased`, its `.p_value` and the `.confidence`. `.turned` is whether the bias also
        changes the direction, at that confidence. `.bias` is the estimated size of the mean error and `.noise` its
        uncertainty, both over the norm of the gradient. `.mean` is the sampled mean, `.angle` its estimated angle to
        the gradient in degrees, and `.scale` its projection on the gradient, over the gradient.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> verdict = pg.check_estimator(pg.Reinforce(discount_steps=False), mdp, pi, pg.AverageValue(0.5), samples=100)
        >>> verdict.biased, verdict.scale > 10
        (True, True)
    """
    scores = scores_of(mdp, pi, is_timed(metric))
    given, by_parameters = scores.given.detach(), isinstance(scores, ModuleScores)
    parameters = trainable(pi) if isinstance(pi, nn.Module) else []
    half = check_count("samples", samples, 20) // 2
    pi = (scores.table.float() if given.is_mps else scores.table).to(given.device)
    confidence = check_number("confidence", confidence, 0.5, 1)
    generator = generator or torch.Generator().manual_seed(0)
    check_objective(metric)
    by_logits = logit_gradient(lambda pi: estimate(exact, mdp, pi, metric, None).objective, pi)
    truth = gradient = scores.pulled(by_logits)
    rounding = rounding_in(partial(metric, mdp), pi, by_logits)
    if expected is not None:
        truth = as_array("expected", shaped("expected", expected, truth.shape))
    allowed = check_number("tolerance", tolerance, 0) * norm(truth) + rounding
    length = norm(truth) if norm(truth) > rounding else 0.0
    unit = truth / (length or math.inf)

    calls = _Calls(estimator, mdp, pi, metric, parameters)
    first, played = calls.seeded()
    total, largest, sizes, across = np.zeros(truth.shape), np.zeros(truth.shape), np.zeros(2 * half), np.zeros(2 * half)
    varies = False
    for call in range(2 * half):
        if call == half:
            early = truth + total / half
            off, aside = _Test(total), _Test(early - max(np.vdot(early, unit), 0) * unit)
            calls.forget()
        latest = calls.gradient(generator)
        if not np.isfinite(latest).all():
            unknown = in_form_of(given, truth * math.nan)
            return BiasCheck(True, False, 0.0, confidence, math.inf, math.nan, unknown, math.nan, math.nan)
        error = scores.pulled(latest) - truth
        if call >= half:
            off.add(error)
            aside.add(error + truth)
        sizes[call], across[call] = norm(error), norm(error - np.vdot(error, unit) * unit)
        total = total + error
        largest = error if sizes[call] > norm(largest) else largest
        varies = varies or not np.array_equal(latest, first)
    if not np.array_equal(calls.seeded()[0], first):
        warnings.warn(_UNREPEATABLE, stacklevel=2)

    mean = truth + total / len(sizes)
    allowed_aside = allowed * max(1, norm(mean) / (length or math.inf))
    if sizes.max() <= allowed:
        p_value, turned = 1.0, False
    elif not varies and not calls.is_random():  # its error is its bias
        p_value, turned = 0.0, np.vdot(mean, aside.direction) > allowed_aside
    elif not varies:
        raise _no_verdict("every", first)
    elif (p_value := off.p_value(allowed, largest)) >= 1 - confidence:
        turned = False
    elif len(sizes) - np.unique(sizes, return_counts=True)[1].max() < min(_FEWEST_EVENTS, half / 2):
        raise _no_verdict("nearly every", first)
    else:
        rare = Rarities(mdp, pi, metric, calls.tries(played), confidence)
        later, direction = calls.total / half, scores.in_logits(off.direction)
        unseen = rare.share_in(later - (by_logits if by_parameters else truth), direction) + rare.effect(direction)
        if by_parameters and rare.has_actions_along(direction):
            unseen += norm(truth - gradient)  # parameters do not show which actions an `expected` bias is owed to
        if (p_value := off.p_value(allowed + unseen, largest)) >= 1 - confidence:
            raise InputError(_TOO_RARE)
        # The mean may be any multiple of the gradient, of which the samples need have shown only a part.
        forward, direction = scores.in_logits(unit), scores.in_logits(aside.direction)
        shown = length - rare.effect(forward)
        multiple = (norm(mean) + rare.share_in(later, forward)) / shown if shown > 0 else math.inf
        unseen = rare.share_in(later, direction) + multiple * rare.effect(direction)
        turned = shown > 0 and aside.p_value(allowed_aside + unseen, largest) < 1 - confidence

    bias, noise = (float(part / (length or 1)) for part in _bias_and_noise(norm(total) / len(sizes), sizes))
    along = float(np.vdot(mean, unit))
    sideways = _bias_and_noise(norm(mean - along * unit), across)[0]
    angle = math.degrees(math.atan2(sideways, along)) if length and mean.any() else math.nan
    verdicts = p_value < 1 - confidence, bool(length and turned), p_value, confidence
    return BiasCheck(*verdicts, bias, noise, in_form_of(given, mean), angle, along / float(length or math.nan))


def _no_verdict(which: str, usual: Array) -> InputError:
    return InputError(
        f"{which} estimate was {'the same' if usual.any() else 0}, as if a reward was hardly ever met, so there is no "
        "verdict. Sample more, or use an easier world."
    )


def _bias_and_noise(mean: float, sizes: Array) -> tuple[float, float]:
    """The two parts of the norm of the `mean` error, given the norm of each call's error."""
    unit = unit_of(sizes)
    mean_square = (mean / unit) ** 2
    noise_square = max(np.mean((sizes / unit) ** 2) - mean_square, 0) / (len(sizes) - 1)
    return unit * math.sqrt(max(mean_square - noise_square, 0)), unit * math.sqrt(noise_square)

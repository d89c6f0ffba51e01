"""The natural policy gradient: steepest ascent when distance is the KL divergence between policies."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pgtorch._runtime.autograd import grad_or_zeros
from pgtorch._runtime.recording import is_recording
from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.model.policies import SoftmaxPolicy, is_plain_table, is_table, joined, trainable
from pgtorch.objectives.protocol import Returns, is_timed, returns_or_plain

LARGEST_GROWTH = 1e15


class Limits(NamedTuple):
    lr: float
    max_change: float
    max_range: float
    damping: float


def sampled_defaults(policy: nn.Module, returns: Returns) -> Limits:
    """The step is η A / (1 − γ), so this η moves a logit by a fixed multiple of its advantage whatever γ is."""
    rate = 0.5 / max(returns.entropy, 1) / returns.effective_horizon
    return Limits(float(f"{rate:.3g}"), 0.1 if is_table(policy) else 0.5, math.inf, 1e-3)


class NaturalGradient:
    """An update for `ascend` that follows the natural policy gradient. For a table it is the step ::

        θ ← θ + η A_π / (1 − γ),

    where the advantages A_π include any entropy bonus and KL penalty. There is no divisor for the
    average reward or γ = 1. For other policies it steps by η F⁻¹ ∇J, where F is the Fisher matrix.

    With exact gradients its defaults are the step of the theory. Noise would throw that far off, so with sampled
    gradients they are a small, bounded step.

    Args:
        lr: η. By default it is 0.1 with exact gradients, and (1 − γ) / 2 with sampled ones.
        growth: A factor on η at each update, which then stops at (1 − γ) / τ, where τ is the weight of any
            entropy bonus plus that of any KL penalty.
        max_change: The most that a logit moves in one step. By default it is 2 with growth, and with sampled
            gradients 0.1 for a table and 0.5 for other policies.
        max_range: The most that a logit falls below its state's best. By default it is 60 with growth.
        damping: What is added to the diagonal of F. By default it is 1e-6, or 1e-3 with sampled gradients.
        iterations: The most steps of conjugate gradients, by which F⁻¹ ∇J is found.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> *_, last = pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=50, update=pg.NaturalGradient())
        >>> bool(last.pi[1, 0] > 0.9)  # it has learned to stay in the state that pays more
        True
    """

    def __init__(
        self,
        lr: float | None = None,
        growth: float = 1.0,
        max_change: float | None = None,
        max_range: float | None = None,
        damping: float | None = None,
        iterations: int = 30,
    ) -> None:
        given = {"lr": lr, "max_change": max_change, "max_range": max_range, "damping": damping}
        self.lr, self.max_change, self.max_range, self.damping = (
            None if value is None else check_number(name, value, 0) for name, value in given.items()
        )
        self.growth = check_number("growth", growth, 1)
        self.iterations = check_count("iterations", iterations)
        self.grown = torch.ones((), dtype=torch.float64)

    def __call__(self, policy: nn.Module, record: Record) -> None:
        returns = returns_or_plain(record.metric)
        took_steps = isinstance(record.env_steps, Tensor) or record.env_steps > 0
        is_sampled = not record.is_exact and (took_steps or self.lr is None)
        defaults = sampled_defaults(policy, returns) if is_sampled else Limits(0.1, math.inf, math.inf, 1e-6)
        if self.growth > 1:
            defaults = defaults._replace(max_change=min(defaults.max_change, 2.0), max_range=60.0)
        limits = defaults._replace(**{name: own for name in Limits._fields if (own := getattr(self, name)) is not None})
        rate = limits.lr * self.grown
        if self.growth > 1:
            rate = rate.clamp(max=1 / (returns.effective_horizon * returns.entropy)) if returns.entropy else rate
            self.grown.mul_(self.growth).clamp_(max=LARGEST_GROWTH)
        if is_plain_table(policy):
            self._step_table(policy, record, rate * returns.effective_horizon, limits)
        else:
            self._step_module(policy, record, rate, record.for_policy("occupancy") / returns.effective_horizon, limits)

    def _step_table(self, policy: SoftmaxPolicy, record: Record, rate: Tensor, limits: Limits) -> None:
        logits: Tensor = policy.logits
        step = rate * record.for_policy("advantages")
        record.check_advantages("the natural gradient of a table")
        logits += step.clamp(-limits.max_change, limits.max_change) if limits.max_change < math.inf else step
        if limits.max_range < math.inf:
            usable = logits if policy.allowed is None else logits.masked_fill(~policy.allowed, -math.inf)
            logits -= usable.amax(-1, True)
            logits.copy_(torch.where(logits.isneginf(), logits, logits.clamp(min=-limits.max_range)))

    def _step_module(self, policy: nn.Module, record: Record, rate: Tensor, shares: Tensor, limits: Limits) -> None:
        if record.pi.ndim > 2 + is_timed(record.metric):
            raise InputError("the natural gradient takes a batch of tables, but only one policy of another kind.")
        parameters = trainable(policy)
        weights = shares[..., None] * record.pi
        with torch.enable_grad():
            pi = policy()
            logs = torch.where(pi > torch.finfo(pi.dtype).tiny ** 0.5, pi, 1).log()
            probe = torch.zeros_like(logs, requires_grad=True)
            pulled = joined(grad_or_zeros(logs, parameters, probe, create_graph=True)).flatten()

        def change(direction: Tensor) -> Tensor:
            """J · direction, where J is the Jacobian of log π: the derivative of Jᵀ · probe by the probe."""
            return torch.autograd.grad(pulled, probe, direction, retain_graph=True)[0]

        def fisher(direction: Tensor) -> Tensor:
            parts = grad_or_zeros(logs, parameters, weights * change(direction), retain_graph=True)
            return joined(parts).flatten() + limits.damping * direction

        step = rate * _conjugate_gradients(fisher, record.gradient.reshape(-1), self.iterations)
        if limits.max_change < math.inf:
            largest = change(step).abs().max()
            step = torch.where(largest > limits.max_change, step * (limits.max_change / largest), step)
        for parameter, part in zip(parameters, step.split([p.numel() for p in parameters]), strict=True):
            parameter.add_(part.view_as(parameter))

    def state_dict(self) -> dict[str, float]:
        return {"grown": self.grown.item()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.grown.fill_(state["grown"])


def _conjugate_gradients(times: Any, target: Tensor, iterations: int) -> Tensor:
    unit = target.abs().max().clamp(min=torch.finfo(target.dtype).tiny)  # squares must stay in range
    solution = torch.zeros_like(target)
    residual = direction = target / unit
    size = first = residual @ residual
    is_going = first > 0
    for _ in range(iterations):
        image = times(direction)
        curvature = direction @ image
        is_going = is_going & (size > 1e-20 * first) & (curvature > 0)
        if not is_recording() and not is_going:  # a replay takes the other steps too, with a length of 0
            break
        length = torch.where(is_going, size / curvature, 0)
        solution = solution + length * direction
        residual = residual - length * image
        size, previous = residual @ residual, size
        direction = residual + torch.where(is_going, size / previous, 0) * direction
    return unit * solution

"""The natural policy gradient: steepest ascent when distance is the KL divergence between policies."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.objectives.protocol import is_timed, returns_or_plain
from pgtorch.policies import SoftmaxPolicy, is_table, joined, trainable
from pgtorch.scale import unit_of

LARGEST_GROWTH = 1e15


class NaturalGradient:
    """An update for `ascend`. For a table it is the mirror-descent step

        θ ← θ + η (A_π − τ (log π + H)) / (1 − γ),

    with no divisor for r̄ or γ = 1. For other policies it solves (F + damping) x = ∇J by conjugate gradients,
    with the Fisher matrix F under the normalised occupancy, and steps by η x.

    With `growth` = 1, η = `lr` throughout, exactly as in the theory. With more, η is multiplied by `growth` at
    each update, up to (1 − γ) / τ. That would overshoot, so then by default no logit moves by more than
    `max_change` = 2, or falls more than `max_range` = 60 below its state's best.
    """

    def __init__(
        self,
        lr: float = 0.1,
        growth: float = 1.0,
        max_change: float | None = None,
        max_range: float | None = None,
        damping: float = 1e-6,
        iterations: int = 30,
    ) -> None:
        self.lr, self.growth = check_number("lr", lr, 0), check_number("growth", growth, 1)
        change, span = (2.0, 60.0) if growth > 1 else (math.inf, math.inf)
        self.max_change = change if max_change is None else check_number("max_change", max_change, 0)
        self.max_range = span if max_range is None else check_number("max_range", max_range, 0)
        self.damping, self.iterations = (check_number("damping", damping, 0), check_count("iterations", iterations))
        self.grown = 1.0

    def __call__(self, policy: nn.Module, record: Record) -> None:
        returns = returns_or_plain(record.metric)
        rate = self.lr * self.grown
        if self.growth > 1 and returns.entropy:
            rate = min(rate, 1 / (returns.effective_horizon * returns.entropy))
        self.grown = min(self.grown * self.growth, LARGEST_GROWTH)
        if is_table(policy):
            self._step_table(policy, record, rate * returns.effective_horizon, returns.entropy)
        else:
            self._step_module(policy, record, rate, record.occupancy / returns.effective_horizon)

    def _step_table(self, policy: SoftmaxPolicy, record: Record, rate: float, entropy: float) -> None:
        logits, direction = policy.logits.data, record.advantages
        record.check_advantages("the natural gradient of a table")
        if entropy:  # log π + H is the logits less their mean under π
            finite = logits.nan_to_num(neginf=0.0)
            direction = direction - entropy * (finite - (record.pi * finite).sum(-1, True))
        logits += (rate * direction).clamp(-self.max_change, self.max_change)
        if self.max_range < math.inf:
            usable = logits if policy.allowed is None else logits.masked_fill(~policy.allowed, -math.inf)
            logits -= usable.amax(-1, True)
            logits.copy_(torch.where(logits.isinf(), logits, logits.clamp(min=-self.max_range)))

    def _step_module(self, policy: nn.Module, record: Record, rate: float, shares: Tensor) -> None:
        if record.pi.ndim > 2 + is_timed(record.metric):
            raise InputError("the natural gradient takes a batch of tables, but only one policy of another kind.")
        parameters, weights = trainable(policy), shares[..., None] * record.pi
        with torch.enable_grad():
            pi = policy()
            logs = torch.where(pi > 1e-150, pi, 1).log()
            probe = torch.zeros_like(logs, requires_grad=True)
            pulled = _flat(torch.autograd.grad(logs, parameters, probe, create_graph=True, materialize_grads=True))

        def change(direction: Tensor) -> Tensor:
            """J · direction, where J is the Jacobian of log π: the derivative of Jᵀ · probe by the probe."""
            return torch.autograd.grad(pulled, probe, direction, retain_graph=True)[0]

        def fisher(direction: Tensor) -> Tensor:
            parts = torch.autograd.grad(logs, parameters, weights * change(direction), True, materialize_grads=True)
            return _flat(parts) + self.damping * direction

        step = rate * _conjugate_gradients(fisher, record.gradient.reshape(-1), self.iterations)
        if (largest := float(change(step).abs().max())) > self.max_change:
            step *= self.max_change / largest
        for parameter, part in zip(parameters, step.split([p.numel() for p in parameters]), strict=True):
            parameter.data += part.view_as(parameter)

    def state_dict(self) -> dict[str, float]:
        return {"grown": self.grown}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.grown = state["grown"]


def _flat(parts: tuple[Tensor, ...]) -> Tensor:
    return joined(list(parts)).reshape(-1)


def _conjugate_gradients(times: Any, target: Tensor, iterations: int) -> Tensor:
    unit = float(unit_of(target.abs().max().item()))
    solution = torch.zeros_like(target)
    residual = direction = target / unit
    size = first = residual @ residual
    for _ in range(iterations):
        if size <= 1e-20 * first or not (curvature := direction @ (image := times(direction))) > 0:
            break
        solution, residual = solution + size / curvature * direction, residual - size / curvature * image
        size, previous = residual @ residual, size
        direction = residual + size / previous * direction
    return unit * solution

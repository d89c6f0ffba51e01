"""Adam, which steps by the running mean of the gradient over its running root mean square:

    m ← β₁ m + (1 − β₁) g,    s² ← β₂ s² + (1 − β₂) g²,    θ ← θ + η m̂ / (ŝ + ε),

where the hats undo their start from 0. It keeps s and not s², which leaves the range of a float far sooner. Making
PyTorch's own Adam also imports its compiler, for a second.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_number


class State(NamedTuple):
    step: Tensor
    mean: Tensor
    rms: Tensor


class Adam:
    def __init__(
        self, parameters: Sequence[nn.Parameter], lr: float, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        first, second = (check_number("each of betas", beta, 0, 1) for beta in betas)
        if 1 in (first, second):
            raise InputError("betas must be under 1.")
        self.parameters = parameters
        self.lr = lr
        self.betas = (first, second)
        self.eps = check_number("eps", eps, 0)
        self.states = [
            State(torch.zeros((), dtype=torch.float64), torch.zeros_like(p), torch.zeros_like(p)) for p in parameters
        ]

    def __call__(self, policy: nn.Module, record: Record) -> None:
        self.step([parameter.grad if parameter.requires_grad else None for parameter in self.parameters], self.lr)

    def step(self, gradients: Sequence[Tensor | None], lr: float) -> None:
        """Uphill."""
        first, second = self.betas
        for parameter, gradient, (step, mean, rms) in zip(self.parameters, gradients, self.states, strict=True):
            if gradient is not None:
                step += 1
                mean.lerp_(gradient, 1 - first)
                rms.mul_(math.sqrt(second)).hypot_(math.sqrt(1 - second) * gradient)
                eps = max(self.eps, torch.finfo(rms.dtype).tiny)
                size = (rms * (1 - second**step).rsqrt() + eps) * (1 - first**step)
                parameter.addcdiv_(mean, size, value=lr)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {index: state._asdict() for index, state in enumerate(self.states)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, own in state["state"].items():
            if "exp_avg" in own:  # stored runs may hold PyTorch's state, which is that of minus the gradient
                own = {"step": own["step"], "mean": -own["exp_avg"], "rms": own["exp_avg_sq"].sqrt()}
            for name, tensor in own.items():
                getattr(self.states[index], name).copy_(tensor)

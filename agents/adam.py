"""Adam, as in PyTorch and with the same state. Making one of PyTorch's own imports its compiler, for a second."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_number


class Adam:
    def __init__(
        self, parameters: Sequence[nn.Parameter], lr: float, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        first, second = (check_number("each of betas", beta, 0, 1) for beta in betas)
        if 1 in (first, second):
            raise InputError("betas must be under 1.")
        self.param_groups: list[dict[str, Any]] = [
            {"params": parameters, "lr": lr, "betas": (first, second), "eps": check_number("eps", eps, 0)}
        ]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def __call__(self, policy: nn.Module, record: Record) -> None:
        self.step()

    def step(self) -> None:
        """Uphill, by each parameter's `.grad`."""
        (group,) = self.param_groups
        first, second = group["betas"]
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = self.state[parameter] = self.state[parameter] or first_state(parameter)
                steps = state["step"].add_(1).item()
                mean = state["exp_avg"].lerp_(-gradient, 1 - first)
                square = state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
                size = (square.sqrt() / math.sqrt(1 - second**steps)).add_(group["eps"])
                parameter.addcdiv_(mean, size, value=-group["lr"] / (1 - first**steps))

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {index: self.state[parameter] for index, parameter in enumerate(self.param_groups[0]["params"])}
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.update({self.param_groups[0]["params"][index]: own for index, own in state["state"].items()})


def first_state(parameter: Tensor) -> dict[str, Tensor]:
    steps = torch.zeros((), dtype=torch.float64)
    return {"step": steps, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}

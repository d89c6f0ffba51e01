"""A kernel that gives a value with its first derivative, behind autograd, with the definition to fall back on."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import scaled_by
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.model.checks import checked
from pgtorch.model.entropy import entropy_bonus, entropy_slope
from pgtorch.model.mdp import TabularMDP


class FirstOrder(NamedTuple):
    """What a kernel fills in for a batch of policies. The derivatives have no rows if they are not wanted."""

    value: Array  # [B], with NaN for a policy that it declines
    gradient: Array  # by the policies, with the bonus held fixed
    by_bonus: Array  # which is the occupancy


#: kernel(policies [B, ..., S, A], bonus, found), where each step also earns `bonus` [B, ..., S] unless that is empty.
Kernel: TypeAlias = Callable[[Array, Array, FirstOrder], None]
#: by_definition(pi, members) gives the same values, in differentiable operations, for those members of the batch.
Definition: TypeAlias = Callable[[Tensor, Any], Tensor]


def _first_order(mdp: TabularMDP, entropy: float, kernel: Kernel, batch: Array, differentiate: bool) -> FirstOrder:
    bonus = np.empty((len(batch), 0))
    rows = len(batch) if differentiate else 0
    if entropy:
        totals = np.maximum(batch.sum(-1, keepdims=True), 1e-300)
        policies = torch.from_numpy(batch / totals)
        bonus = entropy_bonus(mdp, entropy, policies).numpy()
    found = FirstOrder(np.empty(len(batch)), np.zeros((rows, *batch.shape[1:])), np.zeros((rows, *bonus.shape[1:])))
    kernel(batch, bonus, found)
    if entropy and differentiate:
        found.gradient[:] += found.by_bonus[..., None] / totals * entropy_slope(mdp, entropy, policies).numpy()
    if mdp.masked:
        found.gradient[:] *= mdp.mask
    return found


class _Shortcut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, problem: tuple[TabularMDP, float, Kernel, Definition, int, bool]) -> Tensor:
        mdp, entropy, kernel, ctx.by_definition, ctx.axes, differentiate = problem
        given = np.ascontiguousarray(pi.numpy())
        batch = given.reshape(-1, *given.shape[-ctx.axes :])
        value, gradient, _ = _first_order(mdp, entropy, kernel, batch, differentiate)
        if math.isnan(value.item() if len(value) == 1 else value.sum()):
            declined = np.isnan(value)
            with torch.set_grad_enabled(differentiate):
                part = torch.from_numpy(batch[declined]).requires_grad_(differentiate)
                result = ctx.by_definition(part, declined)
                value[declined] = result.numpy(force=True)
                if differentiate:
                    gradient[declined] = torch.autograd.grad(result.sum(), part)[0].numpy()
        ctx.save_for_backward(pi)
        ctx.gradient = gradient.reshape(given.shape) if differentiate else None
        return torch.from_numpy(value.reshape(given.shape[: -ctx.axes]))

    @staticmethod
    @not_compiled
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # a higher derivative is coming
            pi = ctx.saved_tensors[0].clone()  # differentiating by pi itself would fire its hooks a second time
            gradient = torch.autograd.grad(ctx.by_definition(pi, slice(None)).sum(), pi, create_graph=True)[0]
            return outer[(..., *[None] * ctx.axes)] * gradient, None
        return scaled_by(outer, ctx.gradient), None


_apply: Callable[..., Tensor] = _Shortcut.apply


def shortcut(
    mdp: TabularMDP, pi: Tensor, entropy: float, kernel: Kernel, by_definition: Definition, axes: int = 2
) -> Tensor:
    """The value of each policy in `pi`, which is on the CPU and has that many `axes` after its batch."""
    if pi.dtype == torch.float64:
        return _apply(pi, (mdp, entropy, kernel, by_definition, axes, pi.requires_grad and torch.is_grad_enabled()))
    exact = checked(mdp, pi).reshape(pi.shape)  # its rounding may be past the kernel's tolerance
    return shortcut(mdp, exact / exact.sum(-1, True), entropy, kernel, by_definition, axes).to(pi.dtype)

"""A softmax over actions that stays on the caller's thread when it is small.

`torch.softmax` wakes OpenMP's spinning pool for any input, which costs milliseconds beside a busy process. This
one also rounds each row the same way whatever batch it is in.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import batched, transformed, unwrapped_apply
from pgtorch._runtime.compiled import Array, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.threads import spread

_ALL = np.ones((0, 0), np.uint8)
_THREADS_FROM = 50_000  # entries


@lean_kernel
def _shift(logits: Array, allowed: Array, result: Array) -> None:
    """Each row less its largest allowed entry. An empty `allowed` allows all; the others become 0."""
    n = logits.shape[-1]
    for start in range(0, logits.size, n):
        row, flags, top = at(logits, start), at(allowed, start), -np.inf
        for a in range(n):
            top = max(top, row[a] if not allowed.size or flags[a] else -np.inf)
        for a in range(n):
            at(result, start)[a] = row[a] - top if not allowed.size or flags[a] else 0.0


@lean_kernel
def _normalise(weights: Array, allowed: Array) -> None:
    n = weights.shape[-1]
    for entry in range(allowed.size):
        at(weights, 0)[entry] *= at(allowed, 0)[entry]
    for start in range(0, weights.size, n):
        row, total = at(weights, start), 0.0
        for a in range(n):
            total += row[a]
        scale = 1 / total
        for a in range(n):
            row[a] *= scale


@lean_kernel
def _pull_back(pi: Array, outer: Array, result: Array) -> None:
    n = pi.shape[-1]
    for start in range(0, pi.size, n):
        row, incoming, mean = at(pi, start), at(outer, start), 0.0
        for a in range(n):
            mean += row[a] * incoming[a]
        for a in range(n):
            at(result, start)[a] = row[a] * (incoming[a] - mean)


def _exponentiate(logits: Array, *rest: Array) -> None:
    *mask, result = rest
    allowed = mask[0].view(np.uint8) if mask else _ALL
    _shift(logits, allowed, result)
    _normalise(np.exp(result, result), allowed)


def _by_rows(step: Callable[..., None], *tensors: Tensor) -> Tensor:
    """The result of step(*rows, result), which takes about 5 ns for each entry."""
    result = np.empty(tensors[0].shape)
    arrays = [np.ascontiguousarray(tensor.numpy()) for tensor in tensors]
    if result.size < _THREADS_FROM:
        step(*arrays, result)
    else:
        rows = [array.reshape(-1, result.shape[-1]) for array in (*arrays, result)]
        spread(lambda first, stop: step(*(part[first:stop] for part in rows)), len(rows[0]), 5 * result.shape[-1])
    return torch.from_numpy(result)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *allowed: Tensor) -> Tensor:
        pi = _by_rows(_exponentiate, logits, *allowed)
        ctx.save_for_backward(pi)
        return pi

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Any:
        (pi,) = ctx.saved_tensors
        if torch.is_grad_enabled() or batched(outer):
            return pi * (outer - (pi * outer).sum(-1, True)), None
        return _by_rows(_pull_back, pi, outer), None


_apply = unwrapped_apply(_Softmax)


def softmax(logits: Tensor, allowed: Tensor | None = None) -> Tensor:
    """exp(logits), normalised over the `allowed` entries of the last axis, and 0 elsewhere."""
    if logits.dtype != torch.float64 or not logits.is_cpu or transformed(logits):
        return torch.softmax(logits if allowed is None else torch.where(allowed, logits, -torch.inf), -1)
    if allowed is None:
        return _apply(logits)
    return _apply(logits, allowed if allowed.shape == logits.shape else allowed.expand(logits.shape))

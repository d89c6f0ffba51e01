"""A softmax over actions that stays on the caller's thread when it is small.

`torch.softmax` wakes OpenMP's spinning pool for any input, which costs milliseconds beside a busy process. This
one also rounds each row the same way whatever batch it is in.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch.compiled import Array, lean_kernel
from pgtorch.host import batched, transformed


@lean_kernel
def _shift(logits: Array, result: Array) -> None:
    for row in range(len(logits)):
        top = logits[row, 0]
        for a in range(logits.shape[1]):
            top = max(top, logits[row, a])
        for a in range(logits.shape[1]):
            result[row, a] = logits[row, a] - top


@lean_kernel
def _normalise(rows: Array) -> None:
    for row in range(len(rows)):
        total = 0.0
        for a in range(rows.shape[1]):
            total += rows[row, a]
        scale = 1 / total
        for a in range(rows.shape[1]):
            rows[row, a] *= scale


@lean_kernel
def _pull_back(pi: Array, outer: Array, result: Array) -> None:
    for row in range(len(pi)):
        mean = 0.0
        for a in range(pi.shape[1]):
            mean += pi[row, a] * outer[row, a]
        for a in range(pi.shape[1]):
            result[row, a] = pi[row, a] * (outer[row, a] - mean)


def _rows(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1, tensor.shape[-1])


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        given = _rows(logits)
        rows = np.empty(given.shape)
        _shift(given, rows)
        _normalise(np.exp(rows, out=rows))
        pi = torch.from_numpy(rows.reshape(logits.shape))
        ctx.save_for_backward(pi)
        return pi

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Tensor:
        (pi,) = ctx.saved_tensors
        if torch.is_grad_enabled() or batched(outer):
            return pi * (outer - (pi * outer).sum(-1, True))  # type: ignore[no-any-return]
        rows = _rows(pi)
        result = np.empty(rows.shape)
        _pull_back(rows, _rows(outer), result)
        return torch.from_numpy(result.reshape(pi.shape))


def softmax(logits: Tensor) -> Tensor:
    """exp(logits), normalised over the last axis."""
    if logits.dtype != torch.float64 or not logits.is_cpu or transformed(logits):
        return torch.softmax(logits, -1)
    pi: Tensor = _Softmax.apply(logits)
    return pi

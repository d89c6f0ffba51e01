"""The distribution over states that a value is averaged over."""

from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from pgtorch._runtime.autograd import float64, gathered
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_count
from pgtorch.model.arrays import as_numbers, check_distribution
from pgtorch.model.mdp import TabularMDP

#: "initial", "uniform", "stationary", a state's index, or a distribution over states [..., S].
Weights: TypeAlias = Any
_NAMES = ("initial", "uniform", "stationary")


def check_weights(weights: Weights) -> None:
    if isinstance(weights, str) and weights not in _NAMES:
        raise InputError(f"weights must be one of {', '.join(_NAMES)}, a state or a distribution, not {weights!r}.")


def is_stationary(weights: Weights) -> bool:
    return isinstance(weights, str) and weights == "stationary"


def fixed_weights(mdp: TabularMDP, weights: Weights, batch: tuple[int, ...] = ()) -> Array | Tensor:
    """The distribution that `weights` names, [1 or B, S]. It is a tensor only if it carries derivatives."""
    n = mdp.n_states
    if isinstance(weights, str):
        check_weights(weights)
        if weights == "uniform":
            return np.full((1, n), 1 / n)
        return mdp.initial[None] if mdp.live else mdp.table.initial[None]
    if np.ndim(weights) == 0:
        index = weights.item() if isinstance(weights, Tensor | np.ndarray) else weights
        return np.eye(1, n, check_count("a state given as weights", index, 0, n - 1))
    values = as_numbers("weights", weights)
    sizes = zip(values.shape[-2::-1], batch[::-1], strict=False)
    if values.shape[-1] != n or values.ndim > len(batch) + 1 or any(own not in (1, size) for own, size in sizes):
        shapes = f"[{n}] or {[*batch, n]}" if batch else f"[{n}]"
        raise InputError(f"weights must have shape {shapes}, not {list(values.shape)}.")
    shape = (*batch, n) if values.ndim > 1 else (n,)
    if isinstance(values, Tensor):
        values = float64(values)
        check_distribution("weights", gathered(values))
        return (values / values.sum(-1, True)).expand(shape).reshape(-1, n)
    check_distribution("weights", values)
    return np.broadcast_to(values / values.sum(-1, keepdims=True), shape).reshape(-1, n).copy()

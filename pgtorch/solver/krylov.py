"""Van der Vorst's BiCGSTAB for x = b + M x. It holds no lock of Python's, so two solves can run at once."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.solver.arithmetic import dot


class Moves(NamedTuple):
    """M by rows: row i has `weights` in the columns `heads`, both at starts[i]:starts[i + 1].

    With no `heads`, every row is full.
    """

    starts: Array
    heads: Array
    weights: Array


@lean_kernel
def subtract_product(moves: Moves, transposed: bool, vector: Array, result: Array) -> None:
    """result = (I − M) vector, or the same with the transpose."""
    starts, heads, weights = at(moves.starts, 0), at(moves.heads, 0), at(moves.weights, 0)
    x, y = at(vector, 0), at(result, 0)
    for i in range(len(vector)):
        y[i] = x[i]
    for i in range(len(vector)):
        own = x[i]
        row = at(weights, starts[i])
        if len(moves.heads) == 0 and transposed:
            for j in range(len(vector)):
                y[j] -= row[j] * own
        elif len(moves.heads) == 0:
            y[i] -= dot(row, x, len(vector))
        elif transposed:
            for link in range(starts[i], starts[i + 1]):
                y[heads[link]] -= weights[link] * own
        else:
            for link in range(starts[i], starts[i + 1]):
                own -= weights[link] * x[heads[link]]
            y[i] = own


@inner_kernel
def _inner(a: Array, b: Array) -> float:
    product: float = dot(at(a, 0), at(b, 0), len(a))
    return product


@lean_kernel
def _iterate(moves: Moves, transposed: bool, shadow: Array, goal: float, steps: int, vectors: Array) -> None:
    x, residual, direction, image, second = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    rho = alpha = omega = 1.0
    for _ in range(steps):
        previous = rho
        rho = _inner(shadow, residual)
        beta = rho / previous * alpha / omega
        for i in range(len(x)):
            direction[i] = residual[i] + beta * (direction[i] - omega * image[i])
        subtract_product(moves, transposed, direction, image)
        alpha = rho / _inner(shadow, image)
        for i in range(len(x)):
            x[i] += alpha * direction[i]
            residual[i] -= alpha * image[i]
        if not _inner(residual, residual) > goal:
            return
        subtract_product(moves, transposed, residual, second)
        omega = _inner(second, residual) / _inner(second, second)
        for i in range(len(x)):
            x[i] += omega * residual[i]
            residual[i] -= omega * second[i]
        if not _inner(residual, residual) > goal:
            return


def bicgstab(moves: Moves, transposed: bool, target: Array, tolerance: float, steps: int) -> Array:
    """It stops once the residual is that share of `target`. If it breaks down, its answer is not finite."""
    vectors = np.zeros((5, len(target)))
    vectors[1] = target
    # The usual shadow, the target itself, breaks down at once where that is uniform or has one state.
    shadow = np.random.default_rng(0).random(len(target))
    _iterate(moves, transposed, shadow, tolerance**2 * np.square(target).sum(), steps, vectors)
    return np.asarray(vectors[0])

"""The rules that change a table's logits."""

import math
from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, inner_kernel, lane_step
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.lanes import fused, root

#: Which rule a stretch runs. With NONE it only measures; any other number is the address of a user's.
NONE, SGD, ADAM, NATURAL = range(4)


class Step(NamedTuple):
    """What a rule sees of an update. Arrays are float64."""

    update: int  # from 0
    pi: Array  # [S, A]
    gradient: Array  # [S, A], uphill, by the logits
    advantages: Array  # [S, A]
    occupancy: Array  # [S]
    memory: Array  # [memory, S, A]: the rule's own, 0 at first


@lane_step
def sgd(logits: Array, step: Step, options: Array) -> None:
    """`options` is the learning rate."""
    theta, gradient, lr = at(logits, 0), at(step.gradient, 0), options[0]
    for entry in range(logits.size):
        theta[entry] = fused(lr, gradient[entry], theta[entry])


@lane_step
def adam(logits: Array, step: Step, options: Array) -> None:
    """`options` are the rate, β₁, β₂, ε and the steps so far. As in PyTorch, the mean is that of minus the gradient."""
    lr, first, second, eps = options[0], options[1], options[2], options[3]
    options[4] += 1
    rate, correction = lr / (1 - math.pow(first, options[4])), 1 / math.sqrt(1 - math.pow(second, options[4]))
    theta, gradient = at(logits, 0), at(step.gradient, 0)
    means, squares = at(step.memory, 0), at(step.memory, logits.size)
    for entry in range(logits.size):
        mean = means[entry] = first * means[entry] - (1 - first) * gradient[entry]
        square = squares[entry] = second * squares[entry] + (1 - second) * gradient[entry] * gradient[entry]
        theta[entry] -= rate * mean / (root(square) * correction + eps)


@inner_kernel
def _within(move: float, limit: float) -> float:
    return limit if move > limit else -limit if move < -limit else move


@inner_kernel
def natural(logits: Array, step: Step, options: Array, allowed: Array, entropy: float, horizon: float) -> None:
    """`options` are those of `NaturalGradient`, in order, then the largest growth and the growth so far."""
    growth, change, span = options[1], options[2], options[3]
    rate = options[0] * options[5]
    if growth > 1 and entropy != 0:
        rate = min(rate, 1 / (horizon * entropy))
    options[5], rate = min(options[5] * growth, options[4]), rate * horizon
    (n_states, n), theta, advantages = logits.shape, at(logits, 0), at(step.advantages, 0)
    for s in range(n_states if entropy != 0 else 0):
        row, pi, mean = at(theta, s * n), at(step.pi, s * n), 0.0
        for a in range(n):
            mean += pi[a] * row[a] if pi[a] > 0 else 0.0
        for a in range(n):
            pull = entropy * (row[a] - mean) if row[a] > -np.inf else 0.0
            row[a] += _within(rate * (advantages[s * n + a] - pull), change)
    for entry in range(logits.size if entropy == 0 else 0):
        theta[entry] += _within(rate * advantages[entry], change)
    for s in range(n_states if span < np.inf else 0):
        row, top = at(theta, s * n), -np.inf
        for a in range(n):
            top = row[a] if row[a] > top and (allowed.size == 0 or allowed[s, a]) else top
        for a in range(n):
            row[a] = -span if -np.inf < row[a] - top < -span else row[a] - top

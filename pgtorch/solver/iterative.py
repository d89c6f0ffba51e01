"""An iterative solve that certifies its answer, for γ ≤ 0.999 where a factor would fill in.

The residual of x = b + M x is held, state by state, to a tiny share of that state's own terms, |b| + M |x|. So x solves
a model whose numbers differ by that share, and a huge reward that a state never meets costs it no accuracy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import batched, check_not_vmapped, one_by_one, take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import unit_of
from pgtorch.solver.krylov import Moves, bicgstab, subtract_product
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System

#: The residual that is certified, as a share of each state's terms.
RESIDUAL = 1e-14
_EFFORT = ((300,) * 6 + (0,) * 2000) * 25  # 0.999 to the power 50,000 is 2e-22


def pattern_of(mdp: TabularMDP) -> tuple[Array, Array]:
    """The starts and heads of `Moves` over the states and the hub."""
    starts = np.append(mdp.table.starts[:: mdp.n_actions], len(mdp.pair))
    return starts, mdp.head.astype(np.uint32)


def try_to_solve(moves: Moves, target: Array, transposed: bool, horizon: float, effort: Sequence[int]) -> Array | None:
    """x = `target` + `moves` x, or the same with the transpose, if it can be certified.

    It expects x to be `horizon` times the target. Each round takes as many steps of BiCGSTAB as its entry of `effort`
    says or, where that is 0, one of plain iteration.
    """
    tolerance = RESIDUAL * (1 + len(target) ** 0.5 / 100)  # a long sum has more rounding

    def residuals(x: Array) -> tuple[Array, Array]:
        """All of them, and only those that are too large."""
        image, terms = np.empty(len(x)), np.empty(len(x))
        subtract_product(moves, transposed, x, image)
        subtract_product(moves, transposed, np.abs(x), terms)
        residual = target - image
        terms = 2 * np.abs(x) - terms + np.abs(target)
        return residual, np.where(np.abs(residual) <= tolerance * terms + 1e-300, 0, residual)

    solution = np.zeros(len(target))
    residual = target
    excess = target
    for steps in effort:
        if not excess.any() or not np.isfinite(excess).all():
            break
        if not steps:
            solution = solution + residual
            residual, excess = residuals(solution)
            continue
        unit = unit_of(excess)
        goal = RESIDUAL * horizon / 3 if excess is target else 1e-10
        better = solution + unit * bicgstab(moves, transposed, excess / unit, goal, steps)
        left = residuals(better)
        if np.abs(left[1]).sum() < np.abs(excess).sum():
            solution, (residual, excess) = better, left
    return None if excess.any() and np.isfinite(excess).all() else solution + residual


def solve_certified(moves: Moves, target: Array, transposed: bool = False, horizon: float = 1.0) -> Array:
    """BiCGSTAB is quick, but can stall on a long cycle. Plain iteration then takes over, which cannot."""
    if (solution := try_to_solve(moves, target, transposed, horizon, _EFFORT)) is None:
        raise InputError("the iterative solver could not certify its answer. Use gamma over 0.999, which eliminates.")
    return solution


class IterativeSystem(System):
    """No episode restarts, so each node's links sum to 1, and L = I − M."""

    cpu_only = True

    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        self.weights = choice * chance
        flows = self.weights.numpy(force=True)[:, : len(mdp.pair)]
        self.moves = [Moves(*mdp.derived(pattern_of), np.ascontiguousarray(row)) for row in flows]

    def values(self, rewards: Tensor) -> Tensor:
        values: Tensor = _Solve.apply(self.weights, rewards, self, False)
        return values

    def visits(self, sources: Tensor) -> Scaled:
        return Scaled(_Solve.apply(self.weights, sources, self, True))

    @not_compiled
    def run(self, targets: Tensor, transposed: bool) -> Tensor:
        if batched(targets):
            return one_by_one(lambda one: self.run(one, transposed), targets)
        cases = zip(self.moves, targets.numpy(force=True), strict=True)
        return torch.tensor(np.reshape([solve_certified(*case, transposed) for case in cases], targets.shape))


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, target: Tensor, system: IterativeSystem, transposed: bool) -> Tensor:
        solution = system.run(target, transposed)
        ctx.save_for_backward(weights, solution)
        ctx.system, ctx.transposed = system, transposed
        return solution

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        check_not_vmapped()
        (weights, solution), graph = ctx.saved_tensors, ctx.system.graph
        dual = _Solve.apply(weights, outer, ctx.system, not ctx.transposed)
        values, visits = (dual, solution) if ctx.transposed else (solution, dual)
        values = pad(values, (0, 1))
        return take(visits, graph.tail) * (take(values, graph.head) - take(values, graph.tail)), dual, None, None

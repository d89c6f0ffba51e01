"""An iterative solve that certifies its answer, for γ ≤ 0.999 where a factor would fill in.

If M ≥ 0 has rows that sum to at most γ, the error of x in x = b + M x is at most its residual over 1 − γ: in the
largest entry, and for the transpose in the sum of entries.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import batched, check_not_vmapped, one_by_one, take
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.mdp import TabularMDP
from pgtorch.scale import unit_of
from pgtorch.solver.krylov import Moves, bicgstab, subtract_product
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System

#: The residual that is certified, as a share of the solution.
RESIDUAL = 1e-14
_EFFORT = (300,) * 6 + (0,) * 50_000  # 0.999 to the latter power is 2e-22


def pattern_of(mdp: TabularMDP) -> tuple[Array, Array]:
    """The starts and heads of `Moves` over the states and the hub."""
    starts = np.append(mdp.table.starts[:: mdp.n_actions], len(mdp.pair))
    return starts, mdp.head.astype(np.uint32)


def try_to_solve(moves: Moves, target: Array, transposed: bool, horizon: float, effort: Sequence[int]) -> Array | None:
    """x = `target` + `moves` x, or the same with the transpose, if it can be certified.

    It expects x to be `horizon` times the target. Each round takes as many steps of BiCGSTAB as its entry of `effort`
    says or, where that is 0, one of plain iteration.
    """
    size, image = np.sum if transposed else np.max, np.empty(len(target))
    solution, residual, left = np.zeros(len(target)), target, size(np.abs(target))
    for steps in effort:
        if not left > RESIDUAL * size(np.abs(solution)):
            break
        change = residual
        if steps:
            expected = size(np.abs(solution)) or left * horizon
            unit, goal = unit_of(residual), max(RESIDUAL * expected / left / 3, RESIDUAL)
            change = unit * bicgstab(moves, transposed, residual / unit, goal, steps)
        subtract_product(moves, transposed, solution + change, image)
        following = target - image
        if not steps or size(np.abs(following)) < left:
            solution, residual, left = solution + change, following, size(np.abs(following))
    return None if left > RESIDUAL * size(np.abs(solution)) else solution + residual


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

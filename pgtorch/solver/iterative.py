"""An iterative solve that certifies its answer, for γ ≤ 0.999 where a factor would fill in.

If M ≥ 0 has rows that sum to at most γ, the error of x in x = b + M x is at most its residual over 1 − γ: in the
largest entry, and for the transpose in the sum of entries.
"""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import batched, check_not_vmapped, one_by_one, take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.threads import serial_blas
from pgtorch.errors import InputError
from pgtorch.mdp import TabularMDP
from pgtorch.scale import unit_of
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System

#: The residual that is certified, as a share of the solution.
RESIDUAL = 1e-14
_ROUNDS, _SWEEPS = 6, 50_000  # 0.999 to that power is 2e-22


def solve_certified(moves: Any, target: Array, transposed: bool = False, horizon: float = 1.0) -> Array:
    """x = `target` + `moves` x, or the same with the transpose. It expects x to be `horizon` times the target.

    BiCGSTAB is quick, but can stall on a long cycle. Plain iteration then takes over, which cannot.
    """
    from scipy.sparse.linalg import LinearOperator, bicgstab

    moves, size = (moves.T, np.sum) if transposed else (moves, np.max)
    operator = LinearOperator(moves.shape, lambda x: x - moves @ x, dtype=float)
    solution, residual, left = np.zeros(len(target)), target, size(np.abs(target))
    for attempt in range(_ROUNDS + _SWEEPS):
        if not left > RESIDUAL * size(np.abs(solution)):
            return solution + residual
        change = residual
        if attempt < _ROUNDS:
            expected = size(np.abs(solution)) if attempt else left * horizon
            unit, goal = unit_of(residual), max(RESIDUAL * expected / left / 3, RESIDUAL)
            with np.errstate(all="ignore"):
                change = unit * bicgstab(operator, residual / unit, rtol=goal, maxiter=300)[0]
        following = target - operator.matvec(solution + change)
        if attempt >= _ROUNDS or size(np.abs(following)) < left:
            solution, residual, left = solution + change, following, size(np.abs(following))
    raise InputError("the iterative solver could not certify its answer. Use gamma over 0.999, which eliminates.")


class IterativeSystem(System):
    """No episode restarts, so each node's links sum to 1, and L = I − M."""

    cpu_only = True

    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        self.weights, count, size = choice * chance, len(mdp.pair), self.graph.size
        pattern = mdp.head, np.append(mdp.table.starts[:: mdp.n_actions], count)
        self.moves = [
            scipy.sparse.csr_array((row[:count], *pattern), shape=(size, size))
            for row in self.weights.numpy(force=True)
        ]

    def values(self, rewards: Tensor) -> Tensor:
        values: Tensor = _Solve.apply(self.weights, rewards, self, False)
        return values

    def visits(self, sources: Tensor) -> Scaled:
        return Scaled(_Solve.apply(self.weights, sources, self, True))

    def run(self, targets: Tensor, transposed: bool) -> Tensor:
        if batched(targets):
            return one_by_one(lambda one: self.run(one, transposed), targets)
        with serial_blas:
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

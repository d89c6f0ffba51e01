"""v_π, q_π, the occupancy, d_π and the bias with their first derivatives, by the steps of `fused`.

A cotangent turns each into a metric of its own, with other weights or other rewards. So the policy gradient theorem
gives its derivative, on the factor that the forward pass has left.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._fast.first_order import is_ordinary
from pgtorch._fast.theorem import (
    Problem,
    Space,
    anchor,
    divide,
    factorise,
    find_action_values,
    find_visits,
    first_root,
    new_space,
    problem_of,
    solve,
    to_gradient,
)
from pgtorch._runtime.autograd import batched, check_not_vmapped, unwrapped_apply
from pgtorch._runtime.compiled import Array, inner_kernel, lean_kernel
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver import WELL_CONDITIONED
from pgtorch.solver.elimination import backward
from pgtorch.solver.graph import reaches_several_classes
from pgtorch.solver.ordering import analyse
from pgtorch.solver.routes import Method, method_for

VALUES, ACTION_VALUES, VISITS, BIAS = range(4)
_MOST_OUTCOMES = 20_000  # past this, the general path's overhead no longer shows
_MOST_WORK = 200_000  # past this, BLAS would use threads of its own, which change the rounding
_LARGEST_BIAS = 1e6  # times the rewards; past it, cancellation needs the general path's care


@lean_kernel
def _forward(problem: Problem, kind: int, pi: Array, weights: Array, whole: Array, kept: Array, result: Array) -> bool:
    """`kept` [S, A] is left with what the derivative needs of q. Returns whether this path can take `pi`."""
    n = len(pi)
    space, no_bonus = divide(problem, n, whole), whole[:0]
    if not factorise(problem, pi, no_bonus, space, first_root(problem), 0.0):
        return False
    if kind >= VISITS and np.isnan(find_visits(problem, space, weights)):
        return False
    if kind == BIAS:
        anchor(problem, pi, no_bonus, space)
    if kind != VISITS:
        find_action_values(problem, space, kept, 1.0)
    mean = 0.0
    if kind == BIAS:
        backward(problem.tree, space.factor, space.values, np.bool_(False))
        for s in range(n):
            mean += space.visits[s] * space.values[s]
    for s in range(n):
        result[s] = space.visits[s] if kind == VISITS else space.values[s] - mean
    return True


@inner_kernel
def _by_rewards(problem: Problem, space: Space, pi: Array, rewards: Array, gradient: Array) -> None:
    """The gradient of Σ_s visits(s) rewards(s), where the rewards do not depend on π."""
    for node in range(len(space.values)):
        space.values[node] = rewards[node] if node < len(pi) else 0.0
    find_action_values(problem, space, gradient, 0.0)
    to_gradient(pi, space.visits, gradient)


@lean_kernel
def _backward(
    problem: Problem, kind: int, pi: Array, outer: Array, whole: Array, kept: Array, result: Array, gradient: Array
) -> None:
    """`gradient` [2, S, A] is zero before, and its first part is the answer."""
    n, space = len(pi), divide(problem, len(pi), whole)
    if kind == VISITS:
        _by_rewards(problem, space, pi, outer, gradient[0])
        return
    total = 0.0
    if kind == BIAS:  # its mean is held at 0, by a d_π that moves too
        _by_rewards(problem, space, pi, result, gradient[1])
        for s in range(n):
            total += outer[s]
    sources = space.values
    for node in range(n + 2):
        sources[node] = 0.0 if node >= n or kind == ACTION_VALUES else outer[node]
        sources[node] -= total * space.visits[node] if kind == BIAS and node < n else 0.0
    for o in range(len(problem.pair) if kind == ACTION_VALUES else 0):
        sources[problem.head[o]] += problem.gamma * problem.probability[o] * outer[problem.pair[o]]
    solve(problem, space, sources, np.bool_(True))
    if kind == BIAS:
        mass = 0.0
        for s in range(n):
            mass += sources[s]
        for s in range(n):
            sources[s] -= mass * space.visits[s]
    for s in range(n):
        for a in range(pi.shape[1]):
            gradient[0, s, a] = kept[s, a]
    to_gradient(pi, sources, gradient[0])
    for s in range(n if kind == BIAS else 0):
        for a in range(pi.shape[1]):
            gradient[0, s, a] -= total * gradient[1, s, a]


class _Declined(Exception):
    pass


class _Quantity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pi: Tensor, task: tuple[TabularMDP, Problem, int, Array, Callable[[Tensor], Tensor]]
    ) -> Tensor:
        mdp, problem, kind, weights, ctx.by_definition = task
        table = np.ascontiguousarray(pi.numpy())
        space, kept = new_space(mdp, problem.gamma), np.empty(table.shape)
        result = np.empty(len(table))
        if not _forward(problem, kind, table, weights, space, kept, result):
            raise _Declined
        if kind == BIAS:
            is_met = (space[len(table) + 2 :][mdp.state] > 0) & (table.ravel()[mdp.pair] > 0)
            if not np.abs(result).max() <= _LARGEST_BIAS * np.abs(problem.reward[is_met]).max():
                raise _Declined
        ctx.save_for_backward(pi)
        ctx.found = mdp, problem, kind, table, space, kept, result
        return torch.from_numpy(np.where(mdp.mask, kept, -np.inf) if kind == ACTION_VALUES else result.copy())

    @staticmethod
    @not_compiled
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        (pi,), higher = ctx.saved_tensors, torch.is_grad_enabled()
        check_not_vmapped()
        if higher or batched(outer):
            with torch.enable_grad():
                pi = pi.clone()  # differentiating by pi itself would fire its hooks a second time
                return torch.autograd.grad(ctx.by_definition(pi), pi, outer, create_graph=higher)[0], None
        mdp, problem, kind, table, space, kept, result = ctx.found
        gradient = np.zeros((2, *table.shape))
        _backward(problem, kind, table, outer.numpy().flatten(), space, kept, result, gradient)
        return torch.from_numpy(gradient[0] * mdp.mask if mdp.masked else gradient[0]), None


_apply = unwrapped_apply(_Quantity)


def quantity(
    mdp: TabularMDP,
    pi: Tensor,
    kind: int,
    gamma: float | None,
    by_definition: Callable[[Tensor], Tensor],
    weights: Any = None,
) -> Tensor:
    """One of the kinds above, discounted or (γ = None) in the long run: by a kernel if it can, else `by_definition`."""
    is_small = pi.ndim == 2 and pi.dtype == torch.float64 and len(mdp.pair) <= _MOST_OUTCOMES
    if not is_small or not is_ordinary(mdp, pi) or isinstance(weights, Tensor):
        return by_definition(pi)
    if gamma is None and not reaches_several_classes(mdp):
        problem = problem_of(mdp.continuing(), 1.0, long_run=True)
    elif gamma is not None and gamma <= WELL_CONDITIONED and method_for(mdp, gamma) is Method.ELIMINATION:
        problem = problem_of(mdp, gamma)
    else:
        return by_definition(pi)
    if len(problem.roots) <= 1 and mdp.derived(analyse).work < _MOST_WORK:
        with suppress(_Declined):
            return _apply(pi, (mdp, problem, kind, mdp.table.initial if weights is None else weights[0], by_definition))
    return by_definition(pi)

"""A metric and its first derivative in one compiled call: the short way for the ordinary case.

It declines a policy that is invalid or, in the long run, has zeros or leaves float64's range. `Chain` takes
those, and all higher derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgtorch.compiled import Array, inner_kernel, lean_kernel, spread
from pgtorch.mdp import TOLERANCE, Table, TabularMDP
from pgtorch.solver import LONGEST_TIME
from pgtorch.solver.analysis import Tree, analyse
from pgtorch.solver.chain import checked
from pgtorch.solver.elimination import backward, differences, eliminate, forward, link_difference
from pgtorch.solver.graph import class_roots, graph_of, reached

#: Values reach 1 / (1 − γ) times the rewards, so up to here subtracting them loses three digits at most.
_SUBTRACT_UP_TO = 0.999


class _Task(NamedTuple):
    gamma: float  # 1 stands for the long run
    entropy: float
    restarts: bool
    root: int  # of the one class that the long run reaches


def _classes(mdp: TabularMDP) -> tuple[Array, Array]:
    """With every action possible: a label for each node's closed class, and the labels of those reached."""
    graph = mdp.derived(graph_of)
    present = (graph.head < graph.size)[None]
    present[0, : len(mdp.pair)] = mdp.table.probability > 0
    present[0, len(mdp.pair) : -graph.size] = mdp.table.initial[graph.restarts] > 0
    present[0, -1] = not mdp.terminated.any()
    root = class_roots(graph, present, np.arange(graph.size))[0]
    return root, np.unique(root[reached(graph, present, mdp.table.initial[None] > 0)[0] & (root < graph.size)])


def reaches_several_classes(mdp: TabularMDP) -> bool:
    """Whether a policy with no zeros can end in more than one closed class of the continuing task."""
    return len((_classes(mdp) if mdp.live else mdp.derived(_classes))[1]) > 1


def _long_run_roots(mdp: TabularMDP) -> tuple[Array, int]:
    """The last node of each closed class to be eliminated, and that of the class reached."""
    (label, (end,)), backwards = mdp.derived(_classes), np.argsort(-mdp.derived(analyse).rank)
    labels, firsts = np.unique(label[backwards], return_index=True)
    return backwards[firsts[labels < len(label)]], int(backwards[firsts[labels == end][0]])


@inner_kernel
def _assemble(tree: Tree, table: Table, task: _Task, pi: Array, factor: Array, rewards: Array) -> bool:
    """Add the states' links to the factor and find r_π + τH. Returns whether this path can take `pi`."""
    n_states, n_actions = pi.shape
    leaks = len(tree.slots) - n_states - 1
    for s in range(n_states):
        total = reward = 0.0
        for a in range(n_actions):
            if not (pi[s, a] > 0 or (pi[s, a] == 0 and task.gamma < 1)):
                return False
            total += pi[s, a]
        if abs(total - 1) > TOLERANCE:
            return False
        for a in range(n_actions):
            share = pi[s, a] / total
            for o in range(np.uint64(table.starts[s * n_actions + a]), np.uint64(table.starts[s * n_actions + a + 1])):
                weight = share * table.probability[o]
                factor[tree.slots[o]] += task.gamma * weight
                reward += weight * table.reward[o]
            if task.entropy != 0 and share > 0:
                reward -= task.entropy * share * np.log(share)
        factor[tree.slots[leaks + s]] += 1 - task.gamma
        rewards[s] = reward
    return True


@inner_kernel
def _gradient(
    tree: Tree, table: Table, task: _Task, pi: Array, visits: Array, values: Array, rows: Array, result: Array
) -> None:
    """∂J/∂π(a|s) = visits(s) · advantage(s, a). With `rows` of differences, it never subtracts two values."""
    n_states, n_actions = pi.shape
    for s in range(n_states):
        total, likeliest = 0.0, 0
        for a in range(n_actions):
            total += pi[s, a]
            likeliest = a if pi[s, a] > pi[s, likeliest] else likeliest
        for a in range(n_actions):
            q = 0.0
            for o in range(np.uint64(table.starts[s * n_actions + a]), np.uint64(table.starts[s * n_actions + a + 1])):
                if task.gamma > _SUBTRACT_UP_TO:
                    step = link_difference(tree, rows, o)
                else:
                    step = values[n_states if table.terminated[o] else table.next_state[o]]
                q += table.probability[o] * (table.reward[o] + task.gamma * step)
            if task.entropy != 0 and pi[s, a] > 0:
                q -= task.entropy * (np.log(pi[s, a] / total) + 1)
            result[s, a] = q
        # Measured from the likeliest action, its own tiny advantage is not lost to rounding.
        reference, mean = result[s, likeliest], 0.0
        for a in range(n_actions):
            result[s, a] -= reference
            mean += pi[s, a] * result[s, a]
        mean, scale = mean / total, visits[s] / total
        for a in range(n_actions):
            result[s, a] = scale * (result[s, a] - mean)


@inner_kernel
def _solve(tree: Tree, factor: Array, vector: Array, transposed: bool) -> None:
    forward(tree, factor, vector, np.bool_(transposed))
    backward(tree, factor, vector, np.bool_(transposed))


@lean_kernel
def _evaluate(
    tree: Tree, table: Table, restarts: Array, roots: Array, settings: tuple[float, float, bool, int],
    pi: Array, weights: Array, value: Array, gradient: Array, space: Array, blocks: int,
) -> None:  # fmt: skip
    """Fill `value` [B], with NaN where it declines, and `gradient` [B, S, A] unless that is empty."""
    task, n = _Task(*settings), pi.shape[1]
    leaks, vectors, panels = len(tree.slots) - n - 1, 2 * (n + 2), 2 * (n + 2) + 2 * tree.half
    rewards, visits, factor = space[: n + 2], space[n + 2 : vectors], space[vectors:panels]
    rest, rows = space[panels : panels + blocks], space[panels + blocks :]
    for member in range(len(pi)):
        value[member] = np.nan
        for entry in range(panels + blocks):
            space[entry] = 0
        if not _assemble(tree, table, task, pi[member], factor, rewards):
            continue
        for link in range(len(restarts) if task.restarts else 0):
            factor[tree.slots[len(table.reward) + link]] += table.initial[restarts[link]]
        factor[tree.slots[leaks + n]] += 0 if task.restarts else 1
        for root in roots:
            factor[tree.slots[leaks + root]] += 1
        eliminate(tree, factor, rest)
        if task.gamma < 1:
            for s in range(n):
                visits[s] = weights[member % len(weights), s]
            _solve(tree, factor, visits, True)
        elif not _long_run_visits(tree, factor, task.root, visits):
            continue
        objective = 0.0
        for s in range(n):
            objective += visits[s] * rewards[s]
        value[member] = objective
        if len(gradient):
            for s in range(n if task.gamma == 1 else 0):
                rewards[s] -= objective
            forward(tree, factor, rewards, np.bool_(False))
            if task.gamma > _SUBTRACT_UP_TO:
                differences(tree, factor, rewards, rows, rows[tree.half :])
            else:
                backward(tree, factor, rewards, np.bool_(False))
            _gradient(tree, table, task, pi[member], visits, rewards, rows, gradient[member])


@inner_kernel
def _long_run_visits(tree: Tree, factor: Array, root: int, visits: Array) -> bool:
    """Fill `visits` with d_π, unless the time to reach a root is too long for float64."""
    n = len(visits) - 2
    visits[: n + 1] = 1
    _solve(tree, factor, visits, False)
    for node in range(n + 1):
        if not visits[node] < LONGEST_TIME:
            return False
        visits[node] = node == root
    backward(tree, factor, visits, np.bool_(True))
    total = 0.0
    for s in range(n):
        total += visits[s]
    for s in range(n):
        visits[s] /= total
    return True


_NO_ROOTS, _NO_WEIGHTS = np.zeros(0, np.int64), np.zeros((0, 0))


def _first_order(
    mdp: TabularMDP, pi: Array, gamma: float, entropy: float, weights: Array, differentiate: bool
) -> tuple[Array, Array]:
    analysis, table, restarts = mdp.derived(analyse), mdp.table, mdp.derived(graph_of).restarts
    tree, blocks = analysis.tree, analysis.block_space
    roots, root = mdp.derived(_long_run_roots) if gamma == 1 else (_NO_ROOTS, 0)
    value, gradient = np.empty(len(pi)), np.empty((len(pi) if differentiate else 0, *pi.shape[1:]))
    size = 2 * (mdp.n_states + 2) + 2 * tree.half + blocks
    size += tree.half + analysis.square_space if differentiate and gamma > _SUBTRACT_UP_TO else 0
    settings = gamma, entropy, mdp.restarts, root

    def task(first: int, stop: int) -> None:
        own = weights if len(weights) < 2 else weights[first:stop]
        results = value[first:stop], gradient[first:stop]
        _evaluate(tree, table, restarts, roots, settings, pi[first:stop], own, *results, np.empty(size), blocks)

    spread(task, len(pi), analysis.work)
    return value, gradient


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pi: Tensor, problem: Any) -> Tensor:
        mdp, gamma, entropy, weights, ctx.general, differentiate = problem
        batch = np.ascontiguousarray(pi.numpy(force=True)).reshape(-1, *pi.shape[-2:])
        value, gradient = _first_order(mdp, batch, gamma, entropy, weights, differentiate)
        if (declined := np.isnan(value)).any():
            with torch.set_grad_enabled(differentiate):
                part = torch.from_numpy(batch[declined]).requires_grad_(differentiate)
                result = ctx.general(part, declined)
                value[declined] = result.numpy(force=True)
                if differentiate:
                    gradient[declined] = torch.autograd.grad(result.sum(), part)[0].numpy()
        ctx.save_for_backward(pi)
        ctx.gradient = gradient
        return torch.from_numpy(value.reshape(pi.shape[:-2]))

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # a higher derivative is coming
            (pi,) = ctx.saved_tensors
            gradient = torch.autograd.grad(ctx.general(pi, slice(None)).sum(), pi, create_graph=True)[0]
        else:
            gradient = torch.from_numpy(ctx.gradient.reshape(outer.shape + ctx.gradient.shape[1:]))
        return (outer[..., None, None] if outer.ndim else outer) * gradient, None


def fused(
    mdp: TabularMDP, pi: Tensor, gamma: float, entropy: float, weights: Array | None,
    general: Callable[[Tensor, Any], Tensor],
) -> Tensor:  # fmt: skip
    """v̄ for `weights` [1 or B, S] and γ < 1, or r̄ of a continuing task for γ = 1. `pi` is on the CPU.

    `general(pi, members)` must give the same for those members of the batch, through `Chain`.
    """
    differentiate = pi.requires_grad and torch.is_grad_enabled()
    problem = mdp, gamma, entropy, _NO_WEIGHTS if weights is None else weights, general, differentiate
    if pi.dtype == torch.float64:
        value: Tensor = _Fused.apply(pi, problem)
        return value
    exact = checked(mdp, pi).reshape(pi.shape)  # its rounding may be past the kernel's tolerance
    return fused(mdp, exact / exact.sum(-1, True), gamma, entropy, weights, general).to(pi.dtype)

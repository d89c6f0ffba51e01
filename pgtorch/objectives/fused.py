"""A metric and its first derivative in one compiled call: the short way for the ordinary case.

It declines a policy that is invalid or, in the long run, has zeros or leaves float64's range. `Chain` takes
those, and all higher derivatives.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.threads import spread
from pgtorch.arrays import TOLERANCE
from pgtorch.entropy import NEGLIGIBLE
from pgtorch.mdp import Table, TabularMDP
from pgtorch.objectives.shortcut import Definition, shortcut
from pgtorch.solver import LONGEST_TIME
from pgtorch.solver.elimination import backward, differences, eliminate, forward, link_difference
from pgtorch.solver.graph import Graph, closed_classes, graph_of
from pgtorch.solver.ordering import Tree, analyse

#: Values reach 1 / (1 − γ) times the rewards, so up to here subtracting them loses three digits at most.
_SUBTRACT_UP_TO = 0.999


class _Task(NamedTuple):
    gamma: float  # 1 stands for the long run
    entropy: float
    restarts: bool
    root: int  # of the one class that the long run reaches


def _long_run_roots(mdp: TabularMDP) -> tuple[Array, int]:
    """The last node of each closed class to be eliminated, and that of the class reached."""
    (label, (end,)), backwards = mdp.derived(closed_classes), np.argsort(-mdp.derived(analyse).rank)
    labels, firsts = np.unique(label[backwards], return_index=True)
    return backwards[firsts[labels < len(label)]], int(backwards[firsts[labels == end][0]])


@inner_kernel
def _log_share(row: Pointer, n_actions: int, a: int, scale: float) -> float:
    """log π(a|s), as `log_policy` takes it."""
    if row[a] * scale <= 0.75:
        return math.log(row[a] * scale) if row[a] * scale > NEGLIGIBLE else 0.0
    others = 0.0
    for other in range(n_actions):
        others += row[other] if other != a else 0.0
    return math.log1p(-others * scale)


@inner_kernel
def _assemble(tree: Tree, table: Table, pairs: Array, task: _Task, pi: Array, factor: Array, rewards: Array) -> bool:
    """Add the states' links to the factor and find r_π + τH. Returns whether this path can take `pi`."""
    (n_states, n_actions), pair, slots = pi.shape, at(pairs, 0), at(tree.slots, 0)
    leaks, starts = at(slots, len(tree.slots) - n_states - 1), at(table.starts, 0)
    probability, paid, links = at(table.probability, 0), at(table.reward, 0), at(factor, 0)
    for s in range(n_states):
        row, total, least = at(pi, s * n_actions), 0.0, 1.0
        for a in range(n_actions):
            total += row[a]
            if starts[s * n_actions + a] < starts[s * n_actions + a + 1]:
                least = min(least, row[a])
            elif row[a] != 0:  # the action is not allowed
                return False
        if not abs(total - 1) <= TOLERANCE or least < 0 or (least == 0 and task.gamma == 1):
            return False
        scale, reward = 1 / total, 0.0
        for o in range(starts[s * n_actions], starts[(s + 1) * n_actions]):
            weight = scale * row[pair[o] - s * n_actions] * probability[o]
            links[slots[o]] += task.gamma * weight
            reward += weight * paid[o]
        for a in range(n_actions if task.entropy != 0 else 0):
            reward -= task.entropy * scale * row[a] * _log_share(row, n_actions, a, scale)
        links[leaks[s]] += 1 - task.gamma
        rewards[s] = reward
    return True


@inner_kernel
def _action_values(
    tree: Tree, graph: Graph, table: Table, pairs: Array, gamma: float, values: Array, rows: Array, result: Array
) -> None:
    """q, up to a constant in each state. Near γ = 1 it uses `rows` of differences and never subtracts two values."""
    q, pair, head, x = at(result, 0), at(pairs, 0), at(graph.head, 0), at(values, 0)
    for entry in range(result.size):
        q[entry] = 0
    for o in range(len(pairs)):
        step = link_difference(tree, rows, o) if gamma > _SUBTRACT_UP_TO else x[head[o]]
        q[pair[o]] += table.probability[o] * (table.reward[o] + gamma * step)


@inner_kernel
def _to_gradient(pi: Array, visits: Array, entropy: float, result: Array) -> None:
    """Turn q into ∂J/∂π(a|s) = visits(s) · advantage(s, a)."""
    n_states, n_actions = pi.shape
    for s in range(n_states):
        row, q, total = at(pi, s * n_actions), at(result, s * n_actions), 0.0
        for a in range(n_actions):
            total += row[a]
        scale = 1 / total
        for a in range(n_actions if entropy != 0 else 0):
            q[a] -= entropy * (_log_share(row, n_actions, a, scale) if row[a] * scale > NEGLIGIBLE else -1.0)
        # Centring twice keeps the tiny advantage of a nearly certain action, which once would round away.
        for factor in (1.0, visits[s] * scale):
            mean = 0.0
            for a in range(n_actions):
                mean += row[a] * q[a]
            mean *= scale
            for a in range(n_actions):
                q[a] = factor * (q[a] - mean)


@inner_kernel
def _solve(tree: Tree, factor: Array, vector: Array, transposed: bool) -> None:
    forward(tree, factor, vector, np.bool_(transposed))
    backward(tree, factor, vector, np.bool_(transposed))


@lean_kernel
def _evaluate(
    tree: Tree, graph: Graph, table: Table, pairs: Array, roots: Array, settings: tuple[float, float, bool, int],
    pi: Array, weights: Array, value: Array, gradient: Array, space: Array, blocks: int,
) -> None:  # fmt: skip
    """Fill `value` [B], with NaN where it declines, and `gradient` [B, S, A] unless that is empty."""
    task, n = _Task(*settings), pi.shape[1]
    leaks, vectors, panels = len(tree.slots) - n - 1, 2 * (n + 2), 2 * (n + 2) + 2 * tree.half
    rewards, visits, factor = space[: n + 2], space[n + 2 : vectors], space[vectors:panels]
    rest, rows = space[panels : panels + blocks], space[panels + blocks :]
    for member in range(len(pi)):
        value[member] = np.nan
        space[: panels + blocks] = 0
        if not _assemble(tree, table, pairs, task, pi[member], factor, rewards):
            continue
        for link in range(len(graph.restarts) if task.restarts else 0):
            factor[tree.slots[len(table.reward) + link]] += table.initial[graph.restarts[link]]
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
            _action_values(tree, graph, table, pairs, task.gamma, rewards, rows, gradient[member])
            _to_gradient(pi[member], visits, task.entropy, gradient[member])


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
    mdp: TabularMDP, gamma: float, entropy: float, weights: Array, pi: Array, differentiate: bool
) -> tuple[Array, Array]:
    analysis, table, graph = mdp.derived(analyse), mdp.table, mdp.derived(graph_of)
    tree, blocks = analysis.tree, analysis.block_space
    roots, root = mdp.derived(_long_run_roots) if gamma == 1 else (_NO_ROOTS, 0)
    value, gradient = np.empty(len(pi)), np.empty((len(pi) if differentiate else 0, *pi.shape[1:]))
    size = 2 * (mdp.n_states + 2) + 2 * tree.half + blocks
    size += tree.half + analysis.square_space if differentiate and gamma > _SUBTRACT_UP_TO else 0
    settings = gamma, entropy, mdp.restarts, root

    def task(first: int, stop: int) -> None:
        own = weights if len(weights) < 2 else weights[first:stop]
        results = value[first:stop], gradient[first:stop]
        _evaluate(tree, graph, table, mdp.pair, roots, settings, pi[first:stop], own, *results, np.empty(size), blocks)

    spread(task, len(pi), analysis.work)
    if mdp.masked:
        gradient *= mdp.mask
    return value, gradient


def fused(
    mdp: TabularMDP, pi: Tensor, gamma: float, entropy: float, weights: Array | None, by_definition: Definition
) -> Tensor:
    """v̄ for `weights` [1 or B, S] and γ < 1, or r̄ of a continuing task for γ = 1."""
    weights = _NO_WEIGHTS if weights is None else weights
    return shortcut(mdp, pi, partial(_first_order, mdp, gamma, entropy, weights), by_definition)

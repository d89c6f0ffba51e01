"""The discounted objective by the textbook's two linear solves, in NumPy, where `method_for` prefers them.

v = r_π + γ P_π v,    ρ = d + γ P_πᵀ ρ,    ∂v̄/∂π(a|s) = ρ(s) (q(s, a) − v(s)).
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import torch

from pgtorch._fast.first_order import FirstOrder
from pgtorch._fast.theorem import to_gradient
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.threads import serial_blas, spread
from pgtorch.errors import RunError
from pgtorch.model.checks import checked
from pgtorch.model.entropy import entropy_bonus
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.improvement import MAX_ITERATIONS
from pgtorch.solver.iterative import RESIDUAL, pattern_of, solve_certified, try_to_solve
from pgtorch.solver.krylov import Moves
from pgtorch.solver.routes import Method, method_for


def _moves(mdp: TabularMDP) -> Any:
    """P [S·A, S + 1]."""
    table, shape = mdp.table, (mdp.mask.size, mdp.n_states + 1)
    index = np.int32 if len(mdp.pair) < 2**31 else np.int64
    return scipy.sparse.csr_array((table.probability, mdp.head.astype(index), table.starts.astype(index)), shape=shape)


def _dense_moves(mdp: TabularMDP) -> Array:
    """P [S, A, S]. Where every next state is listed in order, that is the table itself."""
    n = mdp.n_states
    is_full = (np.diff(mdp.table.starts) == n).all() and (mdp.head.reshape(-1, n) == np.arange(n)).all()
    return np.reshape(mdp.table.probability if is_full else _moves(mdp)[:, :n].toarray(), (n, -1, n))


class Solution:
    """`values` and `q` for one policy and, given `weights`, its `visits`."""

    def __init__(self, mdp: TabularMDP, pi: Array, gamma: float, bonus: Array, weights: Array | None = None) -> None:
        rewards, pi = mdp.mean_rewards, pi / np.einsum("sa->s", pi)[:, None]
        paid = np.einsum("sa,sa->s", pi, rewards)
        if len(bonus):
            paid += bonus
        vectors = [paid] if weights is None else [paid, weights]
        solve = _by_dense_rows if method_for(mdp, 0.0) is Method.LAPACK else _by_sparse_rows
        following = solve(mdp, pi, gamma, vectors)
        self.values, self.visits = vectors[0][: len(pi)], vectors[-1][: len(pi)]
        self.q = rewards + gamma * following.reshape(pi.shape)


def _by_sparse_rows(mdp: TabularMDP, pi: Array, gamma: float, vectors: list[Array]) -> Any:
    """Solve for the values, and any visits, in place. Returns each pair's mean next value."""
    moves = mdp.derived(_moves)
    flows = np.repeat(gamma * pi.ravel(), np.diff(moves.indptr))
    flows *= moves.data
    chain = Moves(*mdp.derived(pattern_of), flows)

    def task(first: int, stop: int) -> None:
        for k in range(first, stop):
            vectors[k] = solve_certified(chain, np.append(vectors[k], 0.0), k == 1, 1 / (1 - gamma))

    spread(task, len(vectors), 50 * len(flows))
    return moves @ vectors[0]


def _by_dense_rows(mdp: TabularMDP, pi: Array, gamma: float, vectors: list[Array]) -> Any:
    """The same for dense moves. Products go state by state, so that threads change no bit.

    A dense chain mostly mixes within a few steps, and then iterating takes a fraction of the time of LAPACK's factor.
    """
    n = len(pi)
    moves, shares = mdp.derived(_dense_moves), gamma * pi[:, None]
    matrix, following = np.empty((n, 1, n)), np.empty(pi.shape)
    chain = Moves(np.arange(n + 1) * n, np.zeros(0, np.uint32), matrix.ravel())
    solutions: list[Any] = [None] * len(vectors)

    def assemble(first: int, stop: int) -> None:
        np.matmul(shares[first:stop], moves[first:stop], out=matrix[first:stop])

    def iterate(first: int, stop: int) -> None:
        for k in range(first, stop):
            solutions[k] = try_to_solve(chain, vectors[k], k == 1, 1 / (1 - gamma), (n // 40, n // 80, n // 80))

    def look_ahead(first: int, stop: int) -> None:
        np.matmul(moves[first:stop], vectors[0], out=following[first:stop])

    with serial_blas:
        spread(assemble, n, moves[0].size / 2)
        spread(iterate, len(vectors), 4 * matrix.size)
        if any(solution is None for solution in solutions):
            factors = scipy.linalg.lu_factor((np.eye(n) - matrix[:, 0]).T, overwrite_a=True, check_finite=False)
        for k, solution in enumerate(solutions):
            vectors[k] = scipy.linalg.lu_solve(factors, vectors[k], 1 - k) if solution is None else solution
        spread(look_ahead, n, moves[0].size / 2)
    return following


def _bonus(mdp: TabularMDP, entropy: float, pi: Array) -> Array:
    return entropy_bonus(mdp, entropy, torch.from_numpy(pi)).numpy() if entropy else np.zeros(0)


def first_order(mdp: TabularMDP, gamma: float, weights: Array, pi: Array, bonus: Array, found: FirstOrder) -> None:
    differentiate = len(found.gradient) > 0
    for member, table in enumerate(checked(mdp, torch.from_numpy(pi)).numpy()):
        start = weights[member % len(weights)]
        solution = Solution(mdp, table, gamma, bonus[member], start if differentiate else None)
        found.value[member] = (start * solution.values).sum()
        if differentiate:
            found.gradient[member], found.by_bonus[member] = solution.q, solution.visits[: bonus.shape[1]]
            to_gradient(table, solution.visits, found.gradient[member])


def advantages(mdp: TabularMDP, gamma: float, entropy: float, pi: Array) -> Array:
    result = np.empty(pi.shape)
    for member, table in enumerate(pi / pi.sum(-1, keepdims=True)):
        result[member] = Solution(mdp, table, gamma, _bonus(mdp, entropy, table)).q
        to_gradient(table, np.ones(len(table)), result[member])
    return np.asarray(result * mdp.mask)


def best_policy(mdp: TabularMDP, gamma: float, entropy: float) -> Array:
    """Policy iteration, or its soft form, until no state gains more than the solver's error in that state."""
    pi, rewards = mdp.mask / mdp.mask.sum(-1, keepdims=True), mdp.table.reward
    may_cancel = rewards.min() < 0 and (rewards.max() > 0 or entropy > 0)
    in_size, seen = mdp.paying(np.abs(rewards)), set()
    for iteration in range(MAX_ITERATIONS):
        bonus = _bonus(mdp, entropy, pi)
        solution = Solution(mdp, pi, gamma, bonus)
        sizes = Solution(in_size, pi, gamma, bonus).values if may_cancel else np.abs(solution.values)
        q = np.where(mdp.mask, solution.q, -np.inf)
        top = q.max(-1, keepdims=True)
        greedy = np.exp((q - top) / entropy) if entropy else np.arange(mdp.n_actions) == q.argmax(-1)[:, None]
        rise = top[:, 0] + entropy * np.log(greedy.sum(-1)) - solution.values
        better = (rise > 10 * RESIDUAL * (sizes + entropy) + 1e-290) & ~mdp.terminal_states()
        changed = better | bool(entropy or not iteration)  # a tie keeps its action, or it might go round for ever
        pi[changed] = greedy[changed] / greedy[changed].sum(-1, keepdims=True)
        if iteration and (not better.any() or hash(pi.tobytes()) in seen):  # only rounding brings a policy back
            return np.asarray(pi)
        seen.add(hash(pi.tobytes()))
    raise RunError(f"policy iteration did not settle in {MAX_ITERATIONS:,} steps.")

"""The definitions, in high-precision arithmetic and by a plain linear solve. It shares no code with the solver.

The long run is Abel's limit: as γ → 1, v_γ = g / (1 − γ) + h + O(1 − γ), for every finite chain.
"""

import numpy as np
import scipy.sparse
import torch
from mpmath import exp, mp, mpf


def _exact(array):
    return np.vectorize(mpf, otypes=[object])(np.asarray(array, float))


def _floats(array):
    return torch.tensor(np.asarray(array, float))


def _solve(matrix, vector):
    rows = np.column_stack([matrix, vector])
    for k in range(len(rows)):
        rows[k] /= rows[k, k]
        for i in np.flatnonzero(rows[:, k] != 0):
            if i != k:
                rows[i] -= rows[k] * rows[i, k]
    return rows[:, -1]


def _evaluate(mdp, logits, gamma, restarts, entropy=0):
    """v, the occupancy, and the gradient of their objective by the logits."""
    table, (n, m) = mdp.table, logits.shape
    moves, rewards, start = _exact(np.zeros((n * m, n))), _exact(np.zeros(n * m)), _exact(table.initial)
    start /= start.sum()
    for pair in range(n * m):
        span = slice(*table.starts[pair : pair + 2])
        chances = _exact(table.probability[span])
        for p, following, reward, ends in zip(
            chances / chances.sum(), table.next_state[span], table.reward[span], table.terminated[span], strict=True
        ):
            rewards[pair] += p * reward
            if not ends:
                moves[pair, following] += p
            elif restarts:
                moves[pair] += start * p
    pi = np.vectorize(exp)(logits)
    pi /= pi.sum(1, keepdims=True)
    rewards = rewards.reshape(n, m) - np.vectorize(lambda p: entropy * mp.log(p or 1))(pi)
    matrix = _exact(np.eye(n)) - (pi[..., None] * moves.reshape(n, m, n)).sum(1) * gamma
    values, visits = _solve(matrix, (pi * rewards).sum(1)), _solve(matrix.T, start)
    q = rewards + (moves @ values).reshape(n, m) * gamma
    return values, visits, visits[:, None] * pi * (q - values[:, None]), start @ values


def discounted(mdp, logits, gamma, entropy=0):
    """v̄ from the start distribution, its gradient, v and the occupancy."""
    with mp.workdps(60):
        values, visits, gradient, value = _evaluate(mdp, _exact(logits), mpf(gamma), False, entropy)
        return tuple(map(_floats, (value, gradient, values, visits)))


def long_run(mdp, logits, digits=100, entropy=0):
    """r̄, its gradient, d and the bias. 10^digits must dwarf every time in the chain."""
    with mp.workdps(3 * digits):
        leak = mpf(10) ** -digits
        values, visits, gradient, value = _evaluate(mdp, _exact(logits), 1 - leak, True, entropy)
        bias = _evaluate(mdp, _exact(logits), 1 - 2 * leak, True, entropy)[0] * 2 - values
        return tuple(map(_floats, (value * leak, gradient * leak, visits * leak, bias)))


def long_run_curvature(mdp, logits, direction, digits):
    """The Hessian of r̄ times a direction, by a central difference of the gradient."""
    with mp.workdps(3 * digits):
        leak, step = mpf(10) ** -digits, mpf(10) ** -30
        ahead, behind = (
            _evaluate(mdp, _exact(logits) + _exact(direction) * h, 1 - leak, True)[2] for h in (step, -step)
        )
        return _floats((ahead - behind) * (leak / (2 * step)))


def tables(mdp, restarts=False):
    """Dense float64 moves [S, A, S], which leave out what terminates unless it `restarts`, and rewards [S, A]."""
    table, n = mdp.table, mdp.n_states
    moves, rewards = np.zeros((n * mdp.n_actions, n + 1)), np.zeros(n * mdp.n_actions)
    np.add.at(moves, (mdp.pair, np.where(table.terminated, n, table.next_state)), table.probability)
    np.add.at(rewards, mdp.pair, table.probability * table.reward)
    return (moves[:, :n] + restarts * moves[:, n:] * table.initial).reshape(n, -1, n), rewards.reshape(n, -1)


def by_value_iteration(mdp, gamma, over_actions, sweeps=3000):
    """v̄ of the best policy (np.max) or the uniform one (np.mean). With no `gamma`, r̄, by a lazy chain's growth."""
    moves, rewards = tables(mdp, restarts=gamma is None)
    moves, values = scipy.sparse.csr_array(moves.reshape(-1, mdp.n_states)), np.zeros(mdp.n_states)
    for _ in range(sweeps):
        growth = over_actions(rewards + (gamma or 1) * (moves @ values).reshape(rewards.shape), axis=1) - values
        values += growth if gamma else growth / 2
    return mdp.table.initial @ (values if gamma else growth)


def traced_gradient(mdp, pi, trace):
    """Σ d ∇π q with q discounted by `trace`, by the logits, on a chain with one class: Baxter and Bartlett's ∇_β."""
    moves, rewards = tables(mdp, restarts=True)
    chain, identity = np.einsum("sa,sat->st", pi, moves), np.eye(mdp.n_states)
    shares = np.linalg.solve((identity - chain + 1).T, np.ones(mdp.n_states))
    values = np.linalg.solve(identity - trace * chain, (pi * rewards).sum(1))
    return shares[:, None] * pi * (rewards + trace * moves @ values - values[:, None])

"""Small problems from the literature. Each function makes the Gymnasium environment of that name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pgtorch.envs.grid import MOVES, neighbours
from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.model.arrays import TOLERANCE, as_array
from pgtorch.model.mdp import Grid, TabularMDP

_MAX_OUTCOMES = 50_000_000


def _deterministic(next_state: Any, reward: Any, initial: Any, terminated: Any = False) -> TabularMDP:
    """From next states, rewards and terminations that broadcast to [S, A]."""
    columns = np.broadcast_arrays(*np.indices(np.shape(next_state)), 1.0, next_state, reward, terminated)
    return TabularMDP.from_outcomes(*map(np.ravel, columns), initial)  # type: ignore[call-arg]


def sutton_barto_grid(render_mode: str | None = None) -> TabularEnv:
    """Sutton and Barto's example 3.5: a 5 × 5 grid with two cells that pay and throw the agent elsewhere.

    Actions: up, right, down, left. Rewards: 10 at A (state 1, on to 21), 5 at B (state 3, on to 13), and −1 for
    bumping the edge. Start: uniform. Termination: none.
    """
    grid = Grid((".T.T.", *["....."] * 4), MOVES[:4])
    target = neighbours(grid)
    next_state = np.where(target < 0, np.arange(25)[:, None], target)
    reward = -1.0 * (target < 0)
    next_state[1], reward[1], next_state[3], reward[3] = 21, 10, 13, 5
    mdp = _deterministic(next_state, reward, np.full(25, 1 / 25))
    mdp.grid = grid
    return TabularEnv(mdp, render_mode)


def short_corridor(render_mode: str | None = None) -> TabularEnv:
    """Sutton and Barto's example 13.1: three states that look alike to a linear policy, and a goal.

    Actions: left, right; they are swapped in state 1. Rewards: −1 a step. Start: state 0. Termination: right
    from state 2.
    """
    mdp = _deterministic([[0, 1], [2, 0], [1, 2]], -1.0, [1, 0, 0], [[0, 0], [0, 0], [0, 1]])
    mdp.features = np.ones((3, 1))
    return TabularEnv(mdp, render_mode)


def kakade(render_mode: str | None = None) -> TabularEnv:
    """Kakade's two states, on which plain ascent of r̄ rests on a plateau.

    Actions: stay, switch. Rewards: staying pays 1 in state 0 and 2 in state 1. Start: uniform. Termination: none.
    """
    return TabularEnv(_deterministic([[0, 1], [1, 0]], [[1, 0], [2, 0]], [0.5, 0.5]), render_mode)


def dadashi(render_mode: str | None = None) -> TabularEnv:
    """The two states and two actions whose value polytope Dadashi et al. draw, for γ = 0.9.

    Start: uniform. Termination: none.
    """
    transitions = [[[0.7, 0.3], [0.99, 0.01]], [[0.2, 0.8], [0.99, 0.01]]]
    mdp = TabularMDP.from_arrays(transitions, [[-0.45, -0.1], [0.5, 0.5]], order="state-first")
    return TabularEnv(mdp, render_mode)


def chain(length: int = 10, n_actions: int = 4, render_mode: str | None = None) -> TabularEnv:
    """A chain on which the gradient at the uniform policy shrinks exponentially with `length`.

    Actions: 0 moves on, and every other moves back. Rewards: 1 for action 0 in the last state, which stays.
    Start: state 0. Termination: none.
    """
    length, n_actions = (check_count("length", length, 2, 1_000_000), check_count("n_actions", n_actions, 2, 50))
    state = np.arange(length)[:, None]
    onward = np.arange(n_actions) == 0
    next_state = np.clip(np.where(onward, state + 1, state - 1), 0, length - 1)
    return TabularEnv(_deterministic(next_state, onward & (state == length - 1), np.eye(1, length)[0]), render_mode)


def garnet(
    n_states: int = 20, n_actions: int = 4, branching: int = 5, seed: int = 0, render_mode: str | None = None
) -> TabularEnv:
    """A random MDP: each pair leads to `branching` different states, with chances uniform on the simplex.

    Rewards: one for each pair, uniform on [0, 1]. Start: uniform. Termination: none.
    """
    shape = check_count("n_states", n_states), check_count("n_actions", n_actions)
    branching = check_count("branching", branching, 1, n_states)
    if n_states * n_actions * branching > _MAX_OUTCOMES:
        raise InputError(f"n_states × n_actions × branching may be at most {_MAX_OUTCOMES:,}.")
    random = np.random.default_rng(check_count("seed", seed, 0))
    next_state = np.empty((*shape, branching), np.int64)
    for k, top in enumerate(range(n_states - branching, n_states)):  # Floyd's sampling without replacement
        drawn = random.integers(top + 1, size=shape)
        next_state[..., k] = np.where((next_state[..., :k] == drawn[..., None]).any(-1), top, drawn)
    chances = random.dirichlet(np.ones(branching), shape)
    reward = random.random(shape)
    starts = np.arange(0, next_state.size + 1, branching)
    moves = csr_array((chances.ravel(), next_state.ravel(), starts), shape=(reward.size, n_states))
    return TabularEnv(TabularMDP.from_arrays(moves, reward, order="state-first"), render_mode)


def gambler(heads: float = 0.4, goal: int = 100, render_mode: str | None = None) -> TabularEnv:
    """Sutton and Barto's example 4.3: stake on tosses of a coin until the capital is 0 or `goal`. Use γ = 1.

    States: the capital. Actions: action a stakes a + 1, up to what one has and what one lacks. Rewards: 1 for
    reaching the goal. Start: half the goal. Termination: at 0 and at the goal.
    """
    heads = check_number("heads", heads, 0, 1)
    goal = check_count("goal", goal, 2, 5000)
    capital, action, won = np.indices((goal + 1, goal // 2, 2))
    over = capital % goal == 0
    following = np.where(over, capital, capital + (action + 1) * (2 * won - 1))
    kept = over | (action < np.minimum(capital, goal - capital))
    chance = np.where(won, heads, 1 - heads)
    reward = ~over & (following == goal)
    columns = capital, action, chance, following, reward, following % goal == 0
    mdp = TabularMDP.from_outcomes(*(column[kept] for column in columns), np.eye(1, goal + 1, goal // 2)[0], "listed")  # type: ignore[call-arg]
    mdp.captions = "capital", "stake − 1"
    return TabularEnv(mdp, render_mode)


def inventory(
    capacity: int = 20,
    demand: Sequence[float] = (0.1, 0.2, 0.3, 0.2, 0.1, 0.1),
    price: float = 8,
    unit_cost: float = 2,
    order_cost: float = 4,
    holding_cost: float = 0.2,
    render_mode: str | None = None,
) -> TabularEnv:
    """Order stock, which arrives at once, and then sell to a demand of k with chance `demand[k]`. The rest is lost.

    States: the stock. Actions: how much to order, up to `capacity` in all. Rewards: `price` for each unit sold, less
    `unit_cost` for each ordered, `order_cost` for ordering at all, and `holding_cost` for each held after the order.
    Start: no stock. Termination: none.
    """
    chances = as_array("demand", demand).ravel()
    size = check_count("capacity", capacity) + 1
    if (chances < 0).any() or not abs(chances.sum() - 1) <= TOLERANCE:
        raise InputError("demand must list the chances of 0, 1, 2, … units, which sum to 1.")
    if size * size * len(chances) > _MAX_OUTCOMES:
        raise InputError(f"(capacity + 1)² × the length of demand may be at most {_MAX_OUTCOMES:,}.")
    stock, order, wanted = np.indices((size, size, len(chances)))
    held = stock + order
    sold = np.minimum(held, wanted)
    reward = check_number("price", price) * sold - check_number("holding_cost", holding_cost) * held
    reward -= check_number("unit_cost", unit_cost) * order + check_number("order_cost", order_cost) * (order > 0)
    columns = stock, order, chances[wanted], held - sold, reward, np.zeros_like(held)
    mdp = TabularMDP.from_outcomes(*(column[held < size] for column in columns), np.eye(1, size)[0], "listed")  # type: ignore[call-arg]
    mdp.captions = "stock", "order"
    return TabularEnv(mdp, render_mode)

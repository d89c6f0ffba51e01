"""Environments with a table `P[s][a]` of (probability, next state, reward, terminated), as in toy_text."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from pgtorch.errors import InputError
from pgtorch.mdp import Grid, TabularMDP

Env: TypeAlias = gymnasium.Env[Any, Any]


class NoModel(InputError):
    """An environment works, but its exact MDP cannot be had."""


def discrete(space: Any, what: str) -> tuple[int, int]:
    """The size and first element of a discrete space."""
    if not isinstance(space, Discrete):
        raise InputError(f"its {what} are a {type(space).__name__} space, and pgtorch needs them Discrete.")
    return int(space.n), int(space.start)


_OLD_GYM = (
    "it follows the old Gym interface. `reset` must return (observation, info), and `step` "
    "(observation, reward, terminated, truncated, info)."
)


def check_interface(env: Env) -> None:
    first = env.reset()
    discrete(env.action_space, "actions")
    if not (isinstance(first, tuple) and isinstance(first[-1], dict)):
        raise InputError(_OLD_GYM)


def step(env: Env, action: Any) -> tuple[Any, float, bool, bool]:
    """The observation, reward, termination and truncation of one step."""
    result = env.step(action)
    if len(result) != 5:
        raise InputError(_OLD_GYM)
    return result[0], float(result[1]), bool(result[2]), bool(result[3])


def _entries(table: Any, first: int) -> Iterable[tuple[int, Any]]:
    """The items of a list or a dict, numbered from 0."""
    return [(key - first, item) for key, item in table.items()] if isinstance(table, Mapping) else enumerate(table)


def read_table(env: Env) -> TabularMDP:
    """The MDP that `P` describes. States and actions are numbered from 0, wherever their spaces start.

    An action that `P[s]` leaves out is not allowed there.
    """
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise NoModel("the rule of fickle_passenger is in `step`, not in the table P.")
    n_states, first_state = discrete(env.observation_space, "observations")
    n_actions, first_action = discrete(env.action_space, "actions")
    rows, outcomes = dict(_entries(env.get_wrapper_attr("P"), first_state)), []
    allowed = np.zeros((n_states, n_actions), bool)
    for s in range(n_states):
        try:
            for a, listed in _entries(rows[s], first_action):
                outcomes += [(s, a, p, float(following) - first_state, r, end) for p, following, r, end in listed]
                allowed[s, a] = len(listed) > 0
        except (LookupError, TypeError, ValueError):
            raise NoModel(f"P[{s}][a] is not a list of (probability, next state, reward, terminated).") from None
        if not allowed[s].any():  # a state with nothing to do is an end
            outcomes += [(s, a, 1, s, 0, True) for a in range(n_actions)]
            allowed[s] = True
    columns = np.array(outcomes).reshape(-1, 6).T
    mdp = TabularMDP.from_outcomes(*columns, _initial(env, n_states, first_state), allowed)  # type: ignore[call-arg]
    mdp.observations = first_state + np.arange(n_states)
    mdp.grid = _grid(env.unwrapped, mdp)
    return mdp


def _initial(env: Env, n_states: int, first_state: int) -> Any:
    if env.has_wrapper_attr("initial_state_distrib"):
        initial = env.get_wrapper_attr("initial_state_distrib")
        if np.isnan(initial).all():
            raise InputError("it has no start state. Mark one cell of the map S.")
        return initial
    return np.eye(1, n_states, only_start(env, int) - first_state)[0]


def only_start(env: Env, key: Any) -> Any:
    """key(first observation), which must be the same for every seed."""
    starts = {key(env.reset(seed=seed)[0]) for seed in range(200)}
    if len(starts) > 1:
        raise NoModel("it starts at random, and has no table with `initial_state_distrib` to give the chances.")
    return starts.pop()


def _grid(env: Any, mdp: TabularMDP) -> Grid | None:
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if "FrozenLakeEnv" in kinds:
        cells, moves = np.char.replace(env.desc.astype(str), "F", "."), ((0, -1), (1, 0), (0, 1), (-1, 0))
    elif "CliffWalkingEnv" in kinds:
        cells, moves = np.full(env.shape, "."), ((-1, 0), (0, 1), (1, 0), (0, -1))
        cells[-1], cells[-1, 0], cells[-1, -1] = "X", "S", "G"
    else:
        return None
    fits = cells.size == mdp.n_states and mdp.n_actions == 4 and np.isin(cells, list(".SGHX")).all()
    return Grid(tuple(map("".join, cells)), moves) if fits else None

"""Environments with a table `P[s][a]` of (probability, next state, reward, terminated), as in toy_text."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from pgtorch.errors import InputError, check_count, first_few
from pgtorch.model.mdp import Grid, TabularMDP

Env: TypeAlias = gymnasium.Env[Any, Any]


class NoModel(InputError):
    """An environment works, but its exact MDP cannot be had."""


def discrete(space: Any, what: str) -> tuple[int, int]:
    """The size and first element of a discrete space."""
    if not isinstance(space, Discrete):
        raise InputError(f"its {what} are a {type(space).__name__} space, and pgtorch needs finitely many.")
    return int(space.n), int(space.start)


_OLD_GYM = (
    "it follows the old Gym interface. `reset` must return (observation, info), and `step` "
    "(observation, reward, terminated, truncated, info)."
)


def check_interface(env: Env) -> None:
    for name in ("action_space", "observation_space"):
        if not hasattr(env, name):
            raise InputError(f"it has no {name}.")
    discrete(env.action_space, "actions")
    parameters = inspect.signature(env.unwrapped.reset).parameters.values()
    if not any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise InputError("its `reset` takes no seed. Gymnasium's is reset(self, *, seed=None, options=None).")
    first = env.reset(seed=0)
    if not (isinstance(first, tuple) and isinstance(first[-1], dict)):
        raise InputError(_OLD_GYM)


def own_generator() -> np.random.Generator:
    """For choosing actions. With a small seed, it would repeat the numbers that the environment itself draws."""
    return np.random.default_rng([0, 0, 1])


def step(env: Env, action: Any) -> tuple[Any, float, bool, bool]:
    """The observation, reward, termination and truncation of one step."""
    return unpacked(env.step(action))


def unpacked(result: Any) -> tuple[Any, float, bool, bool]:
    """The same from what `env.step` returned."""
    if len(result) != 5:
        raise InputError(_OLD_GYM)
    reward = result[1]
    if not isinstance(reward, float | int):
        if np.size(reward) != 1:
            raise InputError(
                f"its rewards are vectors of {np.size(reward)}. Wrap it so that each is one number, a weighted sum say."
            )
        reward = np.ravel(reward)[0]
    return result[0], float(reward), bool(result[2]), bool(result[3])


def _entries(table: Any, first: int) -> Iterable[tuple[int, Any]]:
    """The items of a list or a dict, numbered from 0."""
    return [(key - first, item) for key, item in table.items()] if isinstance(table, Mapping) else enumerate(table)


def shape_of(table: Any) -> tuple[int, int]:
    try:
        return len(table), 1 + max(a for _, row in _entries(table, 0) for a, _ in _entries(row, 0))
    except (TypeError, ValueError):
        raise InputError("a table P[s][a] must have states and actions that are numbered from 0.") from None


def mdp_of_table(table: Any, shape: tuple[int, int], firsts: tuple[int, int], initial: Any) -> TabularMDP:
    """States and actions count from 0, not from their `firsts`. An action that `P[s]` leaves out is not allowed."""
    rows = dict(_entries(table, firsts[0]))
    outcomes = []
    allowed = np.zeros(shape, bool)
    for s in range(shape[0]):
        try:
            for a, listed in _entries(rows[s], firsts[1]):
                for chance, following, reward, ends in listed:
                    state = float(following) - firsts[0]
                    state = s if ends and not 0 <= state < shape[0] else state  # an end may name no state
                    outcomes.append((s, a, float(chance), state, float(reward), ends))
                    allowed[s, a] = True
        except (LookupError, TypeError, ValueError):
            raise NoModel(f"P[{s}][a] is not a list of (probability, next state, reward, terminated).") from None
        if not allowed[s].any():  # a state with nothing to do is an end
            outcomes += [(s, a, 1, s, 0, True) for a in range(shape[1])]
            allowed[s] = True
    return TabularMDP.from_outcomes(*np.array(outcomes).T, initial, allowed)  # type: ignore[call-arg]


def read_table(env: Env, initial: Any) -> TabularMDP:
    n_states, first_state = discrete(env.observation_space, "observations")
    n_actions, first_action = discrete(env.action_space, "actions")
    start = start_of(env, initial)
    mdp = mdp_of_table(env.get_wrapper_attr("P"), (n_states, n_actions), (first_state, first_action), start)
    mdp.observations = first_state + np.arange(n_states)
    mdp.grid = _grid(env.unwrapped, mdp)
    return mdp


def as_start(initial: Any, n_states: int, names: tuple[str, ...] | None = None) -> Any:
    """A distribution, from one, or from a state's name or number."""
    if np.ndim(initial) > 0:
        return initial
    if names is not None:
        if str(initial) not in names:
            raise InputError(f"initial is {initial!r}, but the states are {first_few(names, 10)}.")
        initial = names.index(str(initial))
    return np.eye(1, n_states, check_count("initial", initial, 0, n_states - 1))[0]


def start_of(env: Env, initial: Any) -> Any:
    """The start distribution: `initial` if it is given, or the one that `env` states, or its only start."""
    n_states, first_state = discrete(env.observation_space, "observations")
    if initial is not None:
        return as_start(initial, n_states)
    for name in ("initial_state_distrib", "isd", "initial_state_dist"):
        if env.has_wrapper_attr(name) and (stated := env.get_wrapper_attr(name)) is not None:
            if np.isnan(stated).all():
                raise InputError("it has no start state. Mark one cell of the map S.")
            return stated
    starts = {int(env.reset(seed=seed)[0]) for seed in range(200)}
    if len(starts) > 1:
        raise NoModel("it starts at random, and its table does not say how.")
    return np.eye(1, n_states, starts.pop() - first_state)[0]


def _grid(env: Any, mdp: TabularMDP) -> Grid | None:
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if "FrozenLakeEnv" in kinds:
        cells = np.char.replace(env.desc.astype(str), "F", ".")
        moves = ((0, -1), (1, 0), (0, 1), (-1, 0))
    elif "CliffWalkingEnv" in kinds:
        cells = np.full(env.shape, ".")
        moves = ((-1, 0), (0, 1), (1, 0), (0, -1))
        cells[-1], cells[-1, 0], cells[-1, -1] = "X", "S", "G"
    else:
        return None
    fits = cells.size == mdp.n_states and mdp.n_actions == 4 and np.isin(cells, list(".SGHX")).all()
    return Grid(tuple(map("".join, cells)), moves) if fits else None

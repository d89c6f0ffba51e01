"""Transitions and rewards in the forms that toolboxes and course code use, as lists of entries."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.model.arrays import FOR_NAMES, Numbers, as_numbers

#: The axes of a dense array that hold the state, the action and the next state.
_AXES = {"state-first": (0, 1, 2), "action-first": (1, 0, 2), "action-last": (0, 2, 1)}
#: The attribute by which the result of `to_arrays` says its own order.
KNOWN_ORDER = "pgtorch_order"


class Entries(NamedTuple):
    """The entries that are, or may become, positive."""

    n_states: int
    n_actions: int
    pair: Array
    next_state: Array
    probability: Numbers
    order: str


def _stacked(matrices: Any) -> Any:
    """A sparse matrix for each action as one, action first; None for anything else."""
    is_row = isinstance(matrices, np.ndarray) and matrices.dtype == object and matrices.ndim == 1
    if not (is_row or isinstance(matrices, list | tuple)) or not any(map(scipy.sparse.issparse, matrices)):
        return None
    shapes = {np.shape(matrix) for matrix in matrices}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 2 or shape[0] != shape[1]:
        raise InputError("a list of sparse matrices must have one of shape [S, S] for each action.")
    return scipy.sparse.vstack([scipy.sparse.csr_array(matrix) for matrix in matrices])


def _unknown_order(doubt: str) -> InputError:
    return InputError(
        f'{doubt}, so their order cannot be told. Pass order="state-first" if the state comes first, or '
        'order="action-first" if the action does, as in MDP toolboxes.'
    )


def _dense_order(values: Any) -> str:
    shape = tuple(values.shape)
    if len(shape) == 3 and shape[0] == shape[1] != shape[2]:
        return "action-last"
    if len(shape) == 3 and shape[0] != shape[1] == shape[2]:
        raise InputError(
            f"transitions must have shape [S, A, S], not {list(shape)}. If that is [A, S, S], as in MDP toolboxes, "
            'pass order="action-first", or transitions.swapaxes(0, 1).'
        )
    if len(shape) == 3 and len(set(shape)) == 1:
        cubes = Numbers.whole(values).arrays().reshape(-1, *shape)
        if not np.array_equal(cubes, cubes.swapaxes(1, 2)):
            raise _unknown_order(f"the transitions have as many actions as states, {shape[0]}")
    return "state-first"


def _state_first(name: str, values: Any, order: str) -> Any:
    if values.ndim != 3 or 0 in values.shape:
        raise InputError(f"{name} must have shape [S, A, S], not {list(values.shape)}.")
    return values.transpose(_AXES[order]) if isinstance(values, np.ndarray) else values.permute(_AXES[order])


def entries_of(transitions: Any, order: str | None) -> Entries:
    order = getattr(transitions, KNOWN_ORDER, None) if order is None else order
    if order is not None and order not in _AXES:
        raise InputError(f"order must be {', '.join(_AXES)}, not {order!r}.")
    if (stack := _stacked(transitions)) is not None:
        return _sparse_entries(stack.tocoo(), "action-first")
    if scipy.sparse.issparse(transitions):
        return _sparse_entries(transitions.tocoo(), order)
    if isinstance(transitions, dict):
        raise InputError(f"transitions must be an array, not a dict. {FOR_NAMES}")
    given = as_numbers("transitions", transitions)
    dense = _state_first("transitions", given, order := order or _dense_order(given))
    n = len(dense)
    n_actions = dense.shape[1]
    pairs = len(dense) * dense.shape[1]
    if dense.shape[2] != n:
        letters = ", ".join("SAS"[_AXES[order].index(axis)] for axis in range(3))
        raise InputError(f"transitions must have shape [{letters}], not {list(given.shape)}.")
    numbers = Numbers.whole(dense)
    if numbers.live or dense.all():
        return Entries(n, n_actions, np.repeat(np.arange(pairs), n), np.tile(np.arange(n), pairs), numbers, order)
    picks = np.flatnonzero(dense != 0)
    return Entries(n, n_actions, picks // n, picks % n, numbers.select(picks), order)


def _sparse_entries(matrix: Any, order: str | None) -> Entries:
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1] or order == "action-last":
        raise InputError(
            f"sparse transitions must have shape [S·A, S], state or action first, not {list(matrix.shape)}."
        )
    n = matrix.shape[1]
    n_actions = matrix.shape[0] // matrix.shape[1]
    rows = matrix.row.astype(np.int64)
    if order is None and 1 not in (n, n_actions):
        raise _unknown_order("the sparse transitions have a row for each pair")
    order = order or "state-first"
    pair = rows if order == "state-first" else rows % n * n_actions + rows // n
    probability = Numbers(as_numbers("transitions", matrix.data))
    return Entries(n, n_actions, pair, matrix.col.astype(np.int64), probability, order)


class Stated(NamedTuple):
    """The least and the most that each pair is said to pay, [S, A]."""

    least: Array
    most: Array


def check_paid(stated: Stated, terminal: Array, allowed: Array | bool = True) -> None:
    """Refuse rewards that belong to states, if a terminal state's own would be lost."""
    counted = allowed & np.isfinite(stated.most)
    least = np.where(counted, stated.least, np.inf).min(-1)
    most = np.where(counted, stated.most, -np.inf).max(-1)
    lost = terminal & (least == most) & (most != 0)
    if lost.any() and (least >= most).all() and least.min() < most.max():
        raise InputError(
            f"these rewards or costs r depend on the state alone, but state {lost.argmax()} is terminal, so its "
            f"{most[lost.argmax()]:g} would never be paid. To pay it one step after the episode arrives there, give "
            "them as [S, A, S], with r[s] + gamma * r[t] for a move from s to a terminal state t, and r[s] for "
            "other moves. To leave it out, set it to 0."
        )


def rewards_of(rewards: Any, entries: Entries) -> tuple[Numbers, Stated]:
    """The reward of each entry, and what was said of each pair."""
    n, n_actions, pair, next_state, _, order = entries
    if (stack := _stacked(rewards)) is not None:
        rewards, order = stack, "action-first"
    if scipy.sparse.issparse(rewards) and rewards.shape == (n * n_actions, n):
        rows = np.arange(n * n_actions)
        rows = rows if order == "state-first" else rows % n_actions * n + rows // n_actions
        table = scipy.sparse.csr_array(rewards)[rows]
        paid = as_numbers("rewards", table[pair, next_state])
        return Numbers(paid), Stated(*(ends.toarray().reshape(n, n_actions) for ends in (table.min(1), table.max(1))))
    given = as_numbers("rewards", rewards.toarray() if scipy.sparse.issparse(rewards) else rewards)
    table = _state_first("rewards", given, order) if given.ndim == 3 else given
    picks = {(n,): pair // n_actions, (n, n_actions): pair}.get(tuple(table.shape))
    if picks is None and table.shape != (n, n_actions, n):
        raise InputError(
            f"rewards must have shape [S] = [{n}], [S, A] = [{n}, {n_actions}] or that of the "
            f"transitions, not {list(given.shape)}."
        )
    numbers = Numbers.whole(table)
    said = numbers.arrays()[0].reshape(n, n_actions if table.ndim > 1 else 1, -1)
    stated = Stated(*(np.broadcast_to(ends, (n, n_actions)) for ends in (said.min(-1), said.max(-1))))
    return numbers.select(pair * n + next_state if picks is None else picks), stated

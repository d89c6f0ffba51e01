"""Transitions and rewards in the forms that toolboxes and course code use, as lists of entries."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from pgtorch._runtime.compiled import Array
from pgtorch.arrays import Numbers, as_numbers
from pgtorch.errors import InputError

#: The axes of a dense array that hold the state, the action and the next state.
_AXES = {"state-first": (0, 1, 2), "action-first": (1, 0, 2), "action-last": (0, 2, 1)}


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
    is_list = isinstance(matrices, list | tuple) or (
        isinstance(matrices, np.ndarray) and matrices.dtype == object and matrices.ndim == 1
    )
    if not is_list or not any(map(scipy.sparse.issparse, matrices)):
        return None
    shapes = {np.shape(matrix) for matrix in matrices}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 2 or shape[0] != shape[1]:
        raise InputError("a list of sparse matrices must have one of shape [S, S] for each action.")
    return scipy.sparse.vstack([scipy.sparse.csr_array(matrix) for matrix in matrices])


def _assume(doubt: str) -> str:
    warnings.warn(
        f'{doubt}, so their order cannot be told. They were read state first: pass order="state-first" to say so, or '
        'order="action-first" if they come from an MDP toolbox.',
        stacklevel=5,
    )
    return "state-first"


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
            return _assume(f"the transitions have as many actions as states, {shape[0]}")
    return "state-first"


def _state_first(name: str, values: Any, order: str) -> Any:
    if values.ndim != 3 or 0 in values.shape:
        raise InputError(f"{name} must have shape [S, A, S], not {list(values.shape)}.")
    return values.transpose(_AXES[order]) if isinstance(values, np.ndarray) else values.permute(_AXES[order])


def entries_of(transitions: Any, order: str | None) -> Entries:
    if order is not None and order not in _AXES:
        raise InputError(f"order must be {', '.join(_AXES)}, not {order!r}.")
    if (stack := _stacked(transitions)) is not None:
        return _sparse_entries(stack.tocoo(), "action-first")
    if scipy.sparse.issparse(transitions):
        return _sparse_entries(transitions.tocoo(), order)
    given = as_numbers("transitions", transitions)
    dense = _state_first("transitions", given, order := order or _dense_order(given))
    n, n_actions, pairs = len(dense), dense.shape[1], len(dense) * dense.shape[1]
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
    n, n_actions, rows = matrix.shape[1], matrix.shape[0] // matrix.shape[1], matrix.row.astype(np.int64)
    if order is None:
        order = "state-first" if 1 in (n, n_actions) else _assume("the sparse transitions have a row for each pair")
    pair = rows if order == "state-first" else rows % n * n_actions + rows // n
    probability = Numbers(as_numbers("transitions", matrix.data))
    return Entries(n, n_actions, pair, matrix.col.astype(np.int64), probability, order)


def rewards_of(rewards: Any, entries: Entries) -> tuple[Numbers, Array]:
    """The reward of each entry, and the most that each pair is said to pay, or if that is 0 the least, [S, A]."""
    n, n_actions, pair, next_state, _, order = entries
    if (stack := _stacked(rewards)) is not None:
        rewards, order = stack, "action-first"
    if scipy.sparse.issparse(rewards) and rewards.shape == (n * n_actions, n):
        rows = np.arange(n * n_actions)
        rows = rows if order == "state-first" else rows % n_actions * n + rows // n_actions
        table = scipy.sparse.csr_array(rewards)[rows]
        paid = as_numbers("rewards", table[pair, next_state])
        return Numbers(paid), np.asarray(abs(table).sum(1)).reshape(n, n_actions)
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
    most = np.where((said.max(-1) != 0) | np.isinf(said.min(-1)), said.max(-1), said.min(-1))
    return numbers.select(pair * n + next_state if picks is None else picks), np.broadcast_to(most, (n, n_actions))

"""What a linear or neural policy sees of a state."""

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.envs.grid import neighbours
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP

_MAX_ENTRIES = 2**28


def state_features(mdp: TabularMDP | None, n_states: int, centred: bool = False) -> Array:
    """[S, F]: those that the world prescribes, else position and surroundings on a grid, else one-hot.

    On a grid: 1, the row and column in [−1, 1], their three products, and for each move whether it is
    blocked, meets a forbidden cell or hole, or meets a target or goal. A network wants these `centred`: what
    all states share would move all their logits together, to whichever action is best on average.
    """
    if mdp is not None and mdp.features is not None:
        return mdp.features
    if mdp is None or mdp.grid is None:
        _check_size(n_states**2)
        return np.eye(n_states)
    cells = mdp.grid.cells()
    around = neighbours(mdp.grid)
    y, x = ((2 * place + 1) / side - 1 for place, side in zip(np.nonzero(cells != "#"), cells.shape, strict=True))
    met = np.append(cells[cells != "#"], "#")[around]
    surroundings = (np.isin(met, list(kind)) for kind in ("#", "XH", "TG"))
    features = np.column_stack([np.ones_like(x), y, x, y * y, x * x, x * y, *surroundings])
    return features - features.mean(0) if centred and len(features) > 1 else features


def pair_features(features: Array, n_actions: int) -> Array:
    """[S, A, A·F]: a copy of the state's features for each action."""
    _check_size(features.size * n_actions**2)
    return np.kron(np.eye(n_actions), features[:, None])


def one_hot(observations: Array, sizes: Array) -> Array:
    """[S, Σ sizes]: side by side, a one-hot vector for each entry of the `observations` [S, entries]."""
    _check_size(len(observations) * sizes.sum())
    flags = [column[:, None] == np.arange(size) for column, size in zip(observations.T, sizes, strict=True)]
    return np.hstack(flags, dtype=float)


def _check_size(entries: int) -> None:
    if entries > _MAX_ENTRIES:
        raise InputError(f"this world's features would take {8e-9 * entries:,.0f} GB. Use a table as the policy.")

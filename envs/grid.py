"""`pgtorch/GridWorld-v0`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgtorch.envs.layouts import placed, resolve
from pgtorch.envs.maps import Layout
from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError, check_number
from pgtorch.model.mdp import Grid, TabularMDP

MOVES = (-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)  # up, right, down, left and stay


class GridWorld(TabularEnv):
    """A grid of free cells `.`, starts `S`, walls `#`, forbidden cells `X`, targets `T`, goals `G` and holes `H`.

    States:      the cells that are not walls, row by row.
    Actions:     up, right, down, left, stay. With chance `slip` a move goes to one of its two sides instead.
    Rewards:     `reward_boundary` for a move off the grid or into a wall, which stays put. Any other move pays
                 for the cell where it ends: `reward_target` (T, G), `reward_forbidden` (X, H) or `reward_step`.
    Start:       uniform over the `S` cells or, with none, over every state that does not terminate.
    Termination: on entering `G` or `H`.
    Layout:      default, four_rooms, cliff, maze (with `size` and `seed`), or rows of text. A `legend` gives other
                 tokens their meaning and reward, and `start` and `goal` put one at (row, column).
    """

    def __init__(
        self,
        layout: str | Sequence[str] | Layout = "default",
        reward_target: float = 1,
        reward_forbidden: float = -1,
        reward_boundary: float = -1,
        reward_step: float = 0,
        slip: float = 0,
        size: int | None = None,
        seed: int | None = None,
        render_mode: str | None = None,
        legend: Any = None,
        start: Sequence[int] | None = None,
        goal: Sequence[int] | None = None,
        header: bool | None = None,
    ) -> None:
        self.layout = resolve(layout, size, seed, legend, header)
        rows = self.layout.rows
        if start is not None:
            rows = placed(tuple(row.replace("S", ".") for row in rows), "S", "start", start)
        if goal is not None:
            rows = placed(rows, "G", "goal", goal)
        grid = Grid(rows, MOVES)
        cells = grid.cells()
        slip = check_number("slip", slip, 0, 1)
        kind = cells[cells != "#"]
        ends = np.isin(kind, ["G", "H"])
        starts = kind == "S" if "S" in kind else ~ends
        if not starts.any():
            raise InputError("the layout has no cell where an episode could start: all are walls, goals or holes.")
        pay = np.full(len(kind), check_number("reward_step", reward_step))
        pay[np.isin(kind, ["T", "G"])] = check_number("reward_target", reward_target)
        pay[np.isin(kind, ["X", "H"])] = check_number("reward_forbidden", reward_forbidden)
        if self.layout.rewards is not None:
            own = self.layout.rewards[cells != "#"]
            pay = np.where(np.isnan(own), pay, own)

        tries = [(a, a, 1 - slip) for a in range(4)] + [(4, 4, 1.0)]
        tries += [(a, (a + side) % 4, slip / 2) for a in range(4) for side in (1, 3)]
        action, move, chance = map(np.array, zip(*sorted(one for one in tries if one[2] > 0), strict=True))
        state, target = np.arange(len(kind))[:, None], neighbours(grid)[:, move]
        reward = np.where(target < 0, check_number("reward_boundary", reward_boundary), pay[target])
        next_state = np.where((target < 0) | ends[state], state, target)
        outcomes = state, action, chance, next_state, np.where(ends[state], 0, reward), ends[next_state]
        mdp = TabularMDP.from_outcomes(*map(np.ravel, np.broadcast_arrays(*outcomes)), starts / starts.sum())  # type: ignore[call-arg]
        mdp.grid = grid
        super().__init__(mdp, render_mode)


def neighbours(grid: Grid) -> np.ndarray:
    """The state that each move leads to from each state [S, moves], or −1 for a wall or the edge."""
    is_state = np.pad(grid.cells() != "#", 1)
    number = np.where(is_state, is_state.cumsum().reshape(is_state.shape) - 1, -1)
    rows, columns = np.nonzero(is_state)
    return np.stack([number[rows + down, columns + right] for down, right in grid.moves], -1)

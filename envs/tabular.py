"""Any MDP as a Gymnasium environment, which steps from the table that the solver reads."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_count
from pgtorch.model.mdp import TabularMDP

#: The colour of each kind of cell.
COLOURS = {
    ".": (245, 245, 245), "S": (245, 245, 245), "#": (60, 60, 60), "X": (230, 159, 0), "H": (213, 94, 0),
    "T": (86, 180, 233), "G": (0, 158, 115),
}  # fmt: skip
_AGENT = (0, 60, 130)
_LINES = (200, 200, 200)
_PICTURE = 480


def paint(cells: Array) -> Array:
    """One RGB pixel for each cell."""
    return np.select([cells[..., None] == cell for cell in COLOURS], list(COLOURS.values())).astype(np.uint8)


def _toy_text_table(mdp: TabularMDP) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
    table, n = mdp.table, mdp.n_actions
    columns = table.probability, table.next_state, table.reward, table.terminated
    outcomes = list(zip(*(column.tolist() for column in columns), strict=True))
    by_pair = [outcomes[first:stop] for first, stop in zip(table.starts, table.starts[1:], strict=False)]
    return {s: {a: own for a, own in enumerate(by_pair[s * n : s * n + n]) if own} for s in range(mdp.n_states)}


class TabularEnv(gymnasium.Env[int, int]):
    """Any MDP as a Gymnasium environment. Observations and actions are numbers from 0, and there is no time limit.

    `reset(options={"state": s})` starts in state s. `action_masks()` and `info["action_mask"]` mark the allowed
    actions.

    Args:
        mdp: The model to step by.
        render_mode: "ansi" or "rgb_array". It is drawn as its grid if it has one, and otherwise as rows of states.

    Example:
        >>> env = pg.TabularEnv(pg.make_mdp("pgtorch/Kakade-v0"))
        >>> state, info = env.reset(options={"state": 1})
        >>> env.step(0)[:3]  # the next state, the reward, and whether it terminated
        (1, 2.0, False)
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, mdp: TabularMDP, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"render_mode must be ansi or rgb_array, not {render_mode!r}.")
        self.mdp, self.render_mode = mdp, render_mode
        self.observation_space: Any = Discrete(mdp.n_states)
        self.action_space: Any = Discrete(mdp.n_actions)
        self.s = 0

    @property
    def initial_state_distrib(self) -> Array:
        return self.mdp.table.initial

    @property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """The table in toy_text's form: P[s][a] lists (probability, next state, reward, terminated)."""
        return self.mdp.snapshot().derived(_toy_text_table)

    def _draw_start(self) -> int:
        return self._draw(self.mdp.snapshot().recalled("cumulative start", None, self.mdp.table.initial.cumsum))

    def _draw(self, cumulative: Array) -> int:
        return int(np.searchsorted(cumulative, self.np_random.random() * cumulative[-1], side="right"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        if others := [name for name in options if name != "state"]:
            raise InputError(f"`reset` takes the option state alone, not {others}.")
        if "state" in options:
            self.s = check_count("the option state", options["state"], 0, self.mdp.n_states - 1)
        else:
            self.s = self._draw_start()
        return self._observation(), self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action != int(action) or not 0 <= action < self.mdp.n_actions:
            raise InputError(f"action must be a whole number from 0 to {self.mdp.n_actions - 1}, not {action!r}.")
        table = self.mdp.table
        pair = self.s * self.mdp.n_actions + int(action)
        first, stop = table.starts[pair : pair + 2]
        if first == stop:
            raise InputError(
                f"action {action} is not allowed in state {self.s}. Choose from `action_masks()` or "
                'info["action_mask"]. With Stable-Baselines3, use MaskablePPO from sb3-contrib, which does so.'
            )
        outcome = first + self._draw(table.probability[first:stop].cumsum())
        self.s = int(table.next_state[outcome])
        ended = bool(table.terminated[outcome])
        if ended and self.mdp.restarts:
            self.s = self._draw_start()
            ended = False
        return self._observation(), float(table.reward[outcome]), ended, False, self._info()

    def action_masks(self) -> Array:
        """Whether each action is allowed in the current state, as booleans [A], which is what MaskablePPO asks for."""
        return np.array(self.mdp.mask[self.s])

    def _observation(self) -> Any:
        return self.s

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self.mdp.mask[self.s].astype(np.int8)}

    @cached_property
    def _cells(self) -> Array:
        if self.mdp.grid is not None:
            return self.mdp.grid.cells()
        n = self.mdp.n_states
        width = min(n, max(25, int(np.sqrt(n))))
        return np.where(np.arange(-(-n // width) * width) < n, ".", "#").reshape(-1, width)

    def render(self) -> Any:
        cells = self._cells.copy()
        row, column = np.argwhere(cells != "#")[self.s]
        if self.render_mode == "ansi":
            cells[row, column] = "@"
            return "".join(" ".join(line) + "\n" for line in cells)
        if self.render_mode is None:
            return None
        side = max(1, min(64, _PICTURE // max(cells.shape)))
        picture = paint(cells).repeat(side, 0).repeat(side, 1)
        if side >= 8:
            picture[::side] = picture[:, ::side] = _LINES
        offsets = (np.arange(side) + 0.5) / side - 0.5
        disc = np.hypot(*np.meshgrid(offsets, offsets)) < 0.36
        picture[row * side : (row + 1) * side, column * side : (column + 1) * side][disc] = _AGENT
        return picture

"""The built-in layouts of grids."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from pgtorch.envs.maps import CELLS, MAX_CELLS, Layout, read_layout
from pgtorch.errors import InputError, check_count

_NAMED = {
    "default": (".....", ".XX..", "..X..", ".XTX.", ".X..."),
    "four_rooms": (
        "S....#.....",
        ".....#.....",
        "...........",
        ".....#.....",
        ".....#.....",
        "#.####.....",
        ".....###.##",
        ".....#.....",
        ".....#.....",
        "...........",
        ".....#....G",
    ),
    "cliff": ("............", "............", "............", "SHHHHHHHHHHG"),
}


def maze(size: int, seed: int) -> tuple[str, ...]:
    """A size × size maze with one way between any two rooms, a start at the top left and a target opposite.

    Kruskal's method: open the walls between rooms in random order, unless the rooms are already joined.
    """
    size = check_count("size", size, 2, int(MAX_CELLS**0.5))
    rooms = (size + 1) // 2
    cells = np.full((size, size), "#")
    cells[::2, ::2] = "."
    room = np.arange(rooms**2, dtype=np.int32).reshape(rooms, rooms)
    ends = np.r_[room[:, :-1].ravel(), room[:-1].ravel()], np.r_[room[:, 1:].ravel(), room[1:].ravel()]
    order = 1 + np.random.default_rng(check_count("seed", seed, 0)).permutation(len(ends[0]))
    first, second = minimum_spanning_tree(csr_array((order, ends), shape=(room.size, room.size))).nonzero()
    cells[first // rooms + second // rooms, first % rooms + second % rooms] = "."
    if size % 2 == 0:  # the last row and column lie beyond the rooms
        cells[-1, -2] = "."
    cells[0, 0], cells[-1, -1] = "S", "T"
    return tuple("".join(row) for row in cells.tolist())


def resolve(
    layout: str | Sequence[str] | Layout,
    size: int | None,
    seed: int | None,
    legend: Any = None,
    header: bool | None = None,
) -> Layout:
    """A built-in layout, or rows of text. In one string, `/` or a line break ends a row."""
    if isinstance(layout, str) and layout == "maze":
        layout = maze(15 if size is None else size, 0 if seed is None else seed)
        if legend is None:
            return Layout(layout)
    elif size is not None or seed is not None:
        raise InputError("size and seed belong to layout=maze alone.")
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, str):
        is_name = legend is None and re.fullmatch(r"[\w-]+", layout) and set(layout.upper()) - set(CELLS)
        if is_name and layout not in _NAMED:
            raise InputError(f"unknown layout {layout!r}. Use {', '.join(_NAMED)}, maze, or rows of text like S.#/..G")
        layout = _NAMED.get(layout) or layout.split("/")
    if not isinstance(layout, Sequence) or not all(isinstance(row, str) for row in layout):
        raise InputError(f"layout must be a name or rows of text, not {layout!r}.")
    return read_layout("\n".join(layout), "layout", legend, header)


def placed(rows: tuple[str, ...], letter: str, name: str, place: Any) -> tuple[str, ...]:
    """The rows with `letter` at `place`, which is (row, column) from 0, or from the end if negative."""
    if not isinstance(place, list | tuple) or len(place) != 2:
        raise InputError(f"{name} must be a row and a column, such as {name}=0,0, not {place!r}.")
    row = check_count(f"the row of {name}", place[0], -len(rows), len(rows) - 1) % len(rows)
    column = check_count(f"the column of {name}", place[1], -len(rows[0]), len(rows[0]) - 1) % len(rows[0])
    if rows[row][column] == "#":
        raise InputError(f"{name} is on a wall, at row {row}, column {column}.")
    return (*rows[:row], rows[row][:column] + letter + rows[row][column + 1 :], *rows[row + 1 :])

"""Grid layouts: the built-in ones, and text as people type or save it."""

import csv
import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from pgtorch.errors import InputError, check_count

MAX_CELLS = 4_500_000
_CELLS = ".FS#XTGH"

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


def resolve(layout: str | Sequence[str], size: int | None, seed: int | None) -> tuple[str, ...]:
    """The rows of a built-in layout, or of rows of text. In one string, `/` or a line break ends a row."""
    if isinstance(layout, str) and layout == "maze":
        return maze(15 if size is None else size, 0 if seed is None else seed)
    if size is not None or seed is not None:
        raise InputError("size and seed belong to layout=maze alone.")
    if isinstance(layout, str):
        if layout in _NAMED:
            return _NAMED[layout]
        if re.fullmatch(r"[\w-]+", layout) and set(layout.upper()) - set(_CELLS):
            raise InputError(f"unknown layout {layout!r}. Use {', '.join(_NAMED)}, maze, or rows of text like S.#/..G")
        return parse(layout.replace("/", "\n"), "layout")
    if not isinstance(layout, Sequence) or not all(isinstance(row, str) for row in layout):
        raise InputError(f"layout must be a name or rows of text, not {layout!r}.")
    return parse("\n".join(layout), "layout")


def parse(text: str, source: str) -> tuple[str, ...]:
    """The rows of a map, in capitals and with `.` for every free cell. `source` names it in messages."""
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    delimiter = _delimiter(lines, source)
    # In a spreadsheet's output a line of delimiters alone is a row of free cells, not a blank line.
    filled = {number for number, line in enumerate(lines) if line.strip() or (delimiter and delimiter in line)}
    if not filled:
        raise InputError(f"{source} holds no map.")
    rows: list[str] = []
    for number in range(top := min(filled), max(filled) + 1):
        where = f"{source}, line {number + 1}"
        if number not in filled:
            raise InputError(f"{where}: a blank line splits the map in two.")
        row = _cells(lines[number], delimiter, where, first=not rows)
        if rows and len(row) != len(rows[0]):
            raise InputError(f"{where}: this row has {len(row)} cells, but line {top + 1} has {len(rows[0])}.")
        rows.append(row)
        if len(rows) * len(row) > MAX_CELLS:
            raise InputError(f"{source} has more than {MAX_CELLS:,} cells, which is the limit.")
    if any("." in row for row in rows):
        _refuse_margins(rows, source, top + 1)
    return tuple(row.replace(" ", ".") for row in rows)


def _refuse_margins(rows: list[str], source: str, top: int) -> None:
    """Where free cells are written out, an edge of empty ones may well be stray separators."""
    edges = [
        (top, "first row", rows[0]),
        (top + len(rows) - 1, "last row", rows[-1]),
        (top, "first column", "".join(row[0] for row in rows)),
        (top, "last column", "".join(row[-1] for row in rows)),
    ]
    for line, edge, cells in edges:
        if cells.isspace():
            raise InputError(
                f"{source}, line {line}: the {edge} is empty, while other free cells are written out. "
                "Remove its separators or, if it is part of the map, fill it with dots."
            )


def _delimiter(lines: list[str], source: str) -> str | None:
    """A comma, a semicolon or a tab, if cells are separated by one. Tabs only around the rows are indentation."""
    for delimiter in ",;":
        if any(delimiter in line for line in lines):
            return delimiter
    tabbed = lines if source.lower().endswith(".tsv") else map(str.strip, lines)
    return "\t" if any("\t" in line for line in tabbed) else None


def _cells(line: str, delimiter: str | None, where: str, first: bool) -> str:
    """A character for each cell, and a space for an empty one."""
    if delimiter is None:
        row = "".join(line.split())
        cells: Sequence[str] = row
    else:
        try:
            cells = [
                cell.strip() or " " for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise InputError(f"{where}: {error}.") from None
        row = "".join(cells)
    known = set(f"{_CELLS}{_CELLS.lower()} ")
    if len(row) != len(cells) or not set(row) <= known:
        column, cell = next((i, c) for i, c in enumerate(cells) if c not in known)
        hint = " If this line is a title or a header, remove it." if first else ""
        raise InputError(f"{where}: cell {column + 1} is {cell[:20]!r}, not one of {' '.join(_CELLS)}.{hint}")
    return row.upper().replace("F", ".")

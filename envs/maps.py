"""Maps as people type or save them. A *token* is what the text has for a cell, and a `legend` says what it means."""

import csv
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_number

MAX_CELLS = 4_500_000
CELLS = ".FS#XTGH"
_MEANING = re.compile(r"#|[.FSXTGH]([+-](\d+\.?\d*|\.\d+)(E[+-]?\d+)?)?")
_SPELT = {"space": " ", "empty": ""}
_MOVING_AI = {"@": "#", "O": "#", "T": "#", "W": "#", "G": ".", "S": "."}


@dataclass(frozen=True)
class Layout:
    """`rows` in capitals with `.` for every free cell, and each cell's own reward, or NaN."""

    rows: tuple[str, ...]
    rewards: Array | None = None
    hint: str = ""  # for a map on which nothing pays


def read_legend(legend: Any) -> dict[str, str]:
    """From {"1": "#"}, or from the text 1:#,5:G+5. The token `space` is a space, and `empty` an empty cell."""
    if isinstance(legend, str):
        entries = [entry.rpartition(":") for entry in legend.split(",")]
        if not all(colon for _, colon, _ in entries):
            raise InputError(
                f"legend must be token:meaning, with commas between, such as 1:#,0:.,5:G+5, not {legend!r}."
            )
        legend = {token.strip() or " ": meaning for token, _, meaning in entries}
    if not isinstance(legend, Mapping | None):
        raise InputError(f"legend must be text such as 1:#,0:. or a dict, not {legend!r}.")
    meanings = {
        _SPELT.get(token, str(token)): str(meaning).strip().upper() for token, meaning in (legend or {}).items()
    }
    for token, meaning in meanings.items():
        if (token, meaning) != (" ", "") and not _MEANING.fullmatch(meaning):
            raise InputError(
                f"the legend gives {token!r} the meaning {meaning!r}. Use one of "
                f"{' '.join(CELLS)}, with a signed reward after it if you like, as in G+5. A wall has none."
            )
        check_number(f"the reward of {token!r}", float(meaning[1:] or 0))
    return meanings


def read_layout(text: str, source: str, legend: Any = None, header: bool | None = None) -> Layout:
    """`source` names the text in messages. `header` says whether its first line is a header, and no row."""
    if not isinstance(header, bool | None):
        raise InputError(f"header must be true or false, not {header!r}.")
    meanings = read_legend(legend)
    lines = dict(enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1))
    if preamble := re.match(r"\ufeff?\s*type \w+\s+height (\d+)\s+width (\d+)\s+map\b", text):
        body = list(lines.items())[len(preamble[0].splitlines()) :]
        layout = _Reading(dict(body), source, _MOVING_AI | meanings).layout()
        if (len(layout.rows), len(layout.rows[0])) != (int(preamble[1]), int(preamble[2])):
            raise InputError(
                f"{source} has {len(layout.rows)} rows of {len(layout.rows[0])}, not what its header says."
            )
        return layout
    layout = _below_any_header(lines, source, meanings, header)
    if not meanings.keys() & {"X", "x"} and "X" not in "".join(meanings.values()) and _is_fenced(layout.rows):
        raise InputError(
            f"{source} is fenced with X, which is a cell that can be entered at a cost. Among the env_kwargs, pass "
            "legend=X:# if it is a wall, and legend=X:X if it is not."
        )
    return layout


def _is_fenced(rows: tuple[str, ...]) -> bool:
    """Whether the map has no walls, and X all round it but for a way in and a way out."""
    if min(len(rows), len(rows[0])) < 3 or any("#" in row for row in rows):
        return False
    border = rows[0] + rows[-1] + "".join(row[0] + row[-1] for row in rows[1:-1])
    return len(border) - border.count("X") <= 2


def _below_any_header(lines: dict[int, str], source: str, meanings: dict[str, str], header: bool | None) -> Layout:
    if header is False:
        return _Reading(lines, source, meanings).layout()
    filled = [number for number, line in lines.items() if line.strip()]
    sized = _after_size_lines(lines, source, meanings)
    titles = re.split(r"[,;\t]| +", lines[filled[0]].replace('"', "").rstrip()) if len(filled) > 1 else []
    has_index = titles[:2] == ["", "0"]
    counts_columns = len(titles) > 1 and titles[has_index:] == [str(k) for k in range(len(titles) - has_index)]
    if header:
        body = {number: line for number, line in lines.items() if filled and number > filled[0]}
        if counts_columns and has_index:  # pandas numbers the rows too
            body = {number: re.sub(r'^"?\d+"?[,;\t ]', "", line) for number, line in body.items()}
        return sized or _Reading(body, source, meanings).layout()
    if not counts_columns:
        try:
            layout = _Reading(lines, source, meanings).layout()
        except InputError:
            if sized is None:
                raise
            return sized
        if sized is None:
            return layout
    what = "number the columns, as pandas does" if counts_columns else "be the map's size"
    raise InputError(
        f"{source}, line {filled[0]}: this line may {what}. Among the env_kwargs, pass header=true to skip it, or "
        "header=false if it is a row of cells."
    )


def _after_size_lines(lines: dict[int, str], source: str, meanings: dict[str, str]) -> Layout | None:
    """The map after one or two lines that give its size, if they do."""
    filled = [number for number, line in lines.items() if line.strip()][:2]
    sizes = []
    for number in filled:
        if not (match := re.fullmatch(r"\s*(\d{1,7})(?:[\s,;x×]+(\d{1,7}))?[\s,;]*", lines[number])):
            return None
        sizes += [int(size) for size in match.groups() if size]
        below = {later: line for later, line in lines.items() if later > number}
        with suppress(InputError):
            layout = _Reading(below, source, meanings).layout()
            shape = [len(layout.rows), len(layout.rows[0])]
            if sizes in (shape, shape[::-1], shape[:1]):
                return layout
    return None


class _Reading:
    def __init__(self, lines: dict[int, str], source: str, meanings: dict[str, str]) -> None:
        self.source, self.given = source, meanings
        self.meanings = {token: cell for cell in CELLS for token in (cell.lower(), cell)} | {"": ".", " ": "."}
        self.meanings |= {token.swapcase(): meaning for token, meaning in meanings.items()} | meanings
        self.delimiter = _delimiter(list(lines.values()), source)
        # In a spreadsheet's output a line of delimiters alone is a row of free cells, not a blank line.
        filled = [n for n, line in lines.items() if line.strip() or (self.delimiter and self.delimiter in line)]
        if not filled:
            raise InputError(f"{source} holds no map.")
        #: The number of each row's line.
        self.numbers = list(range(filled[0], filled[-1] + 1))
        if len(filled) < len(self.numbers) and not meanings.get(" "):
            self._check_gaps(lines, filled)
            self.numbers = filled
        self.lines = [lines[number] for number in self.numbers]

    def _writes_floor(self, tokens: Iterable[str]) -> bool:
        return any(token.strip() and self.meanings.get(token, "?")[:1] in (".", "F") for token in tokens)

    def _check_gaps(self, lines: dict[int, str], filled: list[int]) -> None:
        """Blank lines between all the rows are double spacing. Others may part two maps, or be a corridor."""
        blank = sorted(set(self.numbers) - set(filled))
        is_settled = self.delimiter or " " in self.given or self._writes_floor(set("".join(lines.values())))
        may_be_floor = not is_settled and any(lines[number] for number in blank)
        if may_be_floor or len(set(np.diff(filled))) > 1:
            hint = "" if is_settled else " If it is a row of floor, pass legend=space:."
            raise InputError(
                f"{self.source}, line {blank[0]}: this blank line parts the rows. Remove it if they are one map, "
                f"and otherwise give each map a file of its own.{hint}"
            )

    def layout(self) -> Layout:
        rows, count = [], 0
        for row in self._delimited() if self.delimiter else self._plain():
            rows.append(row)
            if (count := count + len(row)) > MAX_CELLS:
                raise InputError(f"{self.source} has more than {MAX_CELLS:,} cells, which is the limit.")
        if self.delimiter:
            rows = self._without_margins(self._without_remarks(rows))
        tokens = set().union(*rows)
        self._check(rows, tokens)
        letters = {token: self.meanings[token][0].replace("F", ".") for token in tokens}
        pays = {token: float(self.meanings[token][1:] or "nan") for token in tokens}
        paid = None if np.isnan([*pays.values()]).all() else np.array([[pays[token] for token in row] for row in rows])
        is_free = tokens & {"F", "f"} and not self.given.keys() & {"F", "f"}
        hint = " F is a free cell, as on FrozenLake: if it means finish, pass legend=F:G." if is_free else ""
        return Layout(tuple("".join(map(letters.__getitem__, row)) for row in rows), paid, hint)

    def _delimited(self) -> Iterator[Sequence[str]]:
        for number, line in zip(self.numbers, self.lines, strict=True):
            try:
                cells = next(csv.reader([line], delimiter=self.delimiter or ",", skipinitialspace=True), [])
            except csv.Error as error:
                raise InputError(f"{self.source}, line {number}: {error}.") from None
            yield [cell.strip() for cell in cells]

    def _plain(self) -> Sequence[Sequence[str]]:
        """A character a cell. Spaces are padding, unless only floor makes the rows even, or the legend says so."""
        if self.given.get(" "):
            width = max(map(len, self.lines))
            if width * len(self.lines) <= MAX_CELLS:
                return [line.ljust(width) for line in self.lines]
            raise InputError(f"{self.source} has more than {MAX_CELLS:,} cells, which is the limit.")
        packed = ["".join(line.split()) for line in self.lines]
        words = [line.split() for line in self.lines]
        long_words = (word for row in words for word in row if len(word) > 1)
        has_long_tokens = any(word in self.given or re.fullmatch(r"[+-]?\d+(\.\d+)?", word) for word in long_words)
        if has_long_tokens and len(set(map(len, words))) == 1 and len(words[0]) > 1:
            return words
        spaced = textwrap.dedent("\n".join(line.rstrip() for line in self.lines)).split("\n")
        has_gaps = any(len(row) > 1 for row in words)
        is_even = len(set(map(len, spaced))) == 1
        if " " in self.given or self._writes_floor(set().union(*packed)) or not (has_gaps or is_even):
            return packed
        if spaced == packed or len(set(map(len, packed))) > 1:
            return spaced if is_even else packed
        if set().union(*packed) <= self.meanings.keys():
            raise InputError(
                f"{self.source}: its spaces may be floor, or only keep its cells apart. Among the env_kwargs, pass "
                "legend=space:. for floor, or legend=space: to skip them."
            )
        return packed

    def _without_remarks(self, rows: list[Sequence[str]]) -> list[Sequence[str]]:
        """A last column that holds phrases, and no token of the map, is about the map."""
        last = {row[-1] for row in rows} - {""}
        are_words = all(re.search(r"[^\W\d]{3}", cell) and cell not in self.meanings for cell in last)
        if not any(" " in cell for cell in last) or not are_words or len(rows) < 2 or len(set(map(len, rows))) > 1:
            return rows
        rest: list[Sequence[str]] = [row[:-1] for row in rows]
        if not rest[0] or not set().union(*rest) <= self.meanings.keys():
            return rows
        return rest

    def _without_margins(self, rows: list[Sequence[str]]) -> list[Sequence[str]]:
        """Where free cells are written out, an edge of empty ones is stray separators."""
        if not self._writes_floor(set().union(*rows)) or "" in self.given or len(set(map(len, rows))) > 1:
            return rows
        down = [k for k, row in enumerate(rows) if any(row)]
        across = [k for k in range(len(rows[0])) if any(row[k] for row in rows)]
        kept: list[Sequence[str]] = [row[across[0] : across[-1] + 1] for row in rows[down[0] : down[-1] + 1]]
        self.numbers = self.numbers[down[0] : down[-1] + 1]
        self.lines = self.lines[down[0] : down[-1] + 1]
        return kept

    def _check(self, rows: list[Sequence[str]], tokens: set[str]) -> None:
        if unknown := sorted(tokens - self.meanings.keys()):
            self._refuse_tokens(rows, tokens, unknown)
        for number, line, row in zip(self.numbers, self.lines, rows, strict=True):
            if len(row) != len(rows[0]):
                has_spaces = not self.delimiter and " " in line.strip()
                hint = " If its spaces are floor, pass legend=space:." if has_spaces else ""
                raise InputError(
                    f"{self.source}, line {number}: this row has {len(row)} cells, but line {self.numbers[0]} has "
                    f"{len(rows[0])}.{hint}"
                )

    def _refuse_tokens(self, rows: list[Sequence[str]], tokens: set[str], unknown: list[str]) -> None:
        line = next(k for k, row in enumerate(rows) if not set(unknown).isdisjoint(row))
        column, token = next(cell for cell in enumerate(rows[line], 1) if cell[1] in unknown)
        where = f"{self.source}, line {self.numbers[line]}"
        message = f"{where}: cell {column} is {token[:20]!r}, not one of {' '.join(CELLS)}."
        if line == 0 and len(rows) > 1 and not set(unknown) & set().union(*rows[1:]):
            message += " If this line is a title or a header, remove it or pass header=true."
        elif column == len(rows[0]) > 1 and len(token) > 2 and not any(set(unknown) & set(row[:-1]) for row in rows):
            message += " If the last column holds remarks, remove it."
        if len(unknown) <= 20:
            found = " ".join(token[:20] for token in sorted(tokens) if token.strip())
            pattern = ",".join(f"{token[:20]}:?" for token in unknown)
            message += (
                f" Its tokens are {found}. Say what they mean among the env_kwargs, with one of those cells for "
                f"each ? in legend={pattern}"
            )
        raise InputError(message)


def _delimiter(lines: list[str], source: str) -> str | None:
    """A comma, a semicolon or a tab, if cells are separated by one. Tabs only around the rows are indentation."""
    for delimiter in ",;":
        if any(delimiter in line for line in lines):
            return delimiter
    tabbed = lines if source.lower().endswith(".tsv") else map(str.strip, lines)
    return "\t" if any("\t" in line for line in tabbed) else None

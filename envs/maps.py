"""Maps as people type or save them. A *token* is what the text has for a cell, and a `legend` says what it means."""

import csv
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_number

MAX_CELLS = 4_500_000
CELLS = ".FS#XTGH"
_MEANING = re.compile(r"([.FS#XTGH])([+-](?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?)?")
_SPELT = {"space": " ", "empty": ""}
_MOVING_AI = {"@": "#", "O": "#", "T": "#", "W": "#", "G": ".", "S": "."}


@dataclass(frozen=True)
class Layout:
    """`rows` in capitals with `.` for every free cell, and each cell's own reward, or NaN."""

    rows: tuple[str, ...]
    rewards: Array | None = None
    doubts: tuple[str, ...] = ()  # what a reader of the text might have meant otherwise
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
        if (token, meaning) != (" ", "") and (
            not _MEANING.fullmatch(meaning) or (meaning[0] == "#" and meaning != "#")
        ):
            raise InputError(
                f"the legend gives {token!r} the meaning {meaning!r}. Use one of "
                f"{' '.join(CELLS)}, with a signed reward after it if you like, as in G+5. A wall has none."
            )
        check_number(f"the reward of {token!r}", float(meaning[1:] or 0))
    return meanings


def parse(text: str, source: str) -> tuple[str, ...]:
    return read_layout(text, source).rows


def read_layout(text: str, source: str, legend: Any = None) -> Layout:
    """`source` names the text in messages."""
    meanings, lines = read_legend(legend), dict(enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1))
    if header := re.match(r"\ufeff?\s*type \w+\s+height (\d+)\s+width (\d+)\s+map\b", text):
        body = list(lines.items())[len(header[0].splitlines()) :]
        layout = _Reading(dict(body), source, _MOVING_AI | meanings).layout()
        if (len(layout.rows), len(layout.rows[0])) != (int(header[1]), int(header[2])):
            raise InputError(
                f"{source} has {len(layout.rows)} rows of {len(layout.rows[0])}, not what its header says."
            )
        return layout
    sized = _after_size_lines(lines, source, meanings)
    try:
        layout = _Reading(lines, source, meanings).layout()
    except InputError:
        if sized is None:
            raise
        return sized
    doubt = f"{source}: its first line was read as a row, though it could be the map's size. If it is, remove it."
    return layout if sized is None else replace(layout, doubts=(*layout.doubts, doubt))


def _after_size_lines(lines: dict[int, str], source: str, meanings: dict[str, str]) -> Layout | None:
    """The map after one or two lines that give its size, if they do."""
    filled, sizes = [number for number, line in lines.items() if line.strip()][:2], []
    for number in filled:
        if not (match := re.fullmatch(r"\s*(\d{1,7})(?:[\s,;x×]+(\d{1,7}))?[\s,;]*", lines[number])):
            return None
        sizes += [int(size) for size in match.groups() if size]
        with suppress(InputError):
            layout = _Reading(
                {later: line for later, line in lines.items() if later > number}, source, meanings
            ).layout()
            shape = [len(layout.rows), len(layout.rows[0])]
            if sizes in (shape, shape[::-1], shape[:1]):
                return layout
    return None


class _Reading:
    def __init__(self, lines: dict[int, str], source: str, meanings: dict[str, str]) -> None:
        self.source, self.given, self.doubts = source, meanings, list[str]()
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
            gap = next(number for number, kept in zip(self.numbers, filled, strict=False) if number != kept)
            self.doubts.append(f"{source}, line {gap}: a blank line was skipped, so the rows around it touch.")
            self.numbers = filled
        self.lines = [lines[number] for number in self.numbers]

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
        return Layout(tuple("".join(map(letters.__getitem__, row)) for row in rows), paid, tuple(self.doubts), hint)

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
        packed, words = ["".join(line.split()) for line in self.lines], [line.split() for line in self.lines]
        characters = set().union(*packed)
        has_long_tokens = any(
            len(word) > 1 and (word in self.given or _is_number(word)) for row in words for word in row
        )
        if has_long_tokens and len(set(map(len, words))) == 1 and len(words[0]) > 1:
            return words
        spaced = textwrap.dedent("\n".join(line.rstrip() for line in self.lines)).split("\n")
        writes_floor = any(self.meanings.get(character, "?")[:1] in (".", "F") for character in characters)
        if " " in self.given or writes_floor or spaced == packed or len(set(map(len, spaced))) > 1:
            return packed
        if len(set(map(len, packed))) > 1:
            return spaced
        self.doubts.append(
            f"{self.source}: its spaces were taken as padding, which gives rows of {len(packed[0])} cells. If they are "
            "floor, pass legend=space:. and otherwise legend=space: says that you mean it."
        )
        return packed

    def _without_remarks(self, rows: list[Sequence[str]]) -> list[Sequence[str]]:
        """A last column that holds words, and no token of the map, is about the map."""
        last = {row[-1] for row in rows} - {""}
        are_words = all(re.search(r"[^\W\d]{3}", cell) and cell not in self.meanings for cell in last)
        if not last or not are_words or len(rows) < 2 or len(set(map(len, rows))) > 1:
            return rows
        rest: list[Sequence[str]] = [row[:-1] for row in rows]
        if not rest[0] or not set().union(*rest) <= self.meanings.keys():
            return rows
        self.doubts.append(
            f"{self.source}: its last column, with {min(last)[:20]!r}, was taken for remarks and left out. If it is "
            "part of the map, say what it means with a legend."
        )
        return rest

    def _without_margins(self, rows: list[Sequence[str]]) -> list[Sequence[str]]:
        """Where free cells are written out, an edge of empty ones is stray separators."""
        writes_floor = any(token and self.meanings.get(token) in (".", "F") for token in set().union(*rows))
        if not writes_floor or "" in self.given or len(set(map(len, rows))) > 1:
            return rows
        down = [k for k, row in enumerate(rows) if any(row)]
        across = [k for k in range(len(rows[0])) if any(row[k] for row in rows)]
        kept: list[Sequence[str]] = [row[across[0] : across[-1] + 1] for row in rows[down[0] : down[-1] + 1]]
        if (len(kept), len(kept[0])) != (len(rows), len(rows[0])):
            self.numbers = self.numbers[down[0] : down[-1] + 1]
            self.lines = self.lines[down[0] : down[-1] + 1]
            self.doubts.append(
                f"{self.source}: its empty edges were taken for stray separators, which leaves {len(kept)} rows of "
                f"{len(kept[0])} cells. If they are floor, pass legend=empty:."
            )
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
        line, column, token = next(
            (line, column, token)
            for line, row in enumerate(rows)
            for column, token in enumerate(row, 1)
            if token in unknown
        )
        where = f"{self.source}, line {self.numbers[line]}"
        message = f"{where}: cell {column} is {token[:20]!r}, not one of {' '.join(CELLS)}."
        if line == 0 and len(rows) > 1 and not set(unknown) & set().union(*rows[1:]):
            message += " If this line is a title or a header, remove it."
        if len(unknown) <= 20:
            found = " ".join(token[:20] for token in sorted(tokens) if token.strip())
            example = ",".join(
                f"{token[:20]}:{guess}" for token, guess in zip(unknown, ".#SG" + "." * 20, strict=False)
            )
            message += f" Its tokens are {found}. Say what they mean among the env_kwargs, as in legend={example}"
        raise InputError(message)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+(\.\d+)?", word))


def _delimiter(lines: list[str], source: str) -> str | None:
    """A comma, a semicolon or a tab, if cells are separated by one. Tabs only around the rows are indentation."""
    for delimiter in ",;":
        if any(delimiter in line for line in lines):
            return delimiter
    tabbed = lines if source.lower().endswith(".tsv") else map(str.strip, lines)
    return "\t" if any("\t" in line for line in tabbed) else None

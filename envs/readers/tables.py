"""A table with one row for each transition, under a header that names its columns."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.arrays import TOLERANCE
from pgtorch.errors import InputError, first_few
from pgtorch.mdp import TabularMDP

MAX_ROWS = 5_000_000
_SPELLINGS = {
    "state": "state s from fromstate statefrom idstatefrom source src currentstate current stateid st",
    "action": "action a idaction actionid act at",
    "next state": "nextstate next to tostate stateto idstateto target destination dest "
    "successor newstate s' sprime snext nexts s2 sp ns st+1",
    "probability": "probability prob p pr chance transitionprobability transitionprob proba",
    "reward": "reward r rewards rew payoff immediatereward",
    "terminated": "terminated done terminal isterminal isdone end ends",
}
_COLUMNS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), 1.0) | dict.fromkeys(
    ("", "0", "0.0", "false", "no", "n", "f"), 0.0
)


class Header(NamedTuple):
    skipped: int  # lines, up to and with the header
    delimiter: str
    cells: list[str]
    names: list[str | None]  # of the columns that are known


def _column(cell: str) -> str | None:
    plain = re.sub(r"[^a-z0-9'+]", "", re.sub(r"[’′]", "'", cell.lower()))
    without_units = re.sub(r"[^a-z]", "", re.sub(r"\(.*\)|\[.*\]", "", cell.lower()))
    return _COLUMNS.get(plain) or (_COLUMNS.get(without_units) if len(cell) > 4 else None)


def find_header(text: str) -> Header | None:
    """A line near the top that names a state, an action and one more column. No map has one."""
    for number, line in enumerate(text[:20_000].splitlines()[:20], 1):
        for delimiter in ",;\t|":
            row = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell.strip() for cell in row]
            names = list(map(_column, cells))
            enough = 3 if any(len(cell) > 2 for cell in cells) else 4  # single letters might be a map's tokens
            if {"state", "action"} <= set(names) and len(set(names) - {None}) >= enough:
                return Header(number, delimiter, cells, names)
    return None


class _Table:
    def __init__(self, text: str, header: Header, source: str) -> None:
        self.source, self.header = source, header
        where, known = f"{source}, line {header.skipped}", [name for name in header.names if name]
        for name in _SPELLINGS:
            if known.count(name) != 1 and (known.count(name) or name != "terminated"):
                problem = "more than one column" if known.count(name) else "no column"
                raise InputError(f"{where}: the header has {problem} for the {name}. It has {', '.join(header.cells)}.")
        if text.count("\n") > MAX_ROWS + 100 or text.count("\r") > MAX_ROWS + 100:
            raise InputError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit.")
        body = itertools.islice(io.StringIO(text, newline=None), header.skipped, None)
        reader, width = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True), len(header.cells)
        cells: list[str] = []
        self.lines: list[int] = []
        try:
            for row in reader:
                if "".join(row).strip():
                    self.lines.append(header.skipped + reader.line_num)
                    if len(row) != width and "".join(row[width:]).strip():
                        raise self.error(-1, f"this row has {len(row)} cells, but the header has {width}")
                    cells += row if len(row) == width else (row + [""] * width)[:width]
        except csv.Error as error:
            raise InputError(f"{source}, line {header.skipped + reader.line_num}: {error}.") from None
        if not self.lines:
            raise InputError(f"{source} has a header, but no transitions.")
        self.columns = {name: list(map(str.strip, cells[k::width])) for k, name in enumerate(header.names) if name}
        for k in range(max(map(header.names.index, known)) + 1, width):
            spilt = [row for row, cell in enumerate(cells[k::width]) if cell.strip()]
            if spilt and not header.cells[k]:
                raise self.error(spilt[0], "this row goes on past the header's last column")

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.source}, line {self.lines[row]}: {problem}.")

    def convert(self, name: str, meaning: Callable[[str], Any]) -> Array:
        """A column, by the `meaning` of each different cell. That raises ValueError with what the cell should be."""
        column, meanings = self.columns[name], {}
        for cell in dict.fromkeys(column):
            try:
                meanings[cell] = meaning(cell)
            except ValueError as error:
                found = repr(cell[:30]) if cell else "missing"
                raise self.error(column.index(cell), f"the {name} is {found}: {error}") from None
        return np.array(list(map(meanings.__getitem__, column)))

    def numbers(self) -> tuple[Array, Array]:
        """The probabilities and rewards. A comma is a decimal one if some number shows that it must be."""
        cells = {*self.columns["probability"], *self.columns["reward"]}
        commas = any("," in cell and not re.fullmatch(r"\W?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in cells)

        def number(cell: str) -> float:
            plain = re.sub(r"\s", "", cell).replace("−", "-") if not cell.isascii() or " " in cell else cell
            if ("." in plain) if commas else ("," in plain):
                raise ValueError("write numbers with one kind of decimal mark, and none between thousands")
            top, slash, bottom = plain.replace(",", ".").removesuffix("%").partition("/")
            try:
                value = float(top) / (float(bottom) if slash else 100 if plain.endswith("%") else 1)
            except (ValueError, ZeroDivisionError):
                raise ValueError("it must be a number") from None
            if not np.isfinite(value):
                raise ValueError("it must be finite. Leave out an action that cannot be taken")
            return value

        return self.convert("probability", number), self.convert("reward", number)

    def numbered(self, *names: str) -> tuple[list[Array], tuple[str, ...], bool]:
        """These columns as indices, the name of each index, and whether those are more than 0, 1, 2, …."""
        cells = list(dict.fromkeys(itertools.chain(*(self.columns[name] for name in names))))
        whole = {
            cell: int(match[1]) for cell in cells if (match := re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0{1,2})?", cell))
        }
        keys: dict[str, Any] = whole if len(whole) == len(cells) else {cell: cell for cell in cells if cell}
        order = sorted(set(keys.values())) if keys is whole else list(keys)
        index = {key: number for number, key in enumerate(order)}

        def meaning(cell: str) -> int:
            if not cell:
                raise ValueError("every row needs one")
            return index[keys[cell]]

        return [self.convert(name, meaning) for name in names], tuple(map(str, order)), order != list(range(len(order)))


def _flag(cell: str) -> float:
    if cell.lower() not in _FLAGS:
        raise ValueError("it must be true or false")
    return _FLAGS[cell.lower()]


def _as_seen(name: str) -> str:
    """A name without the colour codes and other characters that no editor shows."""
    return "".join(filter(str.isprintable, re.sub(r"\x1b\[[\d;]*m", "", " ".join(name.split()))))


def _check_spelling(table: _Table, names: tuple[str, ...], column: Array, idle: Array) -> None:
    """Refuse two names that look the same, or that differ in case alone if one is `idle`, with no rows of its own."""
    seen, active = (
        dict[str, str](),
        {_as_seen(names[index]).casefold(): names[index] for index in np.flatnonzero(~idle)},
    )
    for index, name in enumerate(names):
        look = _as_seen(name)
        if seen.setdefault(look, name) != name:
            problem = f"{name!r} and {seen[look]!r} differ only in what cannot be seen"
        elif idle[index] and look.casefold() in active:
            problem = f"{name!r} has no rows, but {active[look.casefold()]!r} has"
        else:
            continue
        raise table.error(int((column == index).argmax()) % len(table.lines), f"{problem}. Spell them alike")


def read_transitions(text: str, header: Header, source: str) -> tuple[TabularMDP, str]:
    """The MDP, which starts in its first state, and a line that says what was read."""
    table = _Table(unicodedata.normalize("NFC", text), header, source)
    (state, following), states, are_named = table.numbered("state", "next state")
    (action,), actions, have_names = table.numbered("action")
    probability, reward = table.numbers()
    ends = np.bincount(state, minlength=len(states)) == 0
    if are_named:
        _check_spelling(table, states, np.r_[state, following], ends)
    _check_spelling(table, actions, action, np.zeros(len(actions), bool))
    if (bad := (probability < -1e-12) | (probability > 1 + TOLERANCE)).any():
        raise table.error(int(bad.argmax()), f"the probability is {probability[bad.argmax()]:g}, not from 0 to 1")
    pair = np.unique(state * len(actions) + action, return_inverse=True)[1]
    sums = np.bincount(pair, probability)[pair]
    if (bad := np.abs(sums - 1) > TOLERANCE).any():
        row = int(bad.argmax())
        which = f"state {states[state[row]]}, action {actions[action[row]]}"
        raise table.error(row, f"the probabilities of {which} sum to {sums[row]:g}, not 1")

    terminated = ends[following] | (table.convert("terminated", _flag) > 0 if "terminated" in table.columns else False)
    resting = np.flatnonzero(ends)  # each gets one outcome, which stays, pays 0 and terminates
    listed, added = (state, action, probability, following, reward, terminated), (resting, 0, 1.0, resting, 0.0, True)
    outcomes = [np.append(column, np.full(len(resting), more)) for column, more in zip(listed, added, strict=True)]
    try:
        mdp = TabularMDP.from_outcomes(*outcomes, np.eye(1, len(states), int(ends.argmin()))[0], "listed")  # type: ignore[call-arg]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    mdp.state_names = states if are_named else None
    mdp.action_names = actions if have_names else None

    parts = [f"{len(state):,} transitions, {len(states):,} states and {len(actions):,} actions"]
    if missing := int((~mdp.mask[~ends]).sum()):
        parts.append(f"{missing:,} pairs have no rows and are not allowed")
    if len(resting):
        parts.append(f"terminal, with no rows: {first_few([states[s] for s in resting], 5)}")
    if ignored := [cell for cell, name in zip(header.cells, header.names, strict=True) if cell and not name]:
        parts.append(f"ignored columns: {', '.join(ignored)}")
    return mdp, f"{source} has {'; '.join(parts)}."

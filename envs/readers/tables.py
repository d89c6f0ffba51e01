"""A table with one row for each transition, under a header that names its columns."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.envs.readers.names import find_slip, find_twins
from pgtorch.envs.readers.toy_text import as_start
from pgtorch.errors import InputError, first_few
from pgtorch.model.arrays import TOLERANCE, plain_array, shaped
from pgtorch.model.mdp import TabularMDP

MAX_ROWS = 5_000_000
_MOST_IDLE_PAIRS = 5_000_000  # with no rows, where those are nine in ten
_SPELLINGS = {
    "state": "state s from fromstate statefrom idstatefrom source src currentstate current stateid st",
    "action": "action a idaction actionid act at",
    "next state": "nextstate next to tostate stateto idstateto target destination dest "
    "successor newstate s' sprime snext nexts s2 sp ns st+1",
    "probability": "probability prob p pr chance transitionprobability transitionprob proba",
    "reward": "reward r rewards rew payoff immediatereward",
    "terminated": "terminated done terminal isterminal isdone end ends dones isterminated terminals terminateds "
    "termination terminations terminates terminate ended isend episodeend episodedone gameover finished isfinished",
}
_RESHAPING = {
    "next state": " Write a row for each next state, with its name and its probability in two columns.",
    "reward": " If the rewards are kept elsewhere, add a column reward with each row's.",
}
_ABOUT_ENDING = re.compile(
    r"done|termin|finish|final|absorb|continu|alive|(?<![a-z])(end|ending|over|stop|last|term)\b"
)
_SHARE = re.compile(r"0?[.,]\d+|[01]([.,]0*)?|\d+(\.\d+)?%|\d+/\d+")
_COLUMNS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), 1.0) | dict.fromkeys(
    ("", "0", "0.0", "false", "no", "n", "f"), 0.0
)


class Header(NamedTuple):
    skipped: int  # lines, up to and with the header
    delimiter: str
    cells: list[str]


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
                return Header(number, delimiter, cells)
    return None


def check_not_headerless(text: str, source: str) -> None:
    """Refuse rows of transitions with no header, which would be read as a map."""
    rows = [re.split(r"\s*[,;\t]\s*", line.strip()) for line in text[:20_000].splitlines()[:20] if line.strip()]
    if rows and all(len(row) in (4, 5, 6) for row in rows):
        columns = zip(*rows, strict=False)
        are_numbers = [all(re.fullmatch(r"[-+\d.e/%]*\d%?", cell) for cell in column) for column in columns]
        has_words = all(re.search(r"[^\W\d]{2}", row[0]) for row in rows)
        has_shares = any(re.fullmatch(r"0?\.\d*[1-9]\d*", cell) for row in rows for cell in row[2:])
        if any(are_numbers[2:]) and (has_words or has_shares):
            raise InputError(
                f"{source} looks like rows of transitions with no header. Add a first line that names the columns, "
                "such as: state,action,next state,probability,reward. If it is a map, pass a legend."
            )


def _rows(text: str, header: Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header, after the number of its first line. Blank rows and lines of comment are skipped."""
    body = itertools.islice(io.StringIO(text, newline=None), header.skipped, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    line = header.skipped + 1
    try:
        for row in reader:
            last = header.skipped + reader.line_num
            if last > line and any(cell.partition("\n")[2].count(header.delimiter) >= 4 for cell in row):
                raise csv.Error("a quote opens here and takes in the rows below. Close it, or remove it")
            if row and row[0].startswith("#") and header.cells[0] != "#":
                if sum(bool(cell.strip()) for cell in row) >= 5:
                    raise csv.Error("this row starts with #. Remove the row if it is a comment, and otherwise the #")
            elif "".join(row).strip():
                yield line, row
            line = last + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}.") from None


def _may_mark_ends(title: str, cells: list[str]) -> bool:
    """Whether a column that is not known may say which transitions terminate, by its title or by its cells."""
    title = title.lower().replace("_", " ")
    values = {cell.strip().lower() for cell in set(cells)}
    if re.search(r"trunc|time ?out|time ?limit", title) or not values <= _FLAGS.keys():
        return False
    return bool(_ABOUT_ENDING.search(title) or values & {"true", "yes"})


def check_length(rows: int, source: str) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit.")


class Table:
    """Columns of cells under their titles. `places` numbers the rows, by their lines if a file's `header` is given."""

    def __init__(
        self, source: str, titles: list[str], columns: list[list[str]], places: list[int], header: Header | None = None
    ) -> None:
        self.source, self.places, self.header = source, places, header
        where = f"{source}, line {header.skipped}" if header else source
        names = list(map(_column, titles))
        for name in _SPELLINGS:
            if names.count(name) != 1 and (name in names or name not in ("terminated", "probability")):
                problem = "more than one column" if name in names else "no column"
                advice = "" if name in names else _RESHAPING.get(name, "")
                raise InputError(
                    f"{where}: {'the header' if header else 'it'} has {problem} for the {name}. "
                    f"It has {', '.join(titles)}.{advice}"
                )
        if not places:
            raise InputError(f"{source} has a header, but no transitions.")
        self.columns = {name: list(map(str.strip, cells)) for name, cells in zip(names, columns, strict=True) if name}
        self.others = [(titles[k], columns[k]) for k, name in enumerate(names) if not name]
        self.is_log = "probability" not in names
        if self.is_log:
            self._check_unweighted()
            self.columns["probability"] = ["1"] * len(places)
        for title, cells in self.others:
            if "terminated" not in names and _may_mark_ends(title, cells):
                raise InputError(
                    f"{where}: the column {title!r} may say which transitions end the episode. If it is true for "
                    "those, name it terminated. Otherwise remove it, or add a column terminated."
                )

    def _check_unweighted(self) -> None:
        """Rows are counted only if no column that is not known may hold their probabilities or counts."""
        for title, cells in self.others:
            has_shares = all(_SHARE.fullmatch(cell.strip()) for cell in cells) and set(cells) - {"0", "1"}
            if has_shares or re.search(r"prob|count|freq|weight|likel|^n$", title.lower()):
                raise InputError(
                    f"{self.source} has no column for the probability, but {title!r} may hold that. If so, name it "
                    "probability. If each row is one observed transition, remove it."
                )

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.source}, {'line' if self.header else 'row'} {self.places[row]}: {problem}.")

    def convert(self, name: str, meaning: Callable[[str], Any]) -> Array:
        """A column, by the `meaning` of each different cell. That raises ValueError with what the cell should be."""
        column = self.columns[name]
        meanings = {}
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
        grouped = {cell for cell in self.columns["reward"] if re.fullmatch(r"\W?[1-9]\d{0,2}\.\d{3}", cell)}
        points = any("." in cell for cell in (cells - grouped).union(self.columns["probability"]))

        def number(cell: str) -> float:
            plain = re.sub(r"\s", "", cell).replace("−", "-") if not cell.isascii() or " " in cell else cell
            if ("." in plain) if commas else ("," in plain):
                raise ValueError("write numbers with one kind of decimal mark, and none between thousands")
            if self.header and self.header.delimiter == ";" and cell in grouped and not points:
                raise ValueError(
                    f"among semicolons its point may mark thousands. Write {plain.replace('.', '')} or {plain}0"
                )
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
        matches = (re.fullmatch(r"\+?(-?\d{1,18})(?:[.,]0{1,2})?", cell) for cell in cells)
        digits = {match[0]: match[1] for match in matches if match}
        whole = {cell: int(text) for cell, text in digits.items()}
        # 1.0 is how a column of floats writes 1, but 01 beside 1 may be another state.
        are_numbers = len(whole) == len(cells) and len(set(whole.values())) == len(set(digits.values()))
        keys: dict[str, Any] = whole if are_numbers else {cell: cell for cell in cells if cell}
        order = sorted(set(keys.values())) if keys is whole else list(keys)
        index = {key: number for number, key in enumerate(order)}

        def meaning(cell: str) -> int:
            if not cell:
                raise ValueError("every row needs one")
            return index[keys[cell]]

        return [self.convert(name, meaning) for name in names], tuple(map(str, order)), order != list(range(len(order)))


def table_of_text(text: str, header: Header, source: str) -> Table:
    check_length(max(text.count("\n"), text.count("\r")) - 100, source)  # some lines are not rows
    width = len(header.cells)
    last_known = max(k for k, title in enumerate(header.cells) if _column(title))
    untitled = [k for k in range(last_known + 1, width) if not header.cells[k]]
    cells: list[str] = []
    lines = []
    for line, row in _rows(unicodedata.normalize("NFC", text), header, source):
        if len(row) != width and "".join(row[width:]).strip():
            raise InputError(f"{source}, line {line}: this row has {len(row)} cells, but the header has {width}.")
        if untitled and any(row[k].strip() for k in untitled if k < len(row)):
            raise InputError(f"{source}, line {line}: this row goes on past the header's last column.")
        cells += row if len(row) == width else (row + [""] * width)[:width]
        lines.append(line)
    return Table(source, header.cells, [cells[k::width] for k in range(width)], lines, header)


def _flag(cell: str) -> float:
    if cell.lower() not in _FLAGS:
        raise ValueError("it must be true or false")
    return _FLAGS[cell.lower()]


def _check_twins(table: Table, names: tuple[str, ...], column: Array) -> None:
    if found := find_twins(names):
        raise table.error(int((column == found[0]).argmax()) % len(table.places), found[1])


def _named_terminal(terminal: Any, states: tuple[str, ...], ends: Array, source: str) -> Array:
    """Flags for the states that `terminal` names: one name, a list, or names with commas between."""
    if not isinstance(terminal, list | tuple | set):
        terminal = [terminal] if str(terminal) in states else str(terminal).split(",")
    rowless = {states[s]: s for s in np.flatnonzero(ends)}
    named = np.zeros(len(states), bool)
    for name in (str(name).strip() for name in terminal):
        if name not in rowless:
            listed = first_few(list(rowless), 10) or "none"
            raise InputError(f"terminal names {name!r}, but the states with no rows in {source} are: {listed}.")
        named[rowless[name]] = True
    return named


def _check_slips(table: Table, states: tuple[str, ...], ends: Array, dead_ends: Array, unreached: Array) -> None:
    """Refuse a dead end, or a state that nothing leads to, whose name is near another's."""
    names = np.array(states, object)
    if slip := find_slip(names[dead_ends].tolist(), names[~ends].tolist()):
        raise table.error(
            table.columns["next state"].index(slip[0]),
            f"{slip[0]!r} has no rows, and is spelt much like {slip[1]!r}. Correct it or, if it ends the episode, "
            f"pass terminal={slip[0]} among the env_kwargs",
        )
    if slip := find_slip(names[unreached].tolist(), states):
        raise table.error(
            table.columns["state"].index(slip[0]),
            f"no row leads to {slip[0]!r}, which is spelt much like {slip[1]!r}. Correct it, remove its rows or, if "
            f"episodes start there, pass initial={slip[0]} among the env_kwargs",
        )


def _check_size(n_states: int, n_actions: int, listed: int, source: str) -> None:
    if n_states * n_actions - listed > max(_MOST_IDLE_PAIRS, 9 * listed):
        raise InputError(
            f"{source} has {n_states:,} states and {n_actions:,} actions, so a policy would have "
            f"{n_states * n_actions:,} entries for the {listed:,} pairs that have rows. Use the same few names for "
            "the actions of every state, such as 0, 1, 2."
        )


def read_transitions(table: Table, initial: Any = None, terminal: Any = ()) -> tuple[TabularMDP, str]:
    """The MDP, which starts in its first state unless `initial` is given, and a line that says what was read.

    `terminal` names states that are meant to have no rows.
    """
    source = table.source
    (state, following), states, are_named = table.numbered("state", "next state")
    (action,), actions, have_names = table.numbered("action")
    probability, reward = table.numbers()
    ends = np.bincount(state, minlength=len(states)) == 0
    flagged = table.convert("terminated", _flag) > 0 if "terminated" in table.columns else np.zeros(len(state), bool)
    first = int(ends.argmin())
    meant = _named_terminal(terminal, states, ends, source)
    default = states[first] if are_named else first
    start = as_start(default if initial is None else initial, len(states), states if are_named else None)
    start = shaped("initial", start, (len(states),))
    if are_named:
        _check_twins(table, states, np.r_[state, following])
        dead_ends = ends & ~meant & (np.bincount(following[~flagged], minlength=len(states)) > 0)
        unreached = np.bincount(following, minlength=len(states)) == 0
        if initial is not None:
            unreached &= plain_array(start) == 0
        _check_slips(table, states, ends, dead_ends, unreached)
    _check_twins(table, actions, action)
    if (bad := (probability < -1e-12) | (probability > 1 + TOLERANCE)).any():
        raise table.error(int(bad.argmax()), f"the probability is {probability[bad.argmax()]:g}, not from 0 to 1")
    pair = np.unique(state * len(actions) + action, return_inverse=True)[1]
    _check_size(len(states), len(actions), int(pair.max()) + 1, source)
    if table.is_log:
        probability = probability / np.bincount(pair)[pair]
    sums = np.bincount(pair, probability)[pair]
    if (bad := np.abs(sums - 1) > TOLERANCE).any():
        row = int(bad.argmax())
        which = f"state {states[state[row]]}, action {actions[action[row]]}"
        raise table.error(row, f"the probabilities of {which} sum to {sums[row]:g}, not 1")

    terminated = ends[following] | flagged
    resting = np.flatnonzero(ends)  # each gets one outcome, which stays, pays 0 and terminates
    listed = (state, action, probability, following, reward, terminated)
    added = (resting, 0, 1.0, resting, 0.0, True)
    outcomes = [np.append(column, np.full(len(resting), more)) for column, more in zip(listed, added, strict=True)]
    try:
        mdp = TabularMDP.from_outcomes(*outcomes, start, "listed")  # type: ignore[call-arg]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    mdp.state_names = states if are_named else None
    mdp.action_names = actions if have_names else None

    parts = [f"{len(state):,} transitions, {len(states):,} states and {len(actions):,} actions"]
    if table.is_log:
        parts.append("with no probabilities, each row is counted as one observed transition")
    if missing := int((~mdp.mask[~ends]).sum()):
        parts.append(f"pairs with no rows, which are not allowed: {missing:,}")
    if len(resting):
        parts.append(f"terminal, with no rows: {first_few([states[s] for s in resting], 5)}")
    if ignored := [title for title, _ in table.others if title]:
        parts.append(f"ignored columns: {', '.join(ignored)}")
    note = f"{source} has {'; '.join(parts)}."
    if initial is None:
        note += f" It starts in state {states[first]}; `initial` changes that."
    return mdp, note

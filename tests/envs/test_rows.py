"""One table in each of its forms. Working reaches `high` half of the time, which then pays 1 for ever."""

import json
from pathlib import Path

import pandas
import pytest

import pgtorch as pg

from support import close

NAMES = "state", "action", "next", "prob", "reward"
ROWS = [("low", "wait", "low", 1, 0), ("low", "work", "low", 0.5, 0), ("low", "work", "high", 0.5, 0)]
ROWS += [("high", "wait", "high", 1, 1)]
DICTS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
TABLE = {
    "low": {"wait": [(1, "low", 0, False)], "work": [(0.5, "low", 0, False), (0.5, "high", 0, False)]},
    "high": {"wait": [(1, "high", 1)]},
}
WORTH = 0.9 * 0.5 * 10 / (1 - 0.9 * 0.5)


def saved(name, text):
    Path(name).write_text(text)
    return name


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        lambda: DICTS,
        lambda: pandas.DataFrame(DICTS),
        lambda: TABLE,
        lambda: saved("a.json", json.dumps(DICTS)),
        lambda: saved("b.json", json.dumps(TABLE)),
    ],
)
def test_every_form_gives_the_same_mdp(form):
    mdp = pg.make_mdp(form())
    assert mdp.state_names == ("low", "high")
    close(pg.optimum(mdp, pg.AverageValue(0.9)).value, WORTH)


def test_rows_with_no_probability_are_counted_and_that_is_said():
    log = [{name: row[name] for name in row if name != "prob"} for row in [*DICTS, DICTS[-1]]]
    for source in (log, saved("log.csv", pandas.DataFrame(log).to_csv(index=False))):
        with pytest.warns(UserWarning, match="counted as one observed transition"):
            close(pg.optimum(pg.make_mdp(source), pg.AverageValue(0.9)).value, WORTH)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("bare.csv", "low,wait,low,1,0\nlow,work,high,0.5,0", "Add a first line"),
        ("bare.csv", "0,0,0,1,0\n0,1,1,0.5,0", "Add a first line"),
        ("wide.csv", "state,action,p_low,p_high,reward\nlow,wait,1,0,0", "a row for each next state"),
        ("moves.csv", "state,action,next state,probability\nlow,wait,low,1", "add a column reward"),
        ("odds.csv", "state,action,next state,odds,reward\nlow,wait,low,0.5,0", "name it probability"),
        ("cut.json", '[{"state": ', "line 1: this is not JSON"),
        ("other.json", "[1, 2]", "list of dicts"),
    ],
)
def test_other_shapes_are_told_how_to_change(name, text, advice):
    with pytest.raises(pg.InputError, match=advice):
        pg.make_mdp(saved(name, text))

"""Maps that were made for other programs."""

import math
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.envs.maps import read_layout

from support import close, run

pytestmark = pytest.mark.filterwarnings("error")


def read(name, text, **kwargs):
    Path(name).write_text(text)
    return pg.make_mdp(name, kwargs)


def best(mdp):
    return pg.optimum(mdp, pg.AverageValue(0.9)).value


@pytest.mark.parametrize(
    ("name", "text", "kwargs", "value"),
    [
        ("finish.txt", "S.#\n..F\n", {"legend": "F:G"}, 0.9**2),
        ("walled.txt", "#######\n#S    #\n# ### #\n#    G#\n#######\n", {}, 0.9**5),
        ("spaces.txt", "S  #\n#  G\n", {"legend": {" ": "."}}, 0.9**3),
        ("spaces.txt", "S\n#  G\n", {"legend": "space:."}, 0.9**3),
        ("digits.csv", "2,0,1\n1,0,3\n", {"legend": "0:.,1:#,2:S,3:G"}, 0.9**2),
        ("digits.txt", "2 3\n2 0 -1\n-1 0 10\n", {"legend": {0: ".", -1: "#", 2: "S", 10: "G+10"}}, 8.1),
        ("sized.txt", "2\nS.\n#G\n", {}, 0.9),
        ("sized.txt", "3\n2\nS..\n#.G\n", {}, 0.81),
        ("exits.csv", ",,5\nS,,1\n-8,-8,-8\n", {"legend": "5:G+5,1:G+1,-8:H-8"}, 5 * 0.9**2),
        ("octile.map", "type octile\nheight 2\nwidth 3\nmap\n..@\nT..\n", {"start": [0, 0], "goal": [-1, -1]}, 0.81),
    ],
)
def test_values_of_maps(name, text, kwargs, value):
    close(best(read(name, text, **kwargs)), value)


def test_a_map_where_nothing_pays_is_built_with_a_warning():
    with pytest.warns(UserWarning, match="nothing pays.*F is a free cell.*legend=F:G"):
        close(best(read("finish.txt", "S.#\n..F\n")), 0)
    with pytest.warns(UserWarning, match="nothing pays"):
        read("cut.txt", "S#G")
    for name in ("octile.map", "octile.txt"):
        with pytest.warns(UserWarning, match="goal=ROW,COLUMN"):
            assert read(name, "type octile\nheight 2\nwidth 3\nmap\n..@\nT..\n").n_states == 4


def test_a_map_where_nothing_pays_is_not_trained(capsys):
    Path("finish.txt").write_text("S.F")
    for world in (["--env", "finish.txt"], ["--env-kwargs", "layout=S.F"]):
        assert run("train", *world, "--updates", 1, "--out", "run") == 2
        assert "legend=F:G" in capsys.readouterr().err and not Path("run").exists()
    assert run("train", "--env", "finish.txt", "--entropy", 1, "--updates", 1, "--out", "run") == 0


def test_a_fence_of_x_needs_a_legend():
    """Round the wall it is eight moves, and through it two. The last pays 0."""
    text, costs = "XXXXX\nXSXGX\nX X X\nX X X\nX   X\nXXXXX\n", {"reward_step": -1, "reward_target": 0}
    with pytest.raises(pg.InputError, match="legend=X:# if it is a wall"):
        read("map.txt", text, **costs)
    for legend, value in (("X:#", -7), ("X:X", -1)):
        mdp = read("map.txt", text, legend=legend, **costs)
        pg.save_mdp(mdp, "map.npz")
        close(pg.optimum(pg.make_mdp("map.npz"), pg.AverageValue(1)).value, value)


DIGITS = {"legend": "0:.,1:#,2:S,3:G"}


@pytest.mark.parametrize(
    ("text", "kwargs", "message", "choices"),
    [
        ("S  G\n", {}, "legend=space:", [({"legend": "space:."}, ("S..G",)), ({"legend": "space:"}, ("SG",))]),
        ("S#G\n   \n###\n", {}, "line 2.*legend=space:", [({"legend": "space:."}, ("S#G", "...", "###"))]),
        ("S.\n.G\n\nS#\n.G\n", {}, "line 3: this blank line", []),
        ("1,2\n2,3\n", DIGITS, "size.*header=true", [({"header": True}, ("SG",)), ({"header": False}, ("#S", "SG"))]),
        ("0,1,2\n2,0,3\n", DIGITS, "pandas", [({"header": True}, ("S.G",)), ({"header": False}, (".#S", "S.G"))]),
        (",0,1\n0,2,0\n1,1,3\n", DIGITS, "pandas", [({"header": True}, ("S.", "#G"))]),
    ],
)
def test_a_map_with_two_readings_is_refused_until_one_is_chosen(text, kwargs, message, choices):
    with pytest.raises(pg.InputError, match=message):
        read("map.txt", text, **kwargs)
    for choice, rows in choices:
        assert read("map.txt", text, **kwargs, **choice).grid.rows == rows


def test_the_legend_in_an_error_cannot_be_pasted_unfilled():
    with pytest.raises(pg.InputError) as refusal:
        read("map.txt", "SAB\nBBG")
    with pytest.raises(pg.InputError, match=r"gives 'A' the meaning '\?'"):
        read("map.txt", "SAB\nBBG", legend=str(refusal.value).partition("legend=")[2])


@pytest.mark.parametrize(
    ("text", "kwargs", "message"),
    [
        ("2,0,1\n1,0,3\n", {}, r"^(?!.*header).*tokens are 0 1 2 3.*legend=0:\?,1:\?,2:\?,3:\?"),
        ("S.G", {"legend": "1"}, "token:meaning"),
        ("S.G", {"legend": "1:wall"}, "'WALL'"),
        ("S.G", {"legend": "1:G+1e999"}, "finite"),
        ("S#G", {"goal": [0, 1]}, "on a wall"),
        ("S.G", {"start": [0, 3]}, "column of start"),
        ("3\nS.\n.G", {}, "line 1"),
        ("type octile\nheight 3\nwidth 2\nmap\n..\n..", {}, "header"),
    ],
)
def test_bad_maps_and_legends_are_named(text, kwargs, message):
    with pytest.raises(pg.InputError, match=message):
        read("map.txt", text, **kwargs)


def test_a_legend_from_the_command_line_is_stored_with_its_run():
    Path("digits.csv").write_text("0,0,1\n1,0,5\n")
    assert (
        run(
            "train",
            "--env",
            "digits.csv",
            "--env-kwargs",
            "legend=0:.,1:#,5:G+5",
            "start=0,0",
            "--updates",
            1,
            "--out",
            "run",
        )
        == 0
    )
    close(pg.load_run("run").summary["optimum"], 5 * 0.81)


@settings(max_examples=150)
@given(st.data(), st.sampled_from([",", ";", "\t", " "]), st.booleans())
def test_what_a_legend_writes_it_reads_back(data, separator, sized):
    tokens = data.draw(
        st.lists(st.sampled_from(["0", "1", "-8", "10", "@", "wall", "G", "*"]), min_size=1, unique=True)
    )
    legend = {token: data.draw(st.sampled_from(["#", ".", "S", "G+5", "X-0.5"])) for token in tokens}
    rows = data.draw(st.lists(st.lists(st.sampled_from(tokens), min_size=3, max_size=3), min_size=1, max_size=4))
    layout = read_layout(
        f"{len(rows)} 3\n" * sized + "\n".join(map(separator.join, rows)), "map.txt", legend | {"space": ""}
    )
    assert layout.rows == tuple("".join(legend[token][0] for token in row) for row in rows)
    if layout.rewards is not None:
        close(np.nan_to_num(layout.rewards), [[float(legend[token][1:] or 0) for token in row] for row in rows])


@settings(max_examples=200)
@given(st.text("S#G012 ,\n\t-x", max_size=25), st.text("01 :,.#G+5", max_size=8))
def test_mangled_maps_and_legends_give_a_world_or_our_error(text, legend):
    with warnings.catch_warnings(action="ignore"), suppress(pg.InputError):
        assert math.isfinite(best(read("map.txt", text, legend=legend or None)))

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.envs.maps import read_layout

from support import close, random_mdp, uniform

ROWS = ("S.#", "...", ".XG")


def read(content, name="map.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return pg.make_mdp(name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.txt", "S.#\n...\n.XG"),
        ("MAP.TXT", "sf#\nfff\nfxg\n"),
        ("map.txt", "\ufeff\r\n  S . #\r\n  . . .  \r\n  . X G\r\n\r\n"),
        ("map.txt", "\tS.#\n\t...\n\t.XG\n\t\n"),
        ("map.txt", "S\t.\t#\r.\t.\t.\r.\tX\tG\r"),
        ("map.txt", "  S\t.\t#\n  .\t.\t.\n  .\tX\tG\n"),
        ("map.csv", "S,,#\n,,\n,X,G\n"),
        ("map.csv", '"S"; ""; "#"\r\n;;\r\n"";"X";"G"\r\n'),
        ("map.csv", "S,.,#\n,,\n.,X,G\n"),
        ("map.csv", "S.#\n...\n.XG\n"),
        ("map.tsv", "\nS\t\t#\n\t\t\n\tX\tG\n\n"),
        ("map.tsv", "S . #\n. . .\n. X G\n"),
    ],
)
def test_maps_as_people_save_them(name, content):
    mdp, clean = read(content, name), pg.make_mdp("pgtorch/GridWorld-v0", {"layout": ROWS})
    assert mdp.grid.rows == ROWS and all(map(np.array_equal, mdp.table, clean.table))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nS..\n..\n", r"map\.txt, line 3: this row has 2 cells, but line 2 has 3"),
        ("S.\n.?\n", r"map\.txt, line 2: cell 2 is '\?'"),
        ("My maze\nS.\n.G\n", r"map\.txt, line 1: .* title"),
        ("S.\n\n.?\n", r"line 3: cell 2"),
        (",\nS,.\n.,?\n", r"line 3: cell 2"),
        ("S,.,1\n.,G,1\n", "line 1: cell 3 is '1'"),
        ("S,wall,wall\n.,G,wall\n", "line 1: cell 2 is 'wall'"),
        ("S,.,goal\n.,.,\n", "cell 3 is 'goal'"),
        ("S,.\n.,XX\n", "line 2: cell 2 is 'XX'"),
        (b"S.\n.\xe9\n", r"map\.txt, line 2: this is not UTF-8"),
        ("S.\n.G".encode("utf-16"), "not UTF-8"),
        (" \n", "holds no map"),
        ("." * 5_000_000, "more than 4,500,000 cells"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_bad_maps_name_the_file_the_line_and_the_cause(content, message):
    with pytest.raises(pg.InputError, match=message):
        read(content)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        "S.\n\n.G\n",
        "S,.\n  \n.,G\n",
        "S,.,\n.,G,\n",
        ";S;F\n;F;G\n",
        "\n,\nS,.\n.,G\n",
        "S,.\n.,G\n,\n,\n",
        "S,.,start here\n.,G,\n",
    ],
)
def test_an_untidy_map_with_one_reading_is_read_in_silence(content):
    assert read(content).grid.rows == ("S.", ".G")


@pytest.mark.filterwarnings("error")
def test_a_legend_keeps_empty_edges_and_a_column_of_words():
    Path("map.csv").write_text("S,.,wall\n.,G,wall\n,,\n")
    assert pg.make_mdp("map.csv", {"legend": "empty:.,wall:#"}).grid.rows == ("S.#", ".G#", "...")


@st.composite
def typed_maps(draw):
    width, delimiter = draw(st.integers(2, 5)), draw(st.sampled_from(["", " ", ",", ";", "\t", ", "]))
    rows = ["S" * width, *draw(st.lists(st.text(".S#XTGH", min_size=width, max_size=width), max_size=4))]
    free = draw(st.sampled_from([".", "F", ""] if delimiter.strip(" ") else [".", "F"]))
    indent, end = draw(st.sampled_from(["", "   "])), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    lines = [indent + delimiter.join(free if cell == "." else cell for cell in row) for row in rows]
    text = (
        draw(st.sampled_from(["", "\ufeff"]))
        + end * draw(st.integers(0, 2))
        + end.join(lines)
        + end * draw(st.integers(0, 2))
    )
    return tuple(rows), text.lower() if draw(st.booleans()) else text


@settings(max_examples=300)
@given(typed_maps())
def test_every_spelling_of_a_map_gives_the_same_rows(case):
    assert read_layout(case[1], "map.txt", {"X": "X", " ": ""}).rows == case[0]


@pytest.mark.filterwarnings("ignore:nothing pays")
@settings(max_examples=300)
@given(
    st.text('.S#Gx,;\t \n\r"\0ß', max_size=20).map(str.encode) | st.binary(max_size=20),
    st.sampled_from(["a.txt", "a.tsv"]),
)
def test_any_bytes_give_a_map_or_a_clear_error(content, name):
    try:
        rows = read(content, name).grid.rows
    except pg.InputError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert "".join(rows).replace(".", "") == "".join(c for c in content.decode().upper() if c in "S#XTGH")


@pytest.mark.parametrize("name", ["lake", "continuing", "pgtorch/ShortCorridor-v0"])
def test_saving_loses_nothing(name, lake):
    mdp = {"lake": lake, "continuing": random_mdp(0, 5, 2, 3, 0.3).continuing()}.get(name) or pg.make_mdp(name)
    pg.save_mdp(mdp, "world.npz")
    again = pg.make_mdp("world.npz")
    assert all(map(np.array_equal, mdp.table, again.table)) and np.array_equal(mdp.features, again.features)
    assert (mdp.grid, mdp.restarts) == (again.grid, again.restarts)


@pytest.mark.parametrize(
    "shown",
    [
        [{"image": np.full((2, 1), k, np.uint8), "turn": np.float32(k / 3), 7: "go"} for k in range(2)],
        [((0, 1), frozenset({2}), b"\0"), ((0, 2), {3}, [float("inf"), 0.1 + 0.2, True])],
        [None, 2**70],
        [(0, 1), (1, None)],
    ],
)
def test_saving_keeps_observations_that_are_not_one_array(shown):
    mdp = random_mdp(0, 2, 2, 2, 0.3)
    mdp.observations = shown
    pg.save_mdp(mdp, "world.npz")
    assert repr(pg.make_mdp("world.npz").observations) == repr(mdp.observations)


def test_observations_that_would_need_pickling_are_refused():
    mdp = random_mdp(0, 2, 2, 2, 0.3)
    mdp.observations = [Path("a"), Path("b")]
    with pytest.raises(pg.InputError, match=r"Path cannot be saved without pickling.*list\(map\(str"):
        pg.save_mdp(mdp, "world.npz")
    assert not Path("world.npz").exists()
    mdp.observations = list(map(str, mdp.observations))
    pg.save_mdp(mdp, "world.npz")
    assert pg.make_mdp("world.npz").observations.tolist() == ["a", "b"]


def test_a_terminal_state_is_still_worth_nothing_after_saving():
    mdp = pg.TabularMDP.from_arrays([[[0, 1]], [[0, 1]]], [[5], [0]], initial=[0.5, 0.5], terminal=[False, True])
    pg.save_mdp(mdp, "world.npz")
    close(pg.state_values(pg.make_mdp("world.npz").replace(rewards=[[1], [1]]), [[1], [1]], 0.9), [1, 0])


def test_an_archive_of_arrays():
    np.savez("world.npz", transitions=[[[0.5, 0.5]], [[0, 1]]], rewards=[[1], [0]], terminal=[False, True])
    mdp = pg.make_mdp(Path("world.npz"))
    close(pg.average_value(mdp, uniform(mdp), 1), 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"transitions": np.full((2, 3, 3), 1 / 3), "rewards": np.zeros((3, 2))}, "swapaxes"),
        ({"P": [1], "R": [1]}, r"its keys are \['P', 'R'\]"),
        ({"transitions": np.array([{}]), "rewards": [1]}, "never unpickled"),
        ({"transitions": ["a"], "rewards": [1]}, "real numbers"),
    ],
)
def test_bad_archives_are_named(arrays, message):
    np.savez("world.npz", **arrays)
    with pytest.raises(pg.InputError, match=f"world.npz: .*{message}"):
        pg.make_mdp("world.npz")


def test_a_small_file_that_claims_a_huge_array_is_refused_unread():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|b1", "fortran_order": False, "shape": (50_000, 4, 50_000)})
    with zipfile.ZipFile("world.npz", "w") as archive:
        archive.writestr("transitions.npy", header.getvalue())
    with pytest.raises(pg.InputError, match="the limit is 4 GB"):
        pg.make_mdp("world.npz")
    with pytest.raises(pg.InputError, match="as a NumPy archive"):
        read("not an archive", "other.npz")

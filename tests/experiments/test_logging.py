"""The columns of a run."""

from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch.commands import plotting

from support import close, run

BANDIT = pg.TabularMDP.from_arrays([[[1], [1]]], [[1, 0]])


def test_a_recorder_logs_values_of_your_own():
    with pg.Recorder("run", BANDIT, pg.AverageReward()) as recorder:
        recorder.log([[0.5, 0.5]], loss=torch.tensor(2.0, requires_grad=True))
        for values in ({"gap": 0}, {"loss": [1, 2]}, {"loss": torch.ones(2)}, {"loss": None}):
            with pytest.raises(pg.InputError, match="logged value"):
                recorder.log([[1, 0]], **values)
        recorder.log([[1, 0]], 10, loss=1, late=lambda: 3)
    history = pg.load_run("run").history
    close(history["gap"], [0.5, 0])
    close(history["loss"], [2, 1])
    np.testing.assert_array_equal(history["late"], [np.nan, 3])


def test_the_default_run_ends_with_a_gap_of_0(capsys):
    assert run("train", "--record", "minimal") == 0
    gaps = [line.split("gap")[1].strip() for line in capsys.readouterr().out.splitlines() if "gap " in line]
    assert gaps[-9:] == ["0"] * 9


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_gap_beyond_rounding_keeps_its_sign(size):
    class Generous(pg.AverageReward):
        optimum = pg.AverageReward.optimum

        def __call__(self, mdp, pi):
            return super().__call__(mdp, pi) * (1 + 1e-12)

    bandit = BANDIT.replace(rewards=[[size, 0]])
    with pg.Recorder("run", bandit, Generous()) as recorder:
        recorder.log([[1, 0]])
    close(pg.load_run("run").history["gap"] / size, -1e-12, 1e-15)


def test_a_gap_of_0_is_not_drawn_as_a_positive_one(monkeypatch):
    with pg.Recorder("run", BANDIT, pg.AverageReward()) as recorder:
        recorder.log([[0.5, 0.5]])
        recorder.log([[1, 0]])
    figures = []
    monkeypatch.setattr(plotting, "save_figure", lambda figure, path: figures.append(figure))
    assert run("plot", "run", "--log-y") == 0
    (axes,) = figures[0].axes
    first, last = axes.lines[0].get_ydata()
    assert last < axes.get_ylim()[0] < first == 0.5


@pytest.mark.parametrize("n_states", [2, 33, 5000])
def test_a_row_is_the_same_to_the_bit_alone_and_among_seeds(n_states):
    words = ["--env", "pgtorch/Garnet-v0", "--env-kwargs", f"n_states={n_states}", "branching=2", "--init-scale", 1]
    words += ["--updates", 2, "--record", "minimal", "--no-compile"]
    assert (
        run("train", *words, "--seeds", 3, "--out", "seeds") == run("train", *words, "--seed", 1, "--out", "one") == 0
    )
    assert Path("seeds/seed-1/metrics.csv").read_text() == Path("one/metrics.csv").read_text()


@pytest.mark.parametrize("words", ["--seeds 2 --init-scale 1", "--env FrozenLake-v1 --gradient actor-critic"])
def test_rows_are_the_same_however_long_they_wait(words, monkeypatch):
    for out, seconds in (("at-once", -1), ("late", np.inf)):
        monkeypatch.setattr("pgtorch.experiments.running._WAITING_SECONDS", seconds)
        assert run("train", *words.split(), "--updates", 120, "--record", "minimal", "--out", out) == 0
    first, second = ([path.read_text() for path in sorted(Path(out).rglob("*.csv"))] for out in ("at-once", "late"))
    assert first == second and len(first[-1].splitlines()) == 1 + 103


def test_a_logged_function_is_called_before_the_next_update():
    Path("counting.py").write_text(
        "import pgtorch as pg\n"
        "class Count:\n"
        "    calls = 0\n"
        "    def __call__(self, mdp, pi, metric, *, generator):\n"
        "        self.calls += 1\n"
        "        return pg.Estimate(metric(mdp, pi), logged={'calls': lambda: self.calls})\n"
    )
    assert run("train", "--gradient", "counting:Count", "--updates", 5, "--record", "minimal", "--out", "run") == 0
    assert pg.load_run("run").history["calls"].tolist() == [1, 2, 3, 4, 5, 6]

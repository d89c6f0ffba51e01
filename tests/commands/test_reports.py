"""`evaluate`, and what all figures share."""

import re
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from pgtorch.commands.evaluation import _rules_out

from support import close, run


def figures(text, label):
    """The sampled mean, its half-width, and the exact value in a row."""
    return [float(word) for word in re.search(rf"{label}\s+(\S+) ± (\S+)\s+(\S+)", text).groups()]


@pytest.mark.slow
def test_evaluate_explains_frozen_lakes_time_limit(capsys):
    assert (
        run("train", "--env", "FrozenLake-v1", "--gamma", 1, "--optimizer", "natural", "--updates", 150, "--out", "run")
        == 0
    )
    assert run("evaluate", "run", "--episodes", 1500, "--gif", "play.gif") == 0
    text = capsys.readouterr().out
    whole, limited = figures(text, "no time limit"), figures(text, "time limit of 100")
    close(whole[2], 14 / 17, 1e-6)
    assert all(abs(mean - exact) < 2 * spread for mean, spread, exact in (whole, limited))
    assert limited[0] < whole[0] - 0.05 and "would cut" in text and Image.open("play.gif").n_frames > 3


@pytest.mark.parametrize(
    ("words", "label"),
    [
        ("--metric reward --env-kwargs layout=cliff", "first 200 steps"),
        ("--env MiniGrid-Empty-5x5-v0", "no time limit"),
    ],
)
@pytest.mark.slow
def test_evaluate_agrees_with_the_exact_value(words, label, capsys):
    assert run("train", *words.split(), "--updates", 10, "--out", "run") == 0
    assert run("evaluate", "run", "--episodes", 200, "--horizon", 200, "--gif", "play.gif") == 0
    mean, spread, exact = figures(capsys.readouterr().out, label)
    assert abs(mean - exact) < 2 * spread < abs(exact)


TIRING = """
import gymnasium

class Tiring(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, False, False, {}

gymnasium.register("Tiring-v0", Tiring)
"""


def test_evaluate_says_when_the_model_is_wrong(capsys, monkeypatch):
    Path("tiring.py").write_text(TIRING)
    assert run("train", "--env", "tiring:Tiring-v0", "--gamma", 0.999, "--updates", 1, "--out", "run") == 0

    def tire(env):  # as the playing begins, when every earlier check of the model has passed
        env.unwrapped.pay = 0.0

    monkeypatch.setattr("pgtorch.commands.evaluation.lift_time_limit", tire)
    assert run("evaluate", "run", "--episodes", 2) == 2
    assert "the model of tiring:Tiring-v0 is wrong" in capsys.readouterr().err


def test_returns_rule_a_value_out_only_if_a_rare_reward_cannot_explain_it():
    nothing = np.zeros(500)
    assert _rules_out(nothing, 0.3, 1) and _rules_out(nothing, -0.3, 1) and not _rules_out(nothing, 0.01, 1)


@pytest.mark.slow
def test_figures_need_no_latex_and_take_any_name():
    Path(name := "a\x1b$_.txt").write_text("S.G")
    with matplotlib.rc_context({"text.usetex": True}):
        assert run("train", "--env", name, "--updates", 2, "--out", "run") == run("plot", "run") == 0
        assert run("audit", "--env", name, "--episodes", 100, "--out", "audit.svg") == 0
    assert ElementTree.parse("audit.svg").getroot().tag.endswith("svg")


def test_ticks_of_many_steps_stay_apart(monkeypatch):
    figures = []
    monkeypatch.setattr("pgtorch.commands.plotting.save_figure", lambda figure, _: figures.append(figure))
    assert run("train", "--gradient", "reinforce", "--updates", 14, "--record", "minimal") == 0
    assert run("plot", "runs", "--x", "env_steps") == 0
    figures[0].draw_without_rendering()
    boxes = [label.get_window_extent() for label in figures[0].axes[0].get_xticklabels()]
    assert min(right.x0 - left.x1 for left, right in pairwise(boxes)) > 5

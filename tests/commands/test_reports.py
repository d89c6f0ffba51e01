"""`evaluate` and `audit`."""

import math
import re
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

import pgtorch as pg
from pgtorch.analysis.audit import examine, variants
from pgtorch.commands.evaluation import _rules_out
from pgtorch.experiments.records import checkpoint

from support import close, run, uniform


def figures(text, label):
    """The sampled mean, its half-width, and the exact value in a row."""
    return [float(word) for word in re.search(rf"{label}\s+(\S+) ± (\S+)\s+(\S+)", text).groups()]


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
def test_evaluate_agrees_with_the_exact_value(words, label, capsys):
    assert run("train", *words.split(), "--updates", 10, "--out", "run") == 0
    assert run("evaluate", "run", "--episodes", 200, "--horizon", 200, "--gif", "play.gif") == 0
    mean, spread, exact = figures(capsys.readouterr().out, label)
    assert abs(mean - exact) < 2 * spread < abs(exact)


def test_exact_figures_lie_in_the_sampled_intervals(grid):
    pi, generator, findings = uniform(grid), torch.Generator().manual_seed(1), {}
    for name, metric, options in variants(grid, pi, pg.AverageValue(0.9), 10, [0.5]):
        findings[name] = found = examine(name, grid, pi, metric, options, 5000, generator)
        assert found.sampled_bias.low <= found.bias + 1e-6 and found.bias <= found.sampled_bias.high
        assert found.sampled_angle.low <= found.angle + 1e-4 and found.angle <= found.sampled_angle.high
    for name in ("plain", "baseline"):
        assert findings[name].variance == pytest.approx(findings[name].sampled_variance.value, rel=0.1)
        assert findings[name].episodes_needed == pytest.approx(100 * findings[name].variance, abs=1)
    assert findings["no γᵗ"].endless_bias is None and findings["cut short"].episodes_needed == float("inf")


@pytest.mark.slow
def test_audit_of_a_world_and_of_a_run(capsys):
    assert run("audit", "--episodes", 200) == 0
    assert "44%" in (text := capsys.readouterr().out) and "0.551%" in text
    assert run("train", "--env", "FrozenLake-v1", "--updates", 5, "--out", "run") == 0
    assert run("audit", "run", "--episodes", 200, "--out", "run.pdf") == 0
    assert Path("audit.png").exists() and Path("run.pdf").exists()
    assert run("audit", "run", "--env", "Taxi-v4") == 2
    assert run("audit", "--env-kwargs", "layout=maze", "size=51") == 2 and "1,000 states" in capsys.readouterr().err


def test_a_saturated_policy_gets_true_figures_or_none():
    def findings(rewards, logits, metric):
        mdp = pg.TabularMDP.from_arrays(torch.ones(1, 3, 1), [rewards])
        pi = torch.tensor([logits], dtype=torch.float64).softmax(-1)
        return examine("plain", mdp, pi, metric, {}, 1000, torch.Generator().manual_seed(0))

    found = findings([1, 0.3, 0], [0, -50, -50], pg.AverageValue(0.9))
    assert found.bias < 1e-7 and math.isnan(found.sampled_bias.low) and found.episodes_needed > 1e20
    assert findings([1, 1, 0], [0, 0.1, -50], pg.AverageValue(0.9)) is None  # lost in the rounding of a tie
    assert findings([1, 0.3, 0], [0, -50, -50], pg.AverageReward()) is None  # under the solver's absolute error


def test_audit_of_a_converged_run_blames_no_unbiased_estimator(capsys):
    assert run("train", "--env-kwargs", "layout=S.G", "--updates", 500, "--out", "run") == 0
    assert run("audit", "run", "--episodes", 200) == 0
    assert re.search(r"plain +175 +0% +- ", text := capsys.readouterr().out) and "left out" in text


TIRING = """
import gymnasium

class Tiring(gymnasium.Env):
    "It stops paying after 1,000 steps, which no check of its model lasts."
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(self.time < 1000), False, False, {}

gymnasium.register("Tiring-v0", Tiring)
"""


def test_evaluate_says_when_the_model_is_wrong(capsys):
    Path("tiring.py").write_text(TIRING)
    assert run("train", "--env", "tiring:Tiring-v0", "--gamma", 0.999, "--updates", 1, "--out", "run") == 0
    assert run("evaluate", "run", "--episodes", 2) == 2
    assert "the model of tiring:Tiring-v0 is wrong" in capsys.readouterr().err


def test_returns_rule_a_value_out_only_if_a_rare_reward_cannot_explain_it():
    nothing = np.zeros(500)
    assert _rules_out(nothing, 0.3, 1) and _rules_out(nothing, -0.3, 1) and not _rules_out(nothing, 0.01, 1)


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


def test_the_audit_of_actor_critic_names_the_best_lambda(capsys):
    best = []
    for episodes in (1, 10**8):
        assert run("audit", "--gradient", "actor-critic", "--episodes", episodes, "--trace-decays", 0, 0.5, 1) == 0
        best += re.findall(r"The best λ for .* is (\S+)\.", text := capsys.readouterr().out)
    assert best == ["0", "1"] and re.search(r"^1 +0\.0%", text, re.M) and Path("audit.png").exists()


@pytest.mark.parametrize("gradient", ["actor-critic", "reinforce"])
def test_the_audit_of_a_run_uses_its_own_estimator_and_parameters(gradient, capsys):
    words = "--env-kwargs layout=S.X/..G --policy linear --horizon 5 --trace-decay 0.3 --updates 4 --out run"
    assert run("train", *words.split(), "--gradient", gradient) == run("audit", "run", "--episodes", 100) == 0
    saved, state = pg.load_run("run"), checkpoint.load(Path("run/checkpoint.safetensors"))["estimator"]
    case = saved.world, saved.policy, saved.metric
    if gradient == "reinforce":
        sums, weights = state["running"][:-1].T
        moments = pg.reinforce_moments(*case, horizon=5, baseline=(sums / weights).nan_to_num())
    else:
        moments = pg.actor_critic_moments(
            *case, horizon=5, trace_decay=0.3, critic=state["members"][0]["critic"]["values"]
        )
    (truth,) = torch.autograd.grad(saved.metric(saved.world, saved.policy()), saved.policy.weights)
    bias, variance = (moments.mean - truth).norm() / truth.norm(), moments.total_variance / truth.norm() ** 2
    assert re.search(rf"{bias:.1%} +{variance:.3g} ", capsys.readouterr().out)

"""What a run does with the settings that it is not given."""

from pathlib import Path

import gymnasium
import pytest

import pgtorch as pg

from support import close, run


def train(words, out="run"):
    assert run("train", "--updates", 1, "--record", "minimal", *words.split(), "--out", out) == 0
    return pg.load_run(out)


CHOICES = """
import pgtorch as pg

def bare(mdp, pi, metric, *, generator):
    return metric(mdp, pi)

def full(mdp, pi, metric, *, generator):
    return pg.Estimate(metric(mdp, pi), advantages=pg.advantages(mdp, pi, metric))

def plain(mdp, pi):
    return pg.average_value(mdp, pi, 0.5)
"""


@pytest.mark.parametrize(
    ("words", "optimizer"),
    [
        ("", "natural"),
        ("--gradient reinforce", "natural"),
        ("--policy timed --time-limit 3", "natural"),
        ("--gradient choices:full", "natural"),
        ("--gradient choices:bare", "adam"),
        ("--metric choices:plain", "adam"),
        ("--policy linear", "adam"),
    ],
)
def test_the_natural_gradient_is_chosen_wherever_it_applies(words, optimizer):
    Path("choices.py").write_text(CHOICES)
    assert train(words).config.optimizer == optimizer


def test_four_rooms_is_solved():
    """The goal is 20 moves away, and the last one pays 1."""
    close(train("--env-kwargs layout=four_rooms --updates 1000").summary["objective"], 0.9**19, 1e-9)


WORLDS = [
    *(f"--env {name}" for name in gymnasium.registry if name.startswith("pgtorch/")),
    *(f"--env-kwargs layout={name}" for name in ("four_rooms", "cliff", "maze")),
    *(f"--env {name}" for name in ("FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4")),
]


@pytest.mark.parametrize("metric", ["--gamma 0.9", "--gamma 0.99", "--metric reward"])
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.slow
def test_every_world_is_solved_with_no_tuning(world, metric):
    summary = train(f"{world} {metric} --updates 1000").summary
    assert abs(summary["gap"]) <= 1e-6 * (abs(summary["optimum"]) or 1)

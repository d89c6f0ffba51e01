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


@pytest.mark.parametrize(
    ("first", "flags"),
    [
        ("", "--policy mlp --gradient reinforce"),
        ("--optimizer adam", "--policy mlp --gradient reinforce"),
        ("--policy mlp", "--policy table"),
        ("--gradient reinforce --optimizer natural", "--gamma 0.99"),
        ("--optimizer adam --lr 0.7", "--gradient reinforce"),
    ],
)
def test_flags_that_change_a_runs_method_bring_the_new_defaults(first, flags):
    train(first)
    assert train(f"--config run/config.toml {flags}", "changed").config == train(f"{first} {flags}", "fresh").config


def test_a_rate_is_not_handed_to_another_optimiser():
    train("--optimizer adam --lr 0.7")
    assert train("--config run/config.toml --optimizer sgd", "other").config.lr == 1


PATIENT = """
import pgtorch as pg

def objective(mdp, pi, gamma=0.99):
    return pg.average_value(mdp, pi, gamma)

def few(mdp, pi, metric, *, generator, episodes=3):
    return pg.Estimate(metric(mdp, pi), env_steps=episodes)
"""


def test_a_part_of_ones_own_keeps_its_defaults(capsys):
    """The uniform policy earns −0.352 a step on the grid, from its stationary start."""
    Path("patient.py").write_text(PATIENT)
    saved = train("--metric patient:objective --gradient patient:few")
    close(saved.history["objective"][0], -35.2, 1e-9)
    assert (saved.config.gamma, saved.history["env_steps"][-1]) == (0.99, 3)
    assert "gamma 0.99" in capsys.readouterr().out
    close(train("--metric patient:objective --gamma 0.9", "given").history["objective"][0], -3.52)
    close(train("--config given/config.toml", "again").history["objective"][0], -3.52)
    Path("study.toml").write_text('metric = "patient:objective"\nupdates = 1\nrecord = "minimal"')
    assert run("sweep", "study.toml") == 0 and pg.load_run("runs/study/seed-0").config.gamma == 0.99


@pytest.mark.parametrize("words", ["--entropy 0.1", "--gradient patient:few --horizon 5"])
def test_a_flag_that_a_part_would_ignore_is_refused(words, capsys):
    Path("patient.py").write_text(PATIENT)
    assert run("train", "--metric", "patient:objective", "--updates", 1, *words.split()) == 2
    assert "would ignore" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "least"),
    [("CliffWalking-v1 --gamma 1", -20), ("Taxi-v4 --gamma 0.99", 5.5), ("FrozenLake-v1 --gamma 0.99", 0.52)],
)
def test_reinforce_learns_with_no_tuning_on_each_of_ten_seeds(world, least):
    assert run("train", *f"--env {world} --gradient reinforce --seeds 10 --record minimal --out runs".split()) == 0
    found = [pg.load_run(path).summary["objective"] for path in Path("runs").iterdir()]
    print(world, min(found))
    assert len(found) == 10 and min(found) >= least

"""Each protocol, filled by one file outside the package."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg

from support import close, run, uniform

OBJECTIVE = """
import pgtorch as pg

class Spread:
    "The average value, with the entropy of d."
    def __init__(self, gamma, weight):
        self.value, self.weight = pg.AverageValue(gamma), weight
    def __call__(self, mdp, pi):
        d = pg.stationary_distribution(mdp, pi)
        return self.value(mdp, pi) - self.weight * (d * d.log()).sum()
"""
SYSTEM = """
import torch
from pgtorch.objectives.chain import Chain
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System

class Inverse(System):
    def __init__(self, mdp, choice, chance, wide):
        super().__init__(mdp, choice, chance, wide)
        ends = torch.eye(self.graph.size + 1).double()[:, :-1]
        tails, heads = ends[self.graph.tail], ends[self.graph.head]
        self.inverse = torch.linalg.inv(tails.T @ ((choice * chance)[..., None] * (tails - heads)))
    def values(self, rewards):
        return (self.inverse @ rewards[..., None])[..., 0]
    def visits(self, sources):
        return Scaled((sources[:, None] @ self.inverse)[:, 0])

def value(mdp, pi, gamma):
    return Chain(mdp, pi[None], gamma, solver=Inverse).values()[0, :-1] @ mdp.initial
"""
ESTIMATOR_AND_UPDATE = """
import torch, pgtorch as pg

def sampled(mdp, pi, metric, *, generator, episodes):
    steps = pg.sample(mdp, pi, episodes=episodes, horizon=7, generator=generator)
    score = pi[steps.states, steps.actions].log().sum(-1)
    return pg.Estimate((score * steps.rewards.sum(-1)).mean(), 7 * episodes, samples=steps, logged={"seven": 7})

class Counting:
    def __init__(self):
        self.counts = torch.zeros(25)
    def __call__(self, policy, record):
        self.counts += record.samples.states.flatten().bincount(minlength=25)
        policy.logits += record.gradient / (1 + self.counts[:, None]).sqrt()
    def state_dict(self):
        return {"counts": self.counts}
    def load_state_dict(self, state):
        self.counts = state["counts"]

counting = Counting()
"""
POLICY = """
import torch

class Network(torch.nn.Module):
    def __init__(self, mdp, width):
        super().__init__()
        self.states, self.head = torch.nn.Embedding(mdp.n_states, width), torch.nn.Linear(width, mdp.n_actions)
    def forward(self):
        return self.head(self.states.weight).softmax(-1)
"""
CASES = {
    "objective": (OBJECTIVE, "--metric {}:Spread --metric-kwargs weight=0.5 --init-scale 1", 0),
    "system": (SYSTEM, "--metric {}:value --init-scale 1", 0),
    "estimator": (ESTIMATOR_AND_UPDATE, "--gradient {}:sampled --episodes 5", 35),
    "update": (ESTIMATOR_AND_UPDATE, "--gradient {0}:sampled --episodes 5 --optimizer {0}:counting", 35),
    "policy": (POLICY, "--policy {}:Network --policy-kwargs width=3 --gradient reinforce --horizon 4", 256),
}


@pytest.mark.parametrize("part", CASES)
@pytest.mark.slow
def test_a_part_of_ones_own_trains_in_seeds_and_resumes(part, monkeypatch):
    source, words, steps = CASES[part]
    Path(f"my_{part}.py").write_text(source)
    words = words.format(f"my_{part}").split()
    assert run("train", *words, "--seeds", 2, "--updates", 3, "--out", "both") == 0
    assert run("train", "--resume", "both", "--updates", 6) == 0
    histories = [Path(f"both/seed-{seed}/metrics.csv").read_text() for seed in (0, 1)]
    for seed in (0, 1):
        assert run("train", *words, "--seed", seed, "--updates", 6, "--record", "minimal", "--out", seed) == 0
        assert Path(f"{seed}/metrics.csv").read_text() == histories[seed] != histories[1 - seed]
    assert run("evaluate", "both/seed-1", "--episodes", 2) == 0
    with monkeypatch.context() as patch:
        patch.setattr("pgtorch.experiments.plugins.load", None)
        saved = pg.load_run("both/seed-1")
    assert saved.history["env_steps"].tolist() == [steps * update for update in range(7)]
    assert (saved.summary["gap"] is None) == (part in ("objective", "system"))
    close(saved.metric(saved.world, saved.policy()), saved.history["objective"][-1], 1e-6)
    if part == "system":
        close(saved.history["objective"], saved.history["average_value"])
    if part == "estimator":
        close(saved.history["seven"], 7)


def test_an_objective_has_a_gap_only_if_it_knows_its_own_optimum():
    Path("shifted.py").write_text(
        "import pgtorch as pg\n"
        "class Unknown(pg.AverageValue):\n"
        "    def __call__(self, mdp, pi): return super().__call__(mdp, pi) + 1\n"
        "class Known(Unknown):\n"
        "    def optimum(self, mdp): return super().optimum(mdp).value\n"
    )
    for name in ("Unknown", "Known"):
        assert run("train", "--metric", f"shifted:{name}", "--updates", 1, "--record", "minimal", "--out", name) == 0
    assert pg.load_run("Unknown").summary["optimum"] is None
    close(pg.load_run("Known").summary["optimum"], 7.799360, 1e-6)


def test_what_an_objective_cannot_do_is_named(grid):
    def plain(mdp, pi):
        return pg.average_value(mdp, pi, 0.9)

    for method, parts in {
        "returns": {"estimator": pg.Reinforce()},
        "advantages": {"update": pg.NaturalGradient()},
    }.items():
        with pytest.raises(pg.InputError, match=f"plain has no `{method}`"):
            next(pg.ascend(grid, pg.SoftmaxPolicy(25, 5), plain, updates=1, **parts))
    assert not pg.check_estimator(pg.exact, grid, uniform(grid), plain, samples=20).biased


def test_the_natural_gradient_steps_by_an_estimators_advantages_or_refuses(grid):
    def giving(advantages):
        return lambda mdp, pi, metric, generator: pg.Estimate(metric(mdp, pi), advantages=advantages)

    policy, given, metric = pg.SoftmaxPolicy(25, 5), torch.randn(25, 5).double(), pg.AverageValue(0.5)
    next(pg.ascend(grid, policy, metric, updates=1, estimator=giving(given), update=pg.NaturalGradient(1)))
    close(policy.logits, 2 * given)
    with pytest.raises(pg.InputError, match="would be ignored"):
        next(pg.ascend(grid, policy, metric, updates=1, estimator=giving(None), update=pg.NaturalGradient(1)))


@pytest.mark.parametrize(
    "metric", [pg.AverageValue(0.8, 3), pg.AverageReward(0.1), pg.AverageValue(0.8, np.ones(16) / 16)]
)
@pytest.mark.slow
def test_a_recorder_writes_a_run_that_every_reader_takes(lake, metric, capsys):
    best = pg.optimum(lake, metric)
    with pg.Recorder("runs/mine", lake, metric) as recorder:
        for update, share in enumerate((0, 0.5, 1)):
            recorder.log((share * best.policy + (1 - share) * uniform(lake)).numpy(), env_steps=10 * update)
    saved = pg.load_run("runs/mine")
    assert saved.history["env_steps"].tolist() == [0, 10, 20] and saved.summary["updates"] == saved.config.updates == 2
    close(saved.history["gap"][[0, 2]], [best.value - metric(lake, uniform(lake)), 0])
    close(saved.metric(saved.world, saved.policy()), best.value)
    assert any(Path("runs/mine").glob("events.out*")) and Path("runs/mine/policy.png").exists()
    assert run("plot", "runs", "--x", "env_steps") == run("evaluate", "runs/mine", "--episodes", 5) == 0
    assert run("train", "--resume", "runs/mine") == 2 and "loop of its own" in capsys.readouterr().err
    with pytest.raises(pg.InputError, match="already holds a run"), pg.Recorder("runs/mine", lake, metric):
        pass


def test_a_recorder_keeps_what_it_logged_before_an_error(lake):
    def loop():
        with pg.Recorder("run", lake, lambda mdp, pi: pi[0, 0]) as recorder:
            recorder.log(uniform(lake), 5)
            recorder.log(uniform(lake), 4)

    with pytest.raises(pg.InputError, match=re.escape("the steps so far")):
        loop()
    saved = pg.load_run("run")
    assert saved.summary is None and saved.history["objective"].tolist() == [0.25]

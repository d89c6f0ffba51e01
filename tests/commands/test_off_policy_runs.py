"""Losses and behaviours from the command line."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pgtorch as pg

from support import close, run

TOKENS = "--env pgtorch/Tokens-v0 --gamma 1 "
STALE = " --behavior sync_every=4 temperature=2"
SLOW = pytest.mark.slow
LOSSES = """
import torch

def ppo(log_probs, old_log_probs, advantages, mask, eps=0.1):
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages)

class Fading:
    calls = 0

    def __call__(self, log_probs, old_log_probs, advantages, mask):
        self.calls += 1
        return -advantages * log_probs / self.calls

class Saved(Fading):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
"""


@pytest.fixture(autouse=True)
def own_losses(monkeypatch):
    Path("own_losses.py").write_text(LOSSES)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("own_losses", None)


def train(words, out="run"):
    assert run("train", *(TOKENS + words).split(), "--out", out) == 0
    return pg.load_run(out)


def error(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_the_flags_give_the_run_that_python_gives(capsys):
    words = "--gradient grpo --loss clipped --loss-kwargs high=1.1 --expected --optimizer sgd --lr 9 --updates 6"
    saved = train(words + STALE)
    said = capsys.readouterr().out
    assert "the exact mean of the grpo gradient" in said and "clipped high=1.1" in said and "sync_every=4" in said
    estimator = pg.GRPO(loss=partial(pg.losses.clipped, high=1.1), behavior=pg.Behavior(4, temperature=2))
    policy = pg.SoftmaxPolicy(21, 3)
    parts = {"estimator": pg.expected(estimator), "update": torch.optim.SGD(policy.parameters(), lr=9)}
    list(pg.ascend(saved.world, policy, saved.metric, updates=6, **parts))
    close(saved.policy(), policy())
    distance = saved.history["behavior_kl"]
    assert distance[0] == 0 and distance[4] < distance[3] and not saved.history["env_steps"].any()
    shown = EventAccumulator("run").Reload().Scalars("sampling/behavior_kl")
    close([event.value for event in shown], distance, 1e-6)


@pytest.mark.parametrize(
    ("words", "loop"),
    [
        ("--gradient rloo --loss importance --loss-kwargs level=sequence high=2 --kl 0.1", "replayed"),
        pytest.param(
            "--gradient grpo --gradient-kwargs kl_term=k3 --kl 0.1 --loss clipped --policy mlp", "replayed", marks=SLOW
        ),
        pytest.param("--gradient grpo --loss own_losses:ppo --loss-kwargs eps=0.2 --compile", "replayed", marks=SLOW),
        pytest.param("--gradient actor-critic --gradient-kwargs rollout=4 max_ratio=1", "replayed", marks=SLOW),
        ("--gradient actor-critic --sampler env --episodes 4", "eager"),
        ("--gradient grpo --loss own_losses:Saved --policy linear", "eager"),
        ("--gradient rloo --loss own_losses:ppo --expected --episodes 8 --policy mlp", "eager"),
    ],
)
@pytest.mark.slow
def test_a_stale_run_resumes_to_the_bit(words, loop, capsys):
    whole = train(f"{words}{STALE} --updates 9", "whole")
    train(f"{words}{STALE} --updates 3")
    assert run("train", "--resume", "run", "--updates", 9) == 0
    assert pg.load_run("run").policy().equal(whole.policy())
    assert np.array_equal(pg.load_run("run").history["behavior_kl"], whole.history["behavior_kl"])
    assert whole.history["behavior_kl"][-1] > 0 and f"Loop: {loop}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_loss_that_was_edited_or_whose_state_is_not_saved_does_not_resume(capsys):
    train("--gradient rloo --loss own_losses:Fading --updates 2", "fading")
    assert run("train", "--resume", "fading", "--updates", 4) == 2 and "is in no checkpoint" in error(capsys)
    train("--gradient rloo --loss own_losses:ppo --updates 2")
    Path("own_losses.py").write_text(LOSSES.replace("0.1", "0.3"))
    assert run("train", "--resume", "run", "--updates", 4) == 2 and "has been edited" in error(capsys)


@SLOW
def test_a_study_varies_them_and_flags_add_to_a_config():
    top = 'env = "pgtorch/Tokens-v0"\ngradient = "rloo"\nupdates = 3\nloss_kwargs.high = 1.5\n'
    Path("study.toml").write_text(top + '[grid]\nloss = ["importance", "clipped"]\nbehavior.sync_every = [1, 3]')
    assert run("sweep", "study.toml", "--out", "study", "--workers", 1) == 0
    fresh, stale = (f"study/loss=clipped,behavior.sync_every={every}/seed-0" for every in (1, 3))
    assert pg.load_run(fresh).history["behavior_kl"][2] < 1e-15 < pg.load_run(stale).history["behavior_kl"][2]
    config = train(f"--config {stale}/config.toml --behavior top_k=2 --loss importance").config
    assert (config.behavior, config.loss_kwargs) == ({"sync_every": 3, "top_k": 2}, {})
    config = train(f"--config {stale}/config.toml --behavior --loss None --gradient exact", "plain").config
    assert (config.behavior, config.loss) == ({}, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--loss reinforce", "exact would ignore the loss. These take one: grpo, rloo."),
        ("--gradient actor-critic --loss-kwargs high=2", "would ignore the loss"),
        ("--gradient reinforce --behavior top_k=2", "These take one: actor-critic, grpo, rloo."),
        ("--gradient pgtorch:GRPO --behavior top_k=2", "would ignore the behavior"),
        ("--gradient grpo --optimizer ppo --loss clipped", "on top of each other"),
        ("--gradient grpo --optimizer ppo --expected --gradient-kwargs behavior=uniform", "on top of each other"),
        ("--gradient actor-critic --optimizer pgtorch:PPO --behavior top_k=2", "on top of each other"),
        ("--gradient grpo --behavior stale=2", "It takes sync_every, temperature, top_k, top_p."),
        ("--gradient grpo --behavior top_k=2 --gradient-kwargs behavior=uniform", "Give it once"),
        ("--gradient grpo --loss clipped --loss-kwargs eps=0.2", "It takes level, low, high."),
        ("--gradient grpo --loss clipped --loss-kwargs low=2", "low must be at most high"),
        ("--gradient grpo --loss dapo", "clipped, importance, reinforce or module:name"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(words, message, capsys):
    assert run("train", *(TOKENS + words).split()) == 2
    assert message in error(capsys) and not Path("runs").exists()

import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch.analysis.audit import examine
from pgtorch.experiments.records import checkpoint

from support import close, from_rows, run, uniform

COLUMNS = ["bias", "angle", "scale", "variance", "error", "calls", "sampled"]
ARMS = from_rows([(0, 0, 1, 0, 0, True), (0, 1, 1, 0, 1, True)], [1])


def audit(words, capsys):
    """The cells of each row by its name, and all of the text."""
    assert run("audit", *words.split()) == 0
    text = capsys.readouterr().out
    lines = [re.split(r" {2,}", line) for line in text.splitlines()]
    return {name: dict(zip(COLUMNS, cells, strict=True)) for name, *cells in lines if name and len(cells) == 7}, text


def finding(estimator, mdp, pi, metric, samples=0):
    return examine(estimator, mdp, pi, metric, samples, torch.Generator().manual_seed(0))


def test_each_figure_has_its_closed_form():
    """Twice one pull is (−1, 1) or 0, each half of the time, and the gradient is (−¼, ¼)."""

    def twice(mdp, pi, metric, *, generator):
        step = pg.sample(mdp, pi, episodes=1, horizon=1, generator=generator)
        return 2 * (step.rewards * pi[0, step.actions].log()).sum()

    found = finding(twice, ARMS, uniform(ARMS), pg.AverageValue(1), 400)
    close([*found.exact, found.exact.error], [1, 0, 2, 4, 5**0.5])
    close(list(found.sampled), list(found.exact), 4 * found.check.noise)
    assert found.exact.calls == math.inf and found.exact._replace(bias=0.05, variance=1).calls == 134


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
@pytest.mark.slow
def test_what_is_not_exact_is_sampled_at_any_scale(unit):
    mdp = from_rows([(0, 0, 1, 0, 0, True), (0, 1, 1, 0, unit, True)], [1])
    estimator = partial(pg.reinforce, episodes=1, horizon=1) if unit == 1 else pg.Reinforce(1, 1, baseline=False)
    found = finding(estimator, mdp, uniform(mdp), pg.AverageValue(1))
    assert math.isnan(found.exact.variance) and found.notes
    close(list(found.best_known), [0, 0, 1, 1], 4 * found.check.noise)


@pytest.mark.slow
def test_exact_figures_agree_with_the_sampled_ones(capsys):
    rows, _ = audit("--episodes 2000 --trace-decays 0.5", capsys)
    assert list(rows) == ["plain", "baseline", "no γᵗ", "cut at 10 steps", "β = 0.5"] and Path("audit.png").exists()
    for row in rows.values():
        exact, sampled, noise = map(float, re.findall(r"[\d.]+", (row["bias"] + row["sampled"]).replace(",", "")))
        assert abs(exact - sampled) < 2 * noise
    assert [row["bias"] for row in rows.values()] == ["0%", "0%", "1,645%", "37.5%", "44%"]
    assert (rows["plain"]["variance"], rows["cut at 10 steps"]["calls"]) == ("11.4", "never")  # 229 over 20 episodes


def test_a_saturated_policy_gets_true_figures_or_none():
    def saturated(rewards, logits, metric):
        mdp = pg.TabularMDP.from_arrays(torch.ones(1, 3, 1), [rewards])
        pi = torch.tensor([logits], dtype=torch.float64).softmax(-1)
        return finding(pg.Reinforce(1, trace_decay=0, baseline=False), mdp, pi, metric, 40)

    found = saturated([1, 0.3, 0], [0, -50, -50], pg.AverageValue(0.9))
    assert found.exact.bias < 1e-7 and found.check is None and found.exact.calls > 1e20
    with pytest.raises(pg.InputError, match="to within rounding"):
        saturated([1, 1, 0], [0, 0.1, -50], pg.AverageValue(0.9))  # lost in the rounding of a tie
    assert saturated([1, 0.3, 0], [0, -50, -50], pg.AverageReward()).exact.bias < 1e-7


def test_no_sampled_figures_rest_on_a_prize_never_won():
    prizes = (0, 0.5, 1), (0, 0.5, 2), (1, 1 - 1e-7, 0), (1, 1e-7, 1e8)
    lottery = from_rows([(0, arm, chance, 0, reward, True) for arm, chance, reward in prizes], [1])
    found = finding(pg.Reinforce(10), lottery, uniform(lottery), pg.AverageValue(0.5), 100)
    assert found.exact.bias < 1e-9 and np.isnan(found.sampled).all()


@pytest.mark.parametrize("metric", [pg.AverageValue(0.5), pg.AverageReward()])
def test_the_audit_is_blind_to_a_reward_that_is_never_met(metric):
    def figures(far):
        mdp = from_rows([(s, a, 1, s, far if s else a, 0) for s, a in np.ndindex(2, 2)], [1, 0])
        found = finding(pg.Reinforce(1, 1), mdp, uniform(mdp), metric, 40)
        return [*found.exact, *found.sampled]

    close(figures(-1e120), figures(0))
    close(figures(-1e120)[0], 0.5 if isinstance(metric, pg.AverageValue) else 0)  # one step of 1 / (1 − γ)


@pytest.mark.slow
def test_a_converged_run_blames_no_unbiased_estimator(capsys):
    assert run("train", "--env-kwargs", "layout=S.G", "--updates", 500, "--out", "run") == 0
    rows, text = audit("run --episodes 200 --trace-decays 0.5 --out run.pdf", capsys)
    assert (rows["plain"]["bias"], rows["plain"]["sampled"]) == ("0%", "-") and "left out" in text
    assert Path("run.pdf").exists() and run("audit", "run", "--env", "Taxi-v4") == 2


def test_the_best_lambda_is_marked(capsys):
    for episodes, best in ((1, "λ = 0"), (10**8, "λ = 1")):
        rows, _ = audit(f"--gradient actor-critic --episodes {episodes} --trace-decays 0 0.5 1", capsys)
        assert [name for name, row in rows.items() if "*" in row["error"]] == [best] and rows["λ = 1"]["bias"] == "0%"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gradient", "name", "episodes"),
    [("actor-critic --gradient-kwargs rollout=2", "λ = 0.3", 100), ("reinforce", "its own", 64)],
)
def test_a_run_is_audited_by_its_own_estimator_and_parameters(gradient, name, episodes, capsys):
    words = "--env-kwargs layout=S.X/..G --policy linear --horizon 5 --trace-decay 0.3 --updates 4 --out run"
    assert run("train", *f"{words} --gradient {gradient}".split()) == 0
    saved, state = pg.load_run("run"), checkpoint.load(Path("run/checkpoint.safetensors"))["estimator"]
    case = saved.world, saved.policy, saved.metric
    if gradient == "reinforce":
        sums, weights = state["running"].view(-1, 2)[:-1].T
        moments = pg.reinforce_moments(*case, horizon=5, baseline=(sums / weights).nan_to_num())
    else:
        critic = state["members"][0]["critic"]["values"]
        moments = pg.actor_critic_moments(*case, horizon=5, trace_decay=0.3, critic=critic)
    (truth,) = torch.autograd.grad(saved.metric(saved.world, saved.policy()), saved.policy.weights)
    bias, variance = (moments.mean - truth).norm() / truth.norm(), moments.total_variance / truth.norm() ** 2
    row = audit("run --episodes 100 --samples 0 --trace-decays 0.3", capsys)[0][name]
    assert (row["bias"], row["variance"]) == (f"{100 * bias:.3g}%", f"{variance / episodes:.3g}")


@pytest.mark.slow
def test_the_variants_of_grpo_stand_side_by_side(capsys):
    words = "--env pgtorch/Tokens-v0 --gamma 1 --gradient grpo --kl 0.1 --updates 3 --out run"
    assert run("train", *words.split()) == 0
    rows, _ = audit("run", capsys)
    means = {name: [row[column] for column in COLUMNS[:3]] for name, row in rows.items()}
    assert means["RLOO"] == means["KL in the reward"] == ["0%", "0°", "1"] and "its own" in rows
    assert means["Dr. GRPO"] == ["12.5%", "0°", "0.875"] and rows["k3 in the loss"]["angle"] != "0°"


MINE = """
import pgtorch as pg

def centred(mdp, pi, metric, *, generator, episodes=2, factor=1):
    batch = pg.sample(mdp, pi, episodes=episodes, group_size=episodes, horizon=1, generator=generator)
    rewards = batch.rewards - batch.rewards.mean()
    return factor * (rewards * pi[batch.states, batch.actions].log()).mean()

def unlisted(*case, generator):
    return 3 * pg.reinforce(*case, episodes=1000, generator=generator)
"""


@pytest.mark.slow
def test_your_own_estimator_is_listed_or_else_sampled(capsys):
    """The mean of G rewards as their baseline leaves 1 − 1/G of the gradient."""
    Path("audited.py").write_text(MINE)
    words = "--env pgtorch/Kakade-v0 --gamma 0 --gradient audited:centred --samples 40"
    for more, scale in (("", "0.5"), ("--episodes 4", "0.75"), ("--gradient-kwargs factor=2", "1")):
        assert audit(f"{words} {more}", capsys)[0]["audited:centred"]["scale"] == scale
    rows, text = audit(words.replace("centred", "unlisted"), capsys)
    assert re.fullmatch(r"~(3|3\.0\d|2\.9\d)", rows["audited:unlisted"]["scale"]) and "biased by about" in text
    assert run("audit", *words.split(), "--horizon", 3) == 2 and "no parameter `horizon`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gradient exact", "no error to audit"),
        ("--gradient nothing", "or module:name"),
        ("--kl 1", "--kl belongs"),
        ("--samples 3", "samples"),
        ("--env-kwargs layout=maze size=51", "1,000 states"),
        ('--env FrozenLake-v1 --env-kwargs desc=["SF"]', "true gradient is 0"),
    ],
)
def test_what_cannot_be_audited_is_refused(words, message, capsys):
    assert run("audit", *words.split()) == 2 and message in " ".join(capsys.readouterr().err.split())


PPO_LOSS = """
import torch

def loss(log_probs, old_log_probs, advantages, mask, high=1.2, choose="minimum"):
    ratio = (log_probs - old_log_probs).exp()
    return -getattr(torch, choose)(ratio * advantages, ratio.clamp(0.8, high) * advantages)
"""


@pytest.mark.parametrize(
    ("words", "verdict", "different"),
    [
        ("--loss-kwargs high=1.28", "equals DAPO: token, 0.8 to 1.28.", 11),
        pytest.param("--behavior temperature=2", "loss equals PPO: token, 0.8 to 1.2.", 10, marks=pytest.mark.slow),
        pytest.param("--loss-kwargs choose=maximum", "equals none of the others.", 12, marks=pytest.mark.slow),
    ],
)
def test_the_losses_differ_and_yours_is_matched(words, verdict, different, capsys):
    """At a temperature of 2, no ratio of 5 actions is above (1 + √5) / 2, so truncating a token's at 2 does nothing."""
    Path("ppo_loss.py").write_text(PPO_LOSS)
    rows, text = audit(f"--gradient rloo --episodes 8 --loss ppo_loss:loss {words}", capsys)
    unbiased = [name for name, row in rows.items() if row["bias"] == "0%"]
    assert unbiased == ["REINFORCE, on-policy", "sequence importance sampling"] and verdict in text
    assert len(rows) == 12 and len({(row["bias"], row["variance"]) for row in rows.values()}) == different


@pytest.mark.slow
def test_a_stale_sampler_is_the_runs_own_or_is_refused(capsys):
    words = "--env pgtorch/Tokens-v0 --gamma 1 --gradient rloo --episodes 8 --behavior sync_every=4 --no-compile"
    for updates in (4, 8):
        assert run("train", *words.split(), "--updates", updates, "--out", f"at{updates}") == 0
    old, new = (pg.load_run(name) for name in ("at4", "at8"))
    ratios = (new.policy() / old.policy()).detach()
    assert f"π/μ from {ratios.min():.3g} to {ratios.max():.3g}" in audit("at8", capsys)[1]
    for flags, message in {
        "--gradient rloo --behavior sync_every=4": "needs an older policy",
        "at8 --behavior sync_every=5": "needs an older policy",
        "--gradient rloo --loss clipped --loss-kwargs low=3": "low must be at most high",
        "--behavior top_k=2": "belongs to the audit of --gradient grpo or rloo",
    }.items():
        assert run("audit", *flags.split()) == 2 and message in capsys.readouterr().err

"""The examples at reduced size, and the code in the docs."""

import math
import re
import runpy
import shlex
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import pgtorch as pg

from support import ROOT, close, run, uniform

matplotlib.use("agg")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(name, **size):
    findings = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](**size)
    assert Path(f"{name}.png").stat().st_size > 10_000
    return findings


def test_weights_decide_which_states_are_learned():
    tables, gaps = example("zhao", updates=500)
    close([tables["Uniform policy"].mean(), tables["Optimal policy"].mean()], [-3.52, 7.799360], 1e-6)
    assert all(own[-1] < 1e-5 for own, _ in gaps.values())
    assert gaps["uniform"][1][-1] < 1e-5 and min(gaps[weights][1][-1] for weights in (0, "stationary")) > 0.01


def test_a_baseline_learns_the_short_corridor_faster():
    right, value, curves = example("short_corridor", runs=30, episodes=200)
    close([right, value], [2 - math.sqrt(2), -6 - 4 * math.sqrt(2)], 1e-3)
    assert curves[True][-1] > -15 and curves[False][0] < curves[False][-1] < -20


def test_the_natural_gradient_leaves_a_vertex_where_the_plain_one_stays():
    vertices, paths = example("polytope", updates=1200)
    close(paths["Natural gradient"][:, -1], vertices[0], 1e-3)
    assert (paths["Plain gradient"][1, -1] - vertices[3]).norm() < 0.3
    assert (paths["With entropy, τ = 0.1"][:, -1] < vertices[0]).all()


def test_plain_ascent_rests_on_kakades_plateau():
    curves = example("kakade", stride=0.05)
    plain, natural = (times[rewards > 1.5][0] for times, rewards in curves.values())
    assert plain > 100 * natural
    times, rewards = curves["plain"]
    close(rewards[(times > plain / 5) & (times < 0.8 * plain)], 1, 0.02)


def test_the_costs_of_two_biases():
    finals, bias, noise = example("biases", updates=100, batches=10)
    close([finals[True], finals[False]], [1, 0.75], 0.01)
    assert (bias.diff() < 0).all() and (noise.diff() > 0).all() and 0 < bias.hypot(noise).argmin() < 8


@pytest.mark.slow
def test_primal_dual_iterates_average_to_the_constrained_optimum():
    close(*example("constrained", updates=1900), 0, 0.05)


@pytest.mark.slow
def test_the_rates_of_convergence():
    plain, soft, natural = example("rates", updates=10**6).values()
    logits, rewards = np.zeros(3), np.array([1, 0.9, 0.1])
    for _ in range(10**4):
        pi = np.exp(logits) / np.exp(logits).sum()
        logits += 0.4 * pi * (rewards - pi @ rewards)
    close([1e4 * plain[10**4], 1e4 * (1 - np.exp(logits) @ rewards / np.exp(logits).sum())], 1.6890986, 1e-7)
    close(1e6 * plain[10**6], 5 / 3, 1e-3)
    close(natural[100], 0.1 / (1 + math.exp(0.4 * 0.1 * 100)))  # the logits are 0.4 t times the rewards
    assert soft[100_000] < 1e-14


@pytest.mark.slow
def test_stochastic_ascent_finds_the_best_arm():
    gaps = example("bandit", seeds=20, updates=20_000)
    close(gaps[0], 0.9 - 2.1 / 4)
    assert gaps[-1] < 0.01


def test_the_semi_gradient_climbs_the_wrong_way():
    """With p = 0.9, v(1) = 2p and v(2) = 1 − p. The weights (½, ⅛, ⅜) become visits (½, ⅛ + p/2, ⅜ + (1 − p)/2)."""
    true, semi = example("imani", updates=150).values()
    close([true[:2], semi[:2]], [[1.0775, 0.09 * (2 * 0.575 - 0.425)], [1.0775, 0.09 * (2 / 8 - 3 / 8)]])
    close([true[2], semi[2]], [1.25, 0.875], 0.01)


@pytest.mark.slow
def test_ppo_sticks_when_it_samples():
    """An independent implementation of the authors' set-up sticks in 37% of 400 runs."""
    stuck, exact = example("hsu", runs=400)
    assert abs(stuck - 0.37) < 2.5 * math.sqrt(0.37 * 0.63 * 2 / 400) and exact > 0.99


@pytest.mark.slow
def test_stable_baselines_buffer_passes_and_each_planted_bug_is_caught():
    verdicts = runpy.run_path(str(ROOT / "examples/check_gae.py"))["main"](samples=600)
    assert [verdict.biased for verdict in verdicts.values()] == [False, True, True, True]


@pytest.mark.slow
def test_a_stable_baselines_agent_gets_its_exact_score():
    from stable_baselines3.common.evaluation import evaluate_policy

    agent = runpy.run_path(str(ROOT / "examples/stable_baselines.py"))["main"](steps=8000)
    for name in ("greedy", "sampling"):
        saved = pg.load_run(f"runs/{name}")
        exact, sampled = (
            saved.summary["objective"],
            evaluate_policy(agent, agent.env, 600, deterministic=name == "greedy")[0],
        )
        assert abs(sampled - exact) <= 4 * math.sqrt(exact * (1 - exact) / 600) and saved.summary["env_steps"] == 8192
        close(saved.summary["optimum"], 0.7441902878, 1e-10)


@pytest.mark.slow
def test_grpo_takes_the_worse_arm_and_the_k3_loss_misses_the_kl_optimum():
    """The k3 loss rests where p − 0.3 KL(ref ‖ π) is largest, so p (1 − p) = 0.3 (p − 0.2)."""
    found, tilted = example("grpo"), 0.2 * math.exp(1 / 0.3)
    assert found["RLOO"] > 1.95 and found["GRPO"] < 1.05
    close([found["reward"], found["k3"]], [tilted / (tilted + 0.8), (0.7 + math.sqrt(0.73)) / 2], 0.002)


@pytest.mark.slow
def test_objectives_of_the_whole_distribution(lake):
    own = runpy.run_path(str(ROOT / "examples/risk.py"))
    arms = pg.TabularMDP.from_outcomes([0] * 3, [0, 1, 2], [1] * 3, [0] * 3, [0, 1, 3], [1] * 3, [1])
    found = [own[name](arms, uniform(arms)) for name in ("mean_less_variance", "cvar", "best_of_n")]
    close([*found, own["pass_at_k"](lake, uniform(lake))], [4 / 3 - 14 / 9, 1 / 3, 70 / 27, 0.1062265424], 1e-10)
    chances = own["main"]()
    assert max(chances["mean_less_variance"], chances["cvar"]) < 0.05 and chances["best_of_n"] > 0.8


def test_verl_estimates_what_our_grpo_does():
    pytest.importorskip("verl")
    distances, angles = zip(*runpy.run_path(str(ROOT / "examples/check_verl.py"))["main"]().values(), strict=True)
    assert max(distances) < 1e-6 and angles[0] < 1e-4 < angles[3]


@pytest.mark.slow
def test_verls_policy_losses_are_ours_off_policy():
    pytest.importorskip("verl")
    own = runpy.run_path(str(ROOT / "examples/check_verl.py"))
    close(list(own["off_policy"](own["LOSSES"]).values()), 0, 1e-6)
    assert all(mean > 1e-3 for mean, _ in own["off_policy"](own["NEIGHBOURS"]).values())


def test_three_estimates_of_a_value_from_another_policys_episodes():
    """Steps are independent, so each moment is a product. A step's ratio is `paid` with a reward, and else 0.4.

    With true action values the TD errors are 0. So a critic that is 20% low leaves a fifth of the per-decision error.
    """
    steps, found = 5, example("off_policy_values", longest=5, cap=1.5)
    for index, paid in enumerate((1.6, 1.5)):
        ratio, square, gain, square_gain = (paid + 0.4) / 2, (paid**2 + 0.4**2) / 2, paid / 2, paid**2 / 2
        whole = steps * gain * ratio ** (steps - 1)
        whole_square = steps * square_gain * square ** (steps - 2) * (square + (steps - 1) * square_gain)
        mean = mean_square = 0
        for _ in range(steps):  # the estimate is ρ (r + the estimate of the rest)
            mean, mean_square = gain + ratio * mean, square_gain * (1 + 2 * mean) + square * mean_square
        close(found["whole-episode"][index], [whole - 4, whole_square - whole**2])
        close(found["per-decision"][index], [mean - 4, mean_square - mean**2])
        close(found["doubly robust"][index], [(mean - 4) / 5, (mean_square - mean**2) / 25])


@pytest.mark.slow
def test_only_the_whole_answers_ratio_makes_up_for_any_sampler():
    own = runpy.run_path(str(ROOT / "examples/samplers.py"))
    policy = pg.MLPPolicy(own["MDP"].features, 3, hidden=16, generator=torch.Generator().manual_seed(0))
    update = torch.optim.SGD(policy.parameters(), lr=2)
    for _ in range(15):
        update.zero_grad()
        (-pg.average_value(own["MDP"], policy(), 1)).backward()
        update.step()
    exact = pg.average_value(own["MDP"], policy(), 1).item()
    for rewards in example("samplers", updates=15, periods=(1, 15), temperatures=(1, 0.3)):
        close([on_policy for on_policy, _ in rewards.values()], exact, 1e-9)
        close(rewards.pop("ratio of the whole answer")[1], exact, 1e-9)
        assert all(abs(off_policy - exact) > 1e-3 for _, off_policy in rewards.values())


@pytest.mark.slow
def test_memory_solves_the_tiger_problem():
    finals = example("tiger", starts=10)
    close([finals[4].max(), finals[1].max()], [4063900 / 209789, -20], 1e-6)


@pytest.mark.slow
def test_the_bias_of_gpomdp():
    """The two figures come from a separate dense calculation."""
    reward, bias, noise = example("gpomdp")
    close([reward, bias[0]], [0.2941974728, 0.0770765], 1e-7)
    assert (np.diff(bias) < 0).all() and (np.diff(noise) > 0).all()


def test_the_log_barriers_optimum():
    """At the optimum r(a) + (0.1 / 3) / π(a) is the same for each arm, and π sums to 1."""
    rewards = np.array([1, 0.9, 0.1])
    level = brentq(lambda level: (0.1 / 3 / (level - rewards)).sum() - 1, 1.001, 2, xtol=1e-15)
    close(runpy.run_path(str(ROOT / "examples/barrier.py"))["main"](), 0.1 / 3 / (level - rewards), 1e-9)


def test_projected_ascent_reaches_the_optimum():
    close(*runpy.run_path(str(ROOT / "examples/projected.py"))["main"]())


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_code_runs_and_their_links_lead_somewhere(page, monkeypatch):
    """Python blocks run as they are. Commands run with few updates, and the files that they name come first."""
    text, names = page.read_text(), {}
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    for kind, name, code in re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text, re.S | re.M):
        if name:
            Path(name).write_text(re.sub(r"updates = \d+", "updates = 2", code))
        elif kind == "python":
            exec(compile(code, page.name, "exec"), names)
        elif kind == "sh":
            for command, rest in re.findall(r"^python -m pgtorch\.(\w+)(.*)$", code, re.M):
                fewer = {"train": ["--updates", 2], "sweep": ["--workers", 1]}.get(command, [])
                assert run(command, *shlex.split(rest, comments=True), *fewer) == 0, rest
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in pg.__all__ if not (getattr(pg, name).__doc__ and f"`{name}" in reference)] == []

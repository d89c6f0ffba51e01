import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.solver.ordering import analyse
from pgtorch.solver.system import System

import oracle
from support import close, deterministic, from_rows, gradient, masked, puterman, random_logits, random_mdp, run, uniform

METRICS = [pg.AverageValue(0.9), pg.AverageValue(1), pg.AverageReward(), pg.AverageValue(0.8, "stationary", 0.3)]


def test_the_gambler():
    """After Sutton and Barto, example 4.3. Bold play wins from 25, 50 and 75 with p², p and p + (1 − p) p."""
    mdp = pg.make_mdp("pgtorch/Gambler-v0")
    best = pg.optimum(mdp, pg.AverageValue(1, "uniform")).policy
    close(pg.state_values(mdp, best, 1)[[25, 50, 75]], [0.16, 0.4, 0.64])
    assert mdp.allowed[1:100].sum(-1).tolist() == [min(s, 100 - s) for s in range(1, 100)]
    moves, rewards = oracle.tables(mdp)
    pi = uniform(mdp).numpy()
    by_a_solve = np.linalg.solve(np.eye(101) - np.einsum("sa,sat->st", pi, moves), (pi * rewards).sum(-1))
    close([pg.average_value(mdp, pi, 1), by_a_solve[50]], 0.2835741897, 1e-10)


def test_putermans_two_states():
    """v(1) = −1 / (1 − γ). Action 0 gives v(0) = (5 + γ v(1) / 2) / (1 − γ / 2), and action 1 gives 10 + γ v(1)."""
    mdp = puterman()
    best = pg.optimum(mdp, pg.AverageValue(0.95)).policy
    close(pg.state_values(mdp, best, 0.95), [-60 / 7, -20])
    close(pg.action_values(mdp, best, 10 / 11), [[0, 0], [-11, -math.inf]])


def test_entropy_counts_allowed_actions_only():
    mdp = pg.TabularMDP.from_arrays(np.ones((1, 3, 1)), [[1, 0, 7]], allowed=[[True, True, False]])
    close(pg.optimum(mdp, pg.AverageValue(0.9, entropy=1)).value, 10 * math.log(math.e + 1))


def test_an_inventorys_rewards_and_moves():
    mdp = pg.make_mdp("pgtorch/Inventory-v0", {"capacity": 3, "demand": [0.25, 0.5, 0.25], "holding_cost": 1})
    transitions, rewards, *_ = mdp.to_arrays()
    sales, out = [0, 6, 8, 8], -math.inf  # 8 E[min(held, demand)]
    close(
        rewards,
        [[sales[s + a] - (s + a) - (4 + 2 * a) * (a > 0) if s + a < 4 else out for a in range(4)] for s in range(4)],
    )
    close(transitions[1, 1], [0.25, 0.5, 0.25, 0])


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([0, 0.2]))
def test_masked_worlds_match_brute_force_and_the_whole_world(seed, n_states, ending):
    whole = random_mdp(seed, n_states, 3, 2, ending)
    mdp = masked(whole, seed)
    logits = random_logits(mdp, seed).masked_fill(~mdp.allowed, -math.inf)
    for metric in (pg.AverageValue(0.9), pg.AverageReward()):
        best = pg.optimum(mdp, metric)
        close([best.value, metric(mdp, best.policy)], metric(whole, deterministic(mdp)).max(), 1e-11)
    for metric, truth in [(pg.AverageValue(0.9, entropy=0.2), oracle.discounted(whole, logits, 0.9, 0.2)),
                          (pg.AverageReward(0.2), oracle.long_run(whole, logits, 30, 0.2))]:  # fmt: skip
        close(metric(mdp, logits.softmax(-1)), truth[0])
        close(gradient(lambda pi: metric(mdp, pi), logits), truth[1])  # noqa: B023
        assert pg.optimum(mdp, metric).value >= truth[0] - 1e-12
    again = pg.TabularMDP.from_arrays(*mdp.to_arrays())
    assert torch.equal(again.allowed[:n_states], mdp.allowed)


@pytest.mark.parametrize("metric", METRICS)
def test_what_is_not_allowed_has_no_derivative_advantage_or_sample(metric):
    mdp = masked(random_mdp(1, 6, 3, 3, 0.2), 0)
    pi, out = uniform(mdp).requires_grad_(), ~mdp.allowed
    (by_pi,) = torch.autograd.grad(metric(mdp, pi), pi)
    close(by_pi, torch.func.grad(lambda pi: metric(mdp, pi))(pi))
    assert out.any() and not by_pi[out].any() and not pg.advantages(mdp, pi, metric)[out].any()
    assert not pg.optimum(mdp, metric).policy[out].any() and not pg.reinforce_moments(mdp, pi, metric).mean[out].any()
    steps = pg.sample(mdp, pi, episodes=200, horizon=20)
    assert mdp.allowed[steps.states, steps.actions][steps.mask].all()


@pytest.mark.kernels
def test_masked_worlds_take_the_fused_kernel(grid, monkeypatch):
    mdp = grid.replace(allowed=grid.to_arrays().rewards >= 0)
    monkeypatch.setattr(System, "__init__", lambda *_: pytest.fail("the general path ran"))
    for metric in (pg.AverageValue(0.9), pg.AverageReward()):
        metric(mdp, pg.SoftmaxPolicy(25, 5, mdp.allowed)()).backward()


def test_each_policy_gives_exactly_zero_elsewhere():
    allowed = torch.tensor([[True, False, True], [False, True, False]])
    for policy in (
        pg.SoftmaxPolicy(2, 3, allowed=allowed),
        pg.SoftmaxPolicy.from_logits(1000.0 * ~allowed.expand(4, 2, 3), allowed=allowed.numpy()),
        pg.LinearSoftmaxPolicy(torch.randn(2, 3, 4), allowed=allowed.tolist()),
        pg.MLPPolicy(torch.randn(2, 4), 3, allowed=allowed),
    ):
        close(policy(), [[0.5, 0, 0.5], [0, 1, 0]], 0)


def test_replacing_rewards_shares_the_analysis_and_follows_a_tensor(lake):
    cost = torch.ones(16, 4, dtype=torch.float64, requires_grad=True)
    costly = lake.replace(rewards=cost)
    assert costly.derived(analyse) is lake.derived(analyse) and costly.grid == lake.grid
    pg.average_value(costly, uniform(lake), 0.9).backward()
    close(cost.grad.sum(-1), pg.discounted_occupancy(lake, uniform(lake), 0.9))
    close(pg.state_values(costly, uniform(lake), 0.9)[[5, 15]], 0)
    moved = lake.replace(initial=np.eye(16)[14])
    rebuilt = pg.TabularMDP.from_arrays(*lake.to_arrays()._replace(initial=np.eye(16)[14]))
    close(pg.average_reward(moved, uniform(lake)), pg.average_reward(rebuilt, uniform(lake)))


def test_a_ragged_table_is_read_as_action_sets_and_taxi_keeps_all():
    class Ragged(pg.TabularEnv):
        def step(self, action):
            return super().step(action)

    env = Ragged(puterman())
    assert list(env.P[1]) == [0] and env.reset()[1]["action_mask"].tolist() == [1, 1]
    assert env.step(1)[4]["action_mask"].tolist() == [1, 0]
    with pytest.raises(pg.InputError, match="action 1 is not allowed in state 1"):
        env.step(1)
    assert (
        torch.equal(pg.make_mdp(env).allowed, puterman().allowed)
        and pg.make_mdp(gymnasium.make("Taxi-v4")).allowed.all()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: puterman().replace(allowed=[[1, 1], [0, 0]]), "state 1 has no allowed action"),
        (lambda: puterman().replace(allowed=[[1, 1], [1, 1]]), "state 1, action 1 sum to 0"),
        (lambda: puterman().replace(rewards=[1, 2]), r"shape \[2, 2\]"),
        (lambda: pg.average_reward(puterman(), torch.full((2, 2), 0.5).double()), "state 1, action 1.*not allowed"),
        (lambda: pg.average_value(puterman(), torch.full((2, 2), 0.5).double(), 0.9), "allowed=mdp.allowed"),
        (lambda: from_rows([(0, 1, 1, 0, 0, 0)], [1]), r"^(?!.*terminal).*`allowed`"),
        (lambda: pg.SoftmaxPolicy(1, 2, allowed=[[0, 0]]), "no allowed action"),
    ],
)
def test_bad_action_sets_are_named(call, message):
    with pytest.raises(pg.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("words", "share"), [("", 1e-12), ("--gradient reinforce", 0.1), ("--optimizer natural --updates 200", 1e-12)]
)
@pytest.mark.slow
def test_the_gambler_trains(words, share):
    assert run("train", "--env", "pgtorch/Gambler-v0", "--gamma", 1, *words.split(), "--out", "run") == 0
    saved = pg.load_run("run")
    assert saved.history["gap"][-1] <= share * saved.history["gap"][0]
    assert torch.equal(saved.policy.allowed, saved.world.allowed) and Path("run/policy.png").exists()
    assert run("evaluate", "run", "--episodes", 20) == 0

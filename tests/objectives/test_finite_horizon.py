import math
import re
import tracemalloc
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg

import oracle
from support import close, deterministic, gradient, masked, puterman, random_logits, random_mdp, run, uniform


def by_dense_steps(mdp, pi, metric):
    """Forwards in time, where the product goes backwards."""
    moves, rewards = map(torch.from_numpy, oracle.tables(mdp, mdp.restarts))
    present, total = mdp.initial, 0
    for t in range(metric.time_limit):
        table = pi[t] if metric.timed else pi
        total = total + present @ (table * (rewards - metric.entropy * table.clamp(min=1e-300).log())).sum(-1)
        present = metric.gamma * torch.einsum("s,sa,sat->t", present, table, moves)
    return total + (0 if metric.final_values is None else present @ metric.final_values)


def problem(seed, steps, timed, entropy=0.3, restarts=False):
    mdp = masked(random_mdp(seed, 4, 3, 2, 0.2), seed)
    metric = pg.FiniteHorizon(steps, 0.8, entropy=entropy, final_values=torch.arange(4.0).double(), timed=timed)
    logits = random_logits(mdp, seed, batch=(steps,) * timed).masked_fill(~mdp.allowed, -math.inf)
    return mdp.continuing() if restarts else mdp, metric, logits


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 19), st.booleans(), st.sampled_from([0, 0.3]), st.booleans())
def test_the_value_and_its_gradient_on_both_paths(seed, steps, timed, entropy, restarts):
    mdp, metric, logits = problem(seed, steps, timed, entropy, restarts)
    pi, expected = logits.softmax(-1), gradient(lambda pi: by_dense_steps(mdp, pi, metric), logits)
    close([metric(mdp, pi), torch.vmap(partial(metric, mdp))(pi[None])[0]], by_dense_steps(mdp, pi, metric))
    close(gradient(partial(metric, mdp), torch.stack([logits, logits])), expected)
    close(torch.func.grad(lambda x: metric(mdp, x.softmax(-1)))(logits), expected)
    close(metric.occupancy(mdp, pi)[..., None] * pi * pg.advantages(mdp, pi, metric), expected)
    best = pg.optimum(mdp, metric)
    close(by_dense_steps(mdp, best.policy, replace(metric, timed=True)), best.value)
    assert best.value >= metric(mdp, pi) - 1e-12


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_backward_induction_matches_a_search_of_every_timed_policy(seed):
    mdp, metric = masked(random_mdp(seed, 3, 2, 2, 0.2), seed), pg.FiniteHorizon(3, timed=True)
    tables = deterministic(mdp)
    every = tables[torch.cartesian_prod(*[torch.arange(len(tables))] * 3)]
    close(pg.optimum(mdp, metric).value, torch.vmap(lambda pi: by_dense_steps(mdp, pi, metric))(every).max())


@pytest.mark.parametrize("timed", [False, True])
def test_gradcheck_and_gradgradcheck_by_the_policy_and_the_model(timed):
    def by_all(logits, moves, rewards, final):
        mdp = pg.TabularMDP.from_arrays(moves.softmax(-1), rewards, terminal=[False, False, True])
        return pg.FiniteHorizon(3, 0.9, entropy=0.2, final_values=final, timed=timed)(mdp, logits.softmax(-1))

    shapes = [(3,) * timed + (3, 2), (3, 2, 3), (3, 2), (3,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    fixed = [part.detach() for part in inputs[1:]]
    for function, arguments in [(by_all, inputs), (lambda logits: by_all(logits, *fixed), inputs[:1])]:
        assert torch.autograd.gradcheck(function, arguments) and torch.autograd.gradgradcheck(function, arguments)


def test_published_and_recomputed_values(lake):
    """Puterman's: 10; 5 + (10 − 1) / 2; 5 + (9.5 − 2) / 2. FrozenLake's goal is six moves away."""
    close([pg.optimum(puterman(), pg.FiniteHorizon(steps)).value for steps in (1, 2, 3)], [10, 9.5, 8.75])
    close([pg.optimum(lake, pg.FiniteHorizon(steps)).value for steps in (5, 6)], [0, 1 / 243])
    metric, stationary = pg.FiniteHorizon(100), pg.optimum(lake, pg.AverageValue(0.99)).policy
    close([pg.optimum(lake, metric).value, oracle.by_value_iteration(lake, 1, np.max, 100)], 0.7441902878, 1e-10)
    for pi, value in [(uniform(lake), 0.0139397960), (stationary, 0.7401648978)]:
        close([metric(lake, pi), by_dense_steps(lake, pi, metric)], value, 1e-10)
    taxi = pg.make_mdp("Taxi-v4")
    close([pg.optimum(taxi, pg.FiniteHorizon(200)).value, oracle.by_value_iteration(taxi, 1, np.max, 200)], 7.93)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("way", ["function", "learning", "env"])
@pytest.mark.slow
def test_reinforce_is_unbiased_and_a_shorter_horizon_is_not(way, timed):
    mdp, metric, logits = problem(3, 3, timed)

    def verdict(horizon):
        estimator = {
            "function": partial(pg.reinforce, episodes=40, horizon=horizon, baseline=torch.ones(4)),
            "learning": pg.Reinforce(40, horizon),
            "env": pg.EnvReinforce(lambda: gymnasium.wrappers.TimeLimit(pg.TabularEnv(mdp), 2), 40, horizon),
        }[way]
        return pg.check_estimator(estimator, mdp, logits.softmax(-1), metric, samples=200)

    assert not verdict(None).biased and verdict(1).biased


def test_a_stationary_policy_needs_no_table_for_each_step():
    mdp = pg.make_mdp("pgtorch/Garnet-v0", {"n_actions": 50})
    for steps in (1, 5000):
        tracemalloc.start()
        gradient(partial(pg.FiniteHorizon(steps), mdp), random_logits(mdp))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 * 5000 * 20 * 5


@pytest.mark.slow
def test_a_timed_policy_reaches_the_best_score_on_frozen_lake(capsys):
    words = "--env FrozenLake-v1 --gamma 1 --time-limit 100"
    assert run("train", *words.split(), "--policy", "timed", "--optimizer", "natural", "--out", "run") == 0
    close(pg.load_run("run").summary["objective"], 0.7441902878, 1e-6)
    assert "bound" not in capsys.readouterr().out and run("evaluate", "run", "--episodes", 1000) == 0
    mean, spread, exact = map(
        float, re.search(r"limit of 100\s+(\S+) ± (\S+)\s+(\S+)", capsys.readouterr().out).groups()
    )
    assert exact == 0.74419 and abs(mean - exact) < 2 * spread
    assert (
        run("train", *words.split(), "--updates", 1, "--record", "minimal") == 0
        and "a bound" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: pg.FiniteHorizon(3, timed=True)(m, uniform(m).expand(4, -1, -1)), r"\[\.\.\., 3, 25, 5\], not \[4,"),
        (lambda m: pg.FiniteHorizon(3, timed=True)(m, uniform(m)), "a table for each step"),
        (lambda m: pg.FiniteHorizon(10**8), "from 1 to 10,000,000"),
        (lambda m: pg.optimum(pg.make_mdp("Taxi-v4"), pg.FiniteHorizon(10**7)), "GB"),
        (lambda m: pg.FiniteHorizon(3, final_values=[1])(m, uniform(m)), "final_values"),
        (lambda m: pg.FiniteHorizon(3)(m, 2 * uniform(m)), "sums to 2"),
    ],
)
def test_bad_input_is_named(grid, call, message):
    with pytest.raises(pg.InputError, match=message):
        call(grid)

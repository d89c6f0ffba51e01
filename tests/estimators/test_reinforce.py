import math
import tracemalloc

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.estimators.trace import default_horizon
from pgtorch.sampling.tables import pick, tables_of

from support import close, from_rows, gradient, random_logits, random_mdp, two_steps, uniform


def within_five_errors(samples, expected):
    error = (samples.mean(0) - expected).abs()
    return bool((error <= 5 * samples.std(0) / math.sqrt(len(samples)) + 1e-7).all())


def estimates(mdp, logits, metric, **options):
    return gradient(lambda pi: pg.reinforce(mdp, pi, metric, episodes=200, **options), logits.expand(200, -1, -1))


def test_the_three_metrics_along_trajectories():
    mdp = random_mdp(2, 6, 2, 3, 0.1)
    pi, discounts = random_logits(mdp).softmax(-1), 0.8 ** torch.arange(100.0).double()
    for task, weights in [(mdp, "initial"), (mdp, 3), (mdp.continuing(), "stationary")]:
        returns = pg.sample(task, pi, episodes=20_000, horizon=100, start=weights).rewards @ discounts
        assert within_five_errors(returns, pg.average_value(mdp, pi, 0.8, weights))
    rates = pg.sample(mdp.continuing(), pi, episodes=100, horizon=20_000).rewards.mean(-1)
    assert within_five_errors(rates, pg.average_reward(mdp, pi))


def test_trajectories_fit_together(lake):
    steps = pg.sample(lake, uniform(lake).expand(2, -1, -1), episodes=101, horizon=7)
    assert steps.states.shape == (2, 101, 7) and steps.rewards.dtype == torch.float64
    assert torch.equal(steps.next_states[..., :-1][steps.mask[..., 1:]], steps.states[..., 1:][steps.mask[..., 1:]])
    assert torch.equal(steps.terminated, steps.mask & torch.isin(steps.next_states, torch.tensor([5, 7, 11, 12, 15])))
    assert torch.equal(steps.mask[..., 1:], steps.mask[..., :-1] & ~steps.terminated[..., :-1])
    assert ((steps.terminated | steps.truncated).sum(-1) == 1).all() and steps.truncated.any()
    assert (lake.to_arrays().transitions[steps.states, steps.actions, steps.next_states][steps.mask] > 0).all()


@given(st.lists(st.sampled_from([0, 0, 1e-300, 0.1, 0.5, 1, 7]), min_size=1, max_size=12).filter(any))
def test_urns_give_each_entry_its_chance(weights):
    urns, chances = tables_of(np.array([0, len(weights)]), np.array(weights, float)), np.zeros(len(weights))
    np.add.at(chances, urns.entries, np.stack([urns.keep / 2.0**64, 1 - urns.keep / 2.0**64], -1) / len(weights))
    close(chances, np.divide(weights, sum(weights)))
    assert not chances[np.equal(weights, 0)].any()


draw = numba.njit(lambda tables, bits: [pick(tables, 0, own) for own in bits])


@pytest.mark.parametrize("draws", [1, 1000])
@given(st.lists(st.sampled_from([0, 0, 0.1, 0.5, 1, 7]), min_size=1, max_size=12).filter(any))
def test_either_kind_of_table_shares_the_draws_by_weight(draws, weights):
    """Evenly spaced bits, and the last, which must not give an entry of weight 0 either."""
    tables = tables_of(np.array([0, len(weights)]), np.array(weights, float), draws)
    bits = np.append(np.arange(2**13, dtype=np.uint64) << np.uint64(51), np.uint64(2**64 - 1))
    counts = np.bincount(draw(tables, bits), minlength=len(weights))
    close(counts / len(bits), np.divide(weights, sum(weights)), 2e-3)
    assert not counts[np.equal(weights, 0)].any() and hasattr(tables, "tails") == (draws == 1)


def test_the_gradient_of_two_steps_and_what_dropping_the_discount_does():
    mdp, metric, logits = two_steps(), pg.AverageValue(0.5), torch.zeros(2, 2).double()
    right, dropped = estimates(mdp, logits, metric), estimates(mdp, logits, metric, discount_steps=False)
    assert within_five_errors(right[..., 0], torch.tensor([0.25, 0.125]))
    assert within_five_errors(dropped[..., 0], torch.tensor([0.25, 0.25]))
    assert not within_five_errors(dropped[..., 0], torch.tensor([0.25, 0.125]))
    assert gradient(lambda pi: pg.reinforce(mdp, pi, metric, episodes=1), logits).isfinite().all()


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9, "uniform"), pg.AverageValue(0.7, 2, 0.5), pg.AverageValue(1)])
@pytest.mark.parametrize("baseline", [None, torch.arange(6.0)])
def test_fixed_weights_are_unbiased_with_any_baseline(metric, baseline):
    mdp = random_mdp(2, 6, 2, 3, 0.1)
    logits = random_logits(mdp)
    assert within_five_errors(
        estimates(mdp, logits, metric, baseline=baseline), gradient(lambda pi: metric(mdp, pi), logits)
    )
    values = pg.reinforce(mdp, logits.softmax(-1).expand(200, -1, -1), metric, episodes=50)
    assert within_five_errors(values, metric(mdp, logits.softmax(-1)))


@pytest.mark.parametrize("metric", [pg.AverageReward(), pg.AverageValue(0.9, "stationary", 0.3)])
def test_the_long_run_estimator_has_its_own_exact_mean(metric):
    mdp, options = random_mdp(2, 6, 2, 3, 0.1), {"horizon": 30, "trace_decay": 0.6, "center": 0.2}
    logits = random_logits(mdp)
    samples = estimates(mdp, logits, metric, baseline=torch.arange(6.0) / 6, **options)
    assert within_five_errors(samples, pg.reinforce_moments(mdp, logits.softmax(-1), metric, **options).mean)
    assert not within_five_errors(samples, gradient(lambda pi: metric(mdp, pi), logits))


def test_a_restart_takes_no_step():
    mdp = pg.make_mdp("FrozenLake-v1", {"desc": ["SG"], "is_slippery": False})
    right = torch.eye(4, dtype=torch.float64)[[2, 2]]
    close([pg.average_reward(mdp, right), pg.reinforce(mdp, right, pg.AverageReward(), episodes=3)], 1)


def test_a_policy_that_never_ends_needs_a_horizon():
    mdp, up, estimator = pg.make_mdp("CliffWalking-v1"), torch.eye(4).double()[[0] * 48], pg.Reinforce(episodes=2)
    with pytest.raises(pg.InputError, match="cut at the default horizon of 100,000"):
        estimator(mdp, up, pg.AverageValue(0.99999))
    estimator.horizon = 50
    close(estimator(mdp, up, pg.AverageValue(1)), -50)
    assert estimator.tally.cut == 1


def test_the_default_horizon_leaves_a_negligible_tail():
    assert 0.9 ** default_horizon(pg.AverageValue(0.9)) <= 1e-8 < 0.9 ** (default_horizon(pg.AverageValue(0.9)) - 1)


def test_several_classes_are_refused():
    mdp = from_rows([(s, a, 1, s or a + 1, s, 0) for s in range(3) for a in range(2)], [1, 0, 0])
    with pytest.raises(pg.InputError, match="closed classes"):
        pg.reinforce(mdp, uniform(mdp), pg.AverageReward(), episodes=1)


def test_results_depend_on_the_seed_alone(grid):
    def estimate(seeds, threads):
        torch.set_num_threads(threads)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        logits = random_logits(grid).expand(len(seeds), -1, -1)
        return gradient(
            lambda pi: pg.reinforce(grid, pi, pg.AverageValue(0.9), episodes=2000, generator=generators), logits
        )

    threads = torch.get_num_threads()
    try:
        alone, together = estimate([1], 1), estimate([0, 1, 2], 2)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone[0], together[1]) and not torch.equal(together[0], together[1])


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageReward()])
def test_a_long_job_counts_each_episode_once_however_it_is_cut(lake, metric, monkeypatch):
    def estimate(pi):
        return pg.reinforce(lake, pi, metric, episodes=1003, horizon=200, generator=torch.Generator().manual_seed(0))

    logits = torch.randn(3, 16, 4, dtype=torch.float64)
    whole = gradient(estimate, logits)
    monkeypatch.setattr("pgtorch.sampling.sums.episodes_at_once", lambda horizon: 40)
    assert torch.equal(gradient(estimate, logits), whole)


def test_it_needs_no_solver_and_no_memory_for_each_episode(monkeypatch):
    monkeypatch.setattr("pgtorch.solver.ordering.memory_limit", lambda: 0)  # any solve would be refused
    mdp, peaks = random_mdp(0, 6, 2, 3), []
    for episodes in (1, 1000, 100_000):
        tracemalloc.start()
        pg.reinforce(mdp, uniform(mdp), pg.AverageReward(), episodes=episodes, horizon=100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 50_000


def test_a_second_derivative_is_refused(grid):
    with pytest.raises(pg.InputError, match="first derivative only"):
        torch.autograd.functional.hessian(
            lambda x: pg.reinforce(grid, x.softmax(-1), pg.AverageReward(), episodes=1), random_logits(grid)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 0},
        {"horizon": 0},
        {"horizon": math.inf},
        {"trace_decay": 1.1},
        {"baseline": torch.zeros(3)},
        {"generator": 3},
    ],
)
def test_bad_options_are_named(grid, options):
    with pytest.raises(pg.InputError, match=next(iter(options))):
        pg.reinforce(grid, uniform(grid), pg.AverageReward(), **{"episodes": 1} | options)

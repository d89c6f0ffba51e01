import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import pgtorch as pg

from support import close, deterministic, from_rows, gradient, random_mdp


@settings(max_examples=80)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 2), st.sampled_from([0, 0.2]), st.booleans())
@pytest.mark.slow
def test_it_matches_a_search_of_every_deterministic_policy(seed, n_states, branching, ending, ties):
    mdp = random_mdp(seed, n_states, 2, branching, ending, [0, 1] if ties else None)
    for metric in (
        pg.AverageValue(0.9),
        pg.AverageValue(1 - 1e-12),
        pg.AverageReward(),
        pg.AverageValue(0.5, "stationary"),
    ):
        best = pg.optimum(mdp, metric)
        close([best.value, metric(mdp, best.policy)], metric(mdp, deterministic(mdp)).max(), 1e-11, 1e-11)


@settings(max_examples=80)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 2))
def test_total_reward_matches_a_search_of_the_policies_that_have_one(seed, n_states, branching):
    mdp, metric, totals = random_mdp(seed, n_states, 2, branching, 0.2, [0, 0, -1, -2]), pg.AverageValue(1, 0), []
    for pi in deterministic(mdp):
        with suppress(pg.InputError):
            totals.append(float(metric(mdp, pi)))
    if totals:
        close(pg.optimum(mdp, metric).value, max(totals), 1e-10)
    else:
        with pytest.raises(pg.InputError, match="no policy has a total reward from state 0"):
            pg.optimum(mdp, metric)


def test_an_unbounded_total_reward_raises_only_if_it_can_be_reached():
    rows = [(0, 0, 1, 0, 1, False), (0, 1, 1, 0, 0, True), (1, 0, 1, 1, 2, True), (1, 1, 1, 1, 3, True)]
    close(pg.optimum(from_rows(rows, [0, 1]), pg.AverageValue(1)).value, 3)
    with pytest.raises(pg.InputError, match="infinite"):
        pg.optimum(from_rows(rows, [1, 0]), pg.AverageValue(1))


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageValue(1), pg.AverageReward()])
def test_ties_everywhere(metric):
    assert pg.optimum(pg.TabularMDP.from_arrays(np.full((3, 2, 3), 1 / 3), np.zeros((3, 2))), metric).value == 0


@pytest.mark.parametrize(("n", "p"), [(14, 0.1), (200, 0.8)])
@pytest.mark.parametrize("ends", [True, False])
def test_a_tiny_advantage_that_is_collected_very_often(n, p, ends):
    """Trying gets on with chance p and otherwise starts over, so it surely gets there in the end."""
    rows = [(s, 0, 1, s, 0, 0) for s in range(n)] + [(s, 1, 1 - p, 0, 0, 0) for s in range(n)]
    rows += [(s, 1, p, s + 1, ends and s == n - 1, ends and s == n - 1) for s in range(n)]
    mdp = from_rows(rows + [(n, a, 1, n, not ends, ends) for a in (0, 1)], np.eye(n + 1)[0])
    close(pg.optimum(mdp, pg.AverageValue(1) if ends else pg.AverageReward()).value, 1)


def test_a_huge_penalty_that_is_never_paid_hides_nothing():
    rows = [(0, 0, 1, 0, 0.5, 0), (0, 1, 1, 1, 0, 0), (1, 0, 1, 0, 1.001, 0), (1, 1, 1, 0, -1e12, 0)]
    close(pg.optimum(from_rows(rows, [1, 0]), pg.AverageReward()).value, 0.5005)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([1 - 1e-12, None]))
def test_no_policy_beats_the_soft_optimum(seed, gamma):
    mdp = random_mdp(seed, 4, 2, 1 + seed % 2, rewards=[0, 0, 1])
    metric = pg.AverageValue(gamma, entropy=0.5) if gamma else pg.AverageReward(0.5)
    best = pg.optimum(mdp, metric)
    nearby = (best.policy.log() + torch.randn(50, 4, 2) / 10).softmax(-1)
    assert metric(mdp, torch.cat([deterministic(mdp), nearby])).max() <= best.value * (1 + 1e-8) + 1e-12


def test_a_long_corridor_is_crossed():
    mdp = pg.make_mdp("pgtorch/GridWorld-v0", {"layout": ["S" + "." * 19_999 + "G"]})
    close(pg.optimum(mdp, pg.AverageValue(0.9999)).value, 0.9999**19_999, rtol=1e-10)
    close(pg.optimum(mdp, pg.AverageReward()).value, 1 / 20_000)
    close(pg.optimum(mdp, pg.AverageValue(1)).value, 1)


@pytest.mark.parametrize("entropy", [1e-3, 0.5])
def test_the_soft_optimum_matches_soft_value_iteration(grid, entropy):
    (moves, rewards, initial, _), values = map(np.asarray, grid.to_arrays()), np.zeros(25)
    for _ in range(400):
        values = entropy * logsumexp((rewards + 0.9 * moves @ values) / entropy, -1)
    close(pg.optimum(grid, pg.AverageValue(0.9, entropy=entropy)).value, initial @ values)


def test_the_soft_long_run_optimum(lake):
    metric = pg.AverageReward(entropy=0.02)
    close(gradient(lambda pi: metric(lake, pi), pg.optimum(lake, metric).policy.log()), 0)
    # Staying in state 0 pays 0.5 with no entropy; state 1 pays nothing, but has two actions to mix.
    mdp = from_rows([(0, 0, 1, 0, 0.5, 0), (0, 1, 1, 1, 0, 0), (1, 0, 1, 1, 0, 0), (1, 1, 1, 1, 0, 0)], [1, 0])
    close([pg.optimum(mdp, pg.AverageReward(tau)).value for tau in (0.1, 1)], [0.5, math.log(2)])


def stay_or_leave(stay):
    return from_rows([(0, 0, 1, 0, stay, False), (0, 1, 1, 0, 0, True)], [1])


def test_lingering_for_free_makes_the_soft_total_infinite(lake):
    """Leaving with chance p earns about τ (1 + log 1/p). So does a round trip whose rewards cancel."""
    round_trip = from_rows([(0, 0, 1, 1, 1, 0), (0, 1, 1, 0, 0, 1), (1, 0, 1, 0, -1, 0), (1, 1, 1, 0, -5, 1)], [1, 0])
    for mdp, entropy in [(stay_or_leave(0), 0.1), (lake, 0.01), (round_trip, 0.1)]:
        with pytest.raises(pg.InputError, match="infinite"):
            pg.optimum(mdp, pg.AverageValue(1, entropy=entropy))


@pytest.mark.parametrize("cost", [1, 1e-3, 1e-8])
def test_lingering_at_a_cost_has_a_soft_optimum(cost):
    """v = τ log(exp((v − cost) / τ) + 1), so v = −τ log(1 − exp(−cost / τ))."""
    best = pg.optimum(stay_or_leave(-cost), pg.AverageValue(1, entropy=0.1))
    close(best.value, -0.1 * math.log(-math.expm1(-cost / 0.1)), 1e-9)

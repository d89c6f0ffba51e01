import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import pgtorch as pg

from support import close, deterministic, from_rows, masked, puterman, random_mdp, uniform


def totals(mdp, metric, costs, pi):
    return torch.stack([metric(mdp.replace(rewards=cost), pi) for cost in costs])


def test_putermans_two_states_with_one_use_of_the_first_action():
    """With chance p of it, its discounted uses are p / (1 − 0.475 p), and each is worth 0.225 over the other's −9."""
    best = pg.optimum(puterman(), pg.AverageValue(0.95), costs=[[[1, 0], [0, 0]]], limits=[1])
    close([best.value, best.policy[0, 0], *best.multipliers], [-8.775, 40 / 59, 0.225])
    slack = pg.optimum(puterman(), pg.AverageValue(0.95), costs=[[[1, 0], [0, 0]]], limits=[5])
    close([slack.value, *slack.multipliers], [-60 / 7, 0])


def rooms(share):
    """The hub pays 1 and leads to either room. In a room, stay or return. Each room needs this share of the time."""
    rows = [(0, a, 1, a + 1, 1, 0) for a in (0, 1)] + [(s, a, 1, s * (1 - a), 0, 0) for s in (1, 2) for a in (0, 1)]
    return from_rows(rows, [1, 0, 0]), -np.eye(3)[1:, :, None].repeat(2, -1), [-share] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("share", [0.25, 0.3, 1 / 3, 0.45, 0.5])
def test_a_mixture_of_closed_classes_becomes_one_policy(share):
    (mdp, costs, limits), metric = rooms(share), pg.AverageReward()
    best = pg.optimum(mdp, metric, costs=costs, limits=limits)
    close(best.value, 1 - 2 * share, 1e-9)
    close(pg.stationary_distribution(mdp, best.policy), [1 - 2 * share, share, share], 1e-9)


def test_limits_that_cannot_be_met_come_with_the_least_that_can():
    mdp, costs, limits = rooms(0.51)
    with pytest.raises(pg.InputError, match=r"together.*\[-0\.5, -0\.5\]"):
        pg.optimum(mdp, pg.AverageReward(), costs=costs, limits=limits)
    with pytest.raises(pg.InputError, match=r"cost 1 within -2: the least possible is -1\."):
        pg.optimum(mdp, pg.AverageReward(), costs=costs, limits=[0, -2])


def test_what_only_memory_can_reach_is_refused():
    """Stay for ever, or leave for good: half and half needs one toss at the start."""
    mdp = from_rows([(0, 0, 1, 0, 1, 0), (0, 1, 1, 1, 0, 0), (1, 0, 1, 1, 0, 0), (1, 1, 1, 1, 0, 0)], [1, 0])
    with pytest.raises(pg.InputError, match=r"is 0\.5, but no stationary policy"):
        pg.optimum(mdp, pg.AverageReward(), costs=[[[1, 0], [0, 0]]], limits=[0.5])


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([pg.AverageValue(0.9), pg.AverageReward()]), st.sampled_from([1, 1e-60]))
def test_it_matches_the_best_mixture_of_all_deterministic_policies(seed, metric, scale):
    mdp = masked(random_mdp(seed, 4, 3, 12, 0.1), seed)
    costs, every = np.random.default_rng(seed).random((2, 4, 3)), deterministic(mdp)
    limits = totals(mdp, metric, costs, uniform(mdp))
    mixture = linprog(
        -metric(mdp, every).numpy(), totals(mdp, metric, costs, every).numpy(), limits.numpy(), [[1] * len(every)], [1]
    )
    best = pg.optimum(mdp, metric, costs=scale * costs, limits=scale * limits)
    close(best.value, -mixture.fun, 1e-8)
    assert (totals(mdp, metric, costs, best.policy) <= limits + 1e-8).all()
    priced = metric(mdp, every) - scale * best.multipliers @ (totals(mdp, metric, costs, every) - limits[:, None])
    close(priced.max(), best.value, 1e-8)


def test_a_large_problem_has_no_duality_gap():
    mdp, metric = (
        pg.make_mdp("pgtorch/GridWorld-v0", {"layout": ["." * 21] * 20 + ["." * 20 + "T"], "slip": 0.2}),
        pg.AverageValue(0.95),
    )
    costs = np.random.default_rng(0).random((2, 441, 5))
    best = pg.optimum(mdp, metric, costs=costs, limits=[7, 7.5])
    close(totals(mdp, metric, costs, best.policy), [7, 7.5], 1e-9)
    priced = mdp.replace(rewards=mdp.to_arrays().rewards - torch.tensordot(best.multipliers, torch.tensor(costs), 1))
    close(pg.optimum(priced, metric).value + best.multipliers @ torch.tensor([7, 7.5]).double(), best.value, 1e-9)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        (pg.AverageValue(0.9), {"costs": np.ones((2, 2)), "limits": [1]}, r"shape \[K, 2, 2\]"),
        (pg.AverageValue(0.9), {"limits": [1]}, "give both"),
        (pg.AverageValue(0.9), {"costs": np.ones((1, 2, 2)), "limits": [np.nan]}, "finite"),
    ],
)
def test_bad_limits_are_named(metric, options, message):
    with pytest.raises(pg.InputError, match=message):
        pg.optimum(puterman(), metric, **options)


@pytest.mark.parametrize(
    "metric", [pg.AverageValue(1), pg.FiniteHorizon(1), pg.FiniteHorizon(3, 0.5, final_values=[9])]
)
def test_a_limit_on_one_step(metric):
    mdp = from_rows([(0, a, 1, 0, a, True) for a in (0, 1)], [1])
    best = pg.optimum(mdp, metric, costs=[[[0, 1]]], limits=[0.5])
    close([best.value, *best.multipliers], [0.5, 1], 1e-10)


def test_final_values_are_rewards_and_no_costs():
    """Action 1 pays 1 and costs 1. From a budget of 1.5, a discount changes nothing, and a final value adds γ³ · 8."""
    mdp = from_rows([(0, a, 1, 0, a, False) for a in (0, 1)], [1])
    close(pg.optimum(mdp, pg.FiniteHorizon(3, 0.5, final_values=[8]), costs=[[[0, 1]]], limits=[1.5]).value, 2.5, 1e-10)


def test_a_limit_on_the_total_where_the_cheapest_policy_never_ends():
    """Waiting costs nothing and pays −1. Leaving pays −5 for free, or 0 at a cost of 1."""
    mdp = from_rows([(0, 0, 1, 0, -1, False), (0, 1, 1, 0, -5, True), (0, 2, 1, 0, 0, True)], [1])
    close(pg.optimum(mdp, pg.AverageValue(1), costs=[[[0, 0, 1]]], limits=[0.2]).value, -4, 1e-10)

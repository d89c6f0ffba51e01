"""A number that a policy never meets must cost it no accuracy, whichever solver runs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.solver.routes import Method, route_for

from support import close, from_rows, gradient, random_logits, random_mdp, uniform


def with_a_far_state(mdp, reward, returns):
    """One more state, which nothing leads to. It stays where it is, or `returns` to state 0."""
    n, listed = mdp.n_states, mdp.outcomes
    rows = [*zip(*(column.tolist() for column in listed[:6]), strict=True)]
    rows += [(n, a, 1, 0 if returns else n, reward / (1 + a), False) for a in range(mdp.n_actions)]
    return from_rows(rows, [*listed.initial, 0])


def same(actual, expected):
    close(actual, expected, 1e-10 * float(torch.as_tensor(expected).abs().max()))


WORLDS = {
    Method.ELIMINATION: lambda seed: random_mdp(seed, 6, 2, 3),
    Method.ITERATION: lambda seed: pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 600, "seed": seed}),
    Method.FULL_MATRIX: lambda seed: random_mdp(seed, 104, 2, 30),
}
METRICS = [pg.AverageValue(0.99), pg.AverageValue(0.9, entropy=0.1), pg.AverageReward(), pg.FiniteHorizon(7)]
METRICS += [pg.AverageReward(0.1), pg.AverageValue(0.9999)]


@pytest.mark.parametrize("method", WORLDS)
@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.sampled_from(METRICS),
    st.sampled_from([-100, 12, 100]),
    st.sampled_from([-1, 1]),
    st.booleans(),
)
@pytest.mark.slow
def test_a_state_that_is_never_reached_changes_nothing(method, seed, metric, power, sign, returns):
    mdp = WORLDS[method](seed)
    larger = with_a_far_state(mdp, sign * 10.0**power, returns)
    assert route_for(larger, 0.9).method is method
    logits = random_logits(larger, seed)
    same(metric(larger, logits.softmax(-1)), metric(mdp, logits[:-1].softmax(-1)))
    expected = gradient(lambda pi: metric(mdp, pi), logits[:-1])
    same(gradient(lambda pi: metric(larger, pi), logits)[:-1], expected)
    if method is Method.ELIMINATION:
        same(torch.func.grad(lambda x: metric(larger, x.softmax(-1)))(logits)[:-1], expected)
    same(pg.advantages(larger, logits.softmax(-1), metric)[:-1], pg.advantages(mdp, logits[:-1].softmax(-1), metric))
    same(pg.optimum(larger, metric).value, pg.optimum(mdp, metric).value)


def test_a_tiny_value_far_from_large_ones_is_not_lost():
    """A corridor of sixty cells leads among states that pay 1 at every step, and so are worth 2."""
    garnet = WORLDS[Method.ITERATION](0).outcomes
    rows = [(s, a, 1, s + 1 if a == 0 else s, 0, False) for s, a in np.ndindex(60, 4)]
    rows += [(s + 60, a, p, t + 60, 1, False) for s, a, p, t in zip(*(c.tolist() for c in garnet[:4]), strict=True)]
    mdp, metric = from_rows(rows, np.eye(660)[0]), pg.AverageValue(0.5)
    assert route_for(mdp, 0.5).method is Method.ITERATION
    close(pg.optimum(mdp, metric).value, 2.0**-59, 0, 1e-10)
    onward = (0.5 / 4) / (1 - 0.5 * 3 / 4)  # the discount on leaving one cell
    close(metric(mdp, uniform(mdp)), 2 * onward**60, 0, 1e-10)
    slopes = gradient(lambda pi: metric(mdp, pi), torch.zeros(660, 4).double())
    close(slopes[:60, 0], 2 * onward**60 * 0.75 * 0.5 / (1 - 0.5 * 3 / 4), 0, 1e-10)


def test_a_cycle_beats_staying_whatever_another_class_pays():
    rows = [(0, 0, 1, 0, 1, 0), (0, 1, 1, 1, 0, 0), (1, 0, 1, 0, 2.1, 0), (1, 1, 1, 0, 2.1, 0)]
    close(pg.optimum(with_a_far_state(from_rows(rows, [1, 0]), -1e12, False), pg.AverageReward()).value, 1.05)


def arms(*rewards):
    return from_rows([(0, a, 1, 0, reward, False) for a, reward in enumerate(rewards)], [1])


def test_each_limit_is_met_at_its_own_scale():
    metric = pg.AverageReward()
    close(pg.optimum(arms(2, 1, 0.9, 0.5), metric, costs=[[[1e10, 1, 0.5, 0.2]]], limits=[0.35]).value, 0.7)
    close(pg.optimum(arms(0, 1, 2), metric, costs=[[[0, 0, 1]], [[0, 1e-11, 0]]], limits=[0, 0]).value, 0)


@settings(max_examples=15)
@given(
    st.integers(0, 10**6), st.sampled_from([1e-12, 1e12]), st.sampled_from([pg.AverageValue(0.9), pg.AverageReward()])
)
def test_the_unit_of_a_cost_changes_no_optimum(seed, unit, metric):
    mdp, costs = random_mdp(seed, 4, 3, 8), np.random.default_rng(seed).random((2, 4, 3))
    limits = np.array([float(metric(mdp.replace(rewards=cost), uniform(mdp))) for cost in costs])
    plain = pg.optimum(mdp, metric, costs=costs, limits=limits)
    scaled = pg.optimum(mdp, metric, costs=costs * [[[unit]], [[1]]], limits=limits * [unit, 1])
    close(scaled.value, plain.value, 1e-10)
    close(scaled.multipliers * torch.tensor([unit, 1], dtype=torch.float64), plain.multipliers, 1e-8)

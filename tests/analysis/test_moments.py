import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.analysis.variance import Recursion

import oracle
from support import close, from_rows, gradient, random_logits, random_mdp, uniform


def enumerate_moments(mdp, pi, horizon, fade, decay, baseline, center=0.0):
    """The mean and total variance over every trajectory."""
    table, pi, mean, square = mdp.table, pi.numpy(), 0.0, 0.0
    todo = [(p, s, []) for s, p in enumerate(table.initial) if p]
    while todo:
        chance, s, path = todo.pop()
        if s is None or len(path) == horizon:
            estimate = np.zeros_like(pi)
            for t, (state, action, _) in enumerate(path):
                future = sum(decay**k * (step[2] - center) for k, step in enumerate(path[t:]))
                estimate[state] += fade**t * (future - baseline[state]) * (np.eye(2)[action] - pi[state])
            mean, square = mean + chance * estimate, square + chance * (estimate**2).sum()
            continue
        for o in np.flatnonzero(mdp.state == s):
            a = mdp.pair[o] % 2
            ends = list(enumerate(table.initial)) if mdp.restarts else [(None, 1)]
            for following, p in ends if table.terminated[o] else [(table.next_state[o], 1)]:
                todo.append((chance * pi[s, a] * table.probability[o] * p, following, [*path, (s, a, table.reward[o])]))
    return mean, square - (mean**2).sum()


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([0.6, 1.0]), st.booleans())
def test_episodic_moments_match_enumeration(seed, gamma, discount_steps):
    random = np.random.default_rng(seed)
    rows = [
        (s, a, p, min(following := random.integers(s + 1, 5), 3), random.normal(), following == 4)
        for s, a in np.ndindex(4, 2)
        for p in random.dirichlet([1, 1, 1])
    ]
    mdp, baseline = from_rows(rows, [0.7, 0.3, 0, 0]), random.normal(size=4)
    pi, options = random_logits(mdp, seed).softmax(-1), {"baseline": baseline, "discount_steps": discount_steps}
    mean, variance = enumerate_moments(mdp, pi, math.inf, gamma if discount_steps else 1, gamma, baseline)
    moments = pg.reinforce_moments(mdp, pi, pg.AverageValue(gamma), horizon=math.inf, **options)
    close(moments.mean, mean, 1e-10)
    close(moments.total_variance, variance, 1e-10)


@pytest.mark.parametrize("discount_steps", [True, False])
def test_the_variance_matches_enumeration_where_states_recur(discount_steps):
    """Each step ends the episode with chance 1 − 1e-3 or more, so five steps hold all but 1e-15 of it."""
    rows = [
        row
        for s, a in np.ndindex(2, 2)
        for row in [(s, a, 1e-3, s ^ a, 3 + s - 5 * a, 0), (s, a, 0.999, 0, a + 2 * s, 1)]
    ]
    mdp, baseline = from_rows(rows, [0.4, 0.6]), np.array([0.5, -1])
    pi, options = random_logits(mdp).softmax(-1), {"baseline": baseline, "discount_steps": discount_steps}
    expected = enumerate_moments(mdp, pi, 7, 0.8 if discount_steps else 1, 0.8, baseline)[1]
    close(
        pg.reinforce_moments(mdp, pi, pg.AverageValue(0.8), horizon=math.inf, **options).total_variance, expected, 1e-13
    )


@pytest.mark.parametrize("horizon", [1, 2, 4, 5])
def test_means_at_a_horizon_match_enumeration(horizon):
    mdp, baseline = random_mdp(1, 2, 2, 2, 0.3), np.array([1.0, -2])
    pi, options = random_logits(mdp).softmax(-1), {"horizon": horizon, "baseline": baseline}
    for discount_steps, fade in ((True, 0.7), (False, 1)):
        mean = pg.reinforce_moments(mdp, pi, pg.AverageValue(0.7), discount_steps=discount_steps, **options).mean
        close(mean, enumerate_moments(mdp, pi, horizon, fade, 0.7, baseline)[0], 1e-10)
    mean = pg.reinforce_moments(mdp, pi, pg.AverageReward(), trace_decay=0.5, center=0.3, **options).mean
    close(mean, enumerate_moments(mdp.continuing(), pi, horizon, 1, 0.5, baseline, 0.3)[0] / horizon, 1e-10)


def test_the_variance_does_not_cancel_near_gamma_one():
    """One state pays 1 or 0. With the exact baseline the variance is γ² / (8 (1 − γ²)²)."""
    mdp, gamma = from_rows([(0, 0, 1, 0, 1, 0), (0, 1, 1, 0, 0, 0)], [1]), 1 - 2**-30
    moments = pg.reinforce_moments(mdp, uniform(mdp), pg.AverageValue(gamma), horizon=math.inf, baseline=[2**29])
    close(moments.total_variance, gamma**2 / (8 * (1 - gamma**2) ** 2), rtol=1e-6)


def test_the_variance_matches_sampling_on_a_cyclic_mdp():
    mdp, metric, baseline = random_mdp(3, 4, 2, 3), pg.AverageValue(0.8), torch.randn(4)
    logits = random_logits(mdp)
    moments = pg.reinforce_moments(mdp, logits.softmax(-1), metric, horizon=math.inf, baseline=baseline)
    samples = gradient(
        lambda pi: pg.reinforce(mdp, pi, metric, episodes=1, baseline=baseline), logits.expand(20_000, -1, -1)
    )
    squares = (samples - moments.mean).square().sum((1, 2))
    close(squares.mean(), moments.total_variance, 4 * float(squares.std()) / math.sqrt(len(squares)))


@pytest.mark.parametrize("horizon", [None, math.inf])
def test_the_mean_with_entropy_is_the_exact_gradient(lake, horizon):
    metric, logits = pg.AverageValue(0.9, "uniform", 0.3), random_logits(lake)
    mean = pg.reinforce_moments(lake, logits.softmax(-1), metric, horizon=horizon).mean
    close(mean, gradient(lambda pi: metric(lake, pi), logits), 1e-10)


@pytest.mark.parametrize(("trace", "bias"), [(0.5, 0.440), (0.9, 0.258), (0.99, 0.0498), (0.999, 0.00551)])
def test_the_bias_by_trace_on_the_default_grid(grid, trace, bias):
    truth = gradient(lambda pi: pg.average_reward(grid, pi), uniform(grid).log())
    for horizon in (math.inf, 10**7):
        mean = pg.reinforce_moments(grid, uniform(grid), pg.AverageReward(), horizon=horizon, trace_decay=trace).mean
        close((mean - truth).norm() / truth.norm(), bias, 0, 3e-3)
        close(mean, oracle.traced_gradient(grid, uniform(grid).numpy(), trace), 1e-12 + 100 / horizon)


def test_what_has_no_answer_is_refused(grid):
    with pytest.raises(pg.InputError, match="terminates"):
        pg.reinforce_moments(grid, uniform(grid), pg.AverageValue(0.9), horizon=math.inf, discount_steps=False)
    for metric, horizon in ((pg.AverageReward(), 10**7), (pg.AverageReward(), math.inf)):
        moments = pg.reinforce_moments(grid, uniform(grid), metric, horizon=horizon)
        with pytest.raises(pg.InputError, match=r"closed form|takes up to"):
            _ = moments.total_variance
    large = pg.make_mdp("pgtorch/Chain-v0", {"length": 1001})
    with pytest.raises(pg.InputError, match="up to 1,000 states"):
        pg.reinforce_moments(large, uniform(large), pg.AverageReward())


@pytest.mark.parametrize("rare", [0.25, 1e-9, 1e-20])
def test_moments_keep_their_digits_as_a_bandit_saturates(rare):
    """ĝ is 3 · rare · (1, −1) for the usual arm, and (1 − rare) · (−1, 1) for the rare one."""
    mdp = pg.TabularMDP.from_outcomes([0, 0], [0, 1], [1, 1], [0, 0], [3, 1], [True, True], [1])
    pi, slope = torch.tensor([[1 - rare, rare]], dtype=torch.float64), 2 * rare * (1 - rare)
    for horizon in (5, math.inf):
        moments = pg.reinforce_moments(mdp, pi, pg.AverageValue(0.9), horizon=horizon)
        close(moments.mean / slope, [[1, -1]])
    close(moments.total_variance / (2 * rare * (1 - rare) * (1 + 2 * rare) ** 2), 1)


def test_the_variance_is_that_of_the_model_at_the_call():
    """One step that pays 2 or 0: ĝ is (1, −1) or 0, evenly."""
    rewards = torch.tensor([2.0, 0.0], requires_grad=True)
    mdp = pg.TabularMDP.from_outcomes([0, 0], [0, 1], [1, 1], [0, 0], rewards, [True, True], [1])
    moments = pg.reinforce_moments(mdp, uniform(mdp), pg.AverageValue(0.9), horizon=math.inf)
    rewards.data *= 10
    close(moments.total_variance, 0.5)


def test_a_timed_policy_is_refused_in_the_continuing_task_whatever_came_before():
    mdp, pi = from_rows([(0, 0, 1, 0, 1, True)], [1]), torch.ones(5, 1, 1, dtype=torch.float64)
    close(pg.reinforce(mdp, pi, pg.FiniteHorizon(5, timed=True), episodes=1), 1)
    with pytest.raises(pg.InputError, match="continuing task"):
        pg.reinforce(mdp.continuing(), pi, pg.FiniteHorizon(5, timed=True), episodes=1)


def test_a_terminal_state_earns_no_entropy_bonus(lake):
    moments = pg.reinforce_moments(lake, random_logits(lake).softmax(-1), pg.AverageValue(0.9, 5, entropy=1))
    close(moments.mean, 0)
    close(moments.total_variance, 0)


@pytest.mark.slow
def test_a_variance_that_would_take_minutes_is_refused_before_any_step(monkeypatch):
    mdp = random_mdp(0, 1000, 10, 1, ending=0.01)
    moments = pg.reinforce_moments(mdp, uniform(mdp), pg.AverageValue(0.9), horizon=100)
    monkeypatch.delattr(Recursion, "_step")
    with pytest.raises(pg.InputError, match="shorter horizon"):
        _ = moments.total_variance


class Spread(torch.nn.Module):
    """Each logit is the sum of 2,500 parameters, so each score is repeated that often."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.Parameter(torch.zeros(2, 2, 2500, dtype=torch.float64))

    def forward(self):
        return self.parts.sum(-1).softmax(-1)


def test_the_moments_by_ten_thousand_parameters():
    mdp, metric = random_mdp(0, 2), pg.AverageValue(0.9)
    for options in ({"critic": [0.0, 0.0]}, {"critic": [1.0, 2.0]}):
        table, spread = (pg.actor_critic_moments(mdp, pi, metric, **options) for pi in (uniform(mdp), Spread()))
        close(spread.total_variance, 2500 * table.total_variance, rtol=1e-10)
        close(spread.mean, table.mean[..., None])


class Borrowing(torch.nn.Module):
    """A table that reaches its logits through a closure, beside a parameter that it never uses."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits = torch.nn.Parameter(logits.clone())
        self.unused = torch.nn.Parameter(logits.new_ones(3))
        self.table = lambda: (logits**3 / logits**2).softmax(-1)  # whose derivative reads them again

    def forward(self):
        return self.table()


def one_episode(mdp, pi, metric, *, generator):
    steps = pg.sample(mdp, pi, episodes=1, horizon=2, generator=generator)
    return steps.rewards.sum() * steps.log_probs_of(pi).sum()


@pytest.mark.parametrize("estimator", [pg.Reinforce(), pg.GRPO(), one_episode])
def test_a_module_may_reach_its_parameters_in_any_way_and_be_trained_afterwards(estimator):
    mdp, metric = random_mdp(0, 2), pg.FiniteHorizon(2)
    policy = Borrowing(logits := random_logits(mdp))
    table, found = (pg.estimator_moments(estimator, mdp, pi, metric) for pi in (logits.softmax(-1), policy))
    with torch.no_grad():
        policy.logits.neg_()
    close(found.mean, torch.cat([table.mean.flatten(), torch.zeros(3)]))
    close(found.total_variance, table.total_variance)

"""Every row of the family of traces, against enumeration and against its own sampler."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg

from support import close, from_rows, gradient, markov_chain, puterman, random_logits, random_mdp, tensor, uniform


def enumerated(mdp, policy, metric, horizon, critic=None, action_critic=None, baseline=None, behavior=None,
               trace_decay=0.95, center=0.0, discount_steps=True):  # fmt: skip
    """The mean and total variance over every trajectory, by the forward form z ← c z + w x, ĝ ← ĝ + z δ − w x b."""
    table, pi, (parameter,) = mdp.table, policy(), policy.parameters()
    long_run, timed = isinstance(metric, pg.AverageReward), getattr(metric, "timed", False)
    gamma, final = getattr(metric, "gamma", 1), getattr(metric, "final_values", None)

    def slope(number):
        return torch.autograd.grad(number, parameter, retain_graph=True)[0].numpy().ravel()

    entropy = metric.entropy * torch.special.entr(pi).sum(-1)
    scores = {at: slope(pi[at].log()) for at in np.ndindex(pi.shape)}
    direct = {at: slope(entropy[at]) for at in np.ndindex(entropy.shape)}
    pi, entropy = pi.detach().numpy(), entropy.detach().numpy()
    mu, values = (
        pi if behavior is None else behavior.numpy(),
        np.zeros(mdp.n_states) if critic is None else critic.numpy(),
    )
    decay = 0 if action_critic is not None else gamma * trace_decay if long_run or critic is not None else gamma
    todo, ends = [(p, s, 0, 0.0, 1 / horizon if long_run else 1.0, 0.0) for s, p in enumerate(table.initial) if p], []
    while todo:
        chance, s, t, z, w, estimate = todo.pop()
        if s is None or t == horizon:
            ends.append((chance, estimate))
            continue
        row = (t, s) if timed else (s,)
        for o in np.flatnonzero(mdp.state == s):
            at = (*row, mdp.pair[o] % mdp.n_actions)
            ratio, after = pi[at] / mu[at], list(enumerate(table.initial)) if long_run else [(None, 1)]
            for following, p in after if table.terminated[o] else [(table.next_state[o], 1)]:
                later = (
                    0
                    if following is None
                    else float(final[following])
                    if final is not None and t == horizon - 1
                    else values[following]
                )
                signal = table.reward[o] + entropy[row] - center + gamma * later - values[s]
                signal = signal if action_critic is None else float(action_critic[s, at[-1]])
                trace = decay * ratio * z + w * ratio * scores[at]
                added = (
                    trace * signal + w * direct[row] - (0 if baseline is None else w * scores[at] * float(baseline[s]))
                )
                fade = gamma if discount_steps else 1
                todo.append(
                    (chance * mu[at] * table.probability[o] * p, following, t + 1, trace, w * fade, estimate + added)
                )
    chances, estimates = map(np.array, zip(*ends, strict=True))
    mean = chances @ estimates
    return mean, chances @ np.square(estimates - mean).sum(-1)


V, Q, MU = tensor([1, -3]), tensor([[0.5, 2], [-1, 0.3]]), tensor([[0.3, 0.7], [0.6, 0.4]])
VALUE, REWARD = pg.AverageValue(0.8), pg.AverageReward()
LIMITED = {timed: pg.FiniteHorizon(3, 0.8, final_values=tensor([2, 1]), timed=timed) for timed in (False, True)}
ROWS = {
    "REINFORCE": (VALUE, {"baseline": V}),
    "REINFORCE without γᵗ, with entropy": (pg.AverageValue(0.8, entropy=0.4), {"discount_steps": False}),
    "REINFORCE in the long run": (REWARD, {"baseline": V, "trace_decay": 0.6, "center": 0.2}),
    "REINFORCE within a limit": (LIMITED[False], {"baseline": V}),
    "one step": (VALUE, {"critic": V, "trace_decay": 0}),
    "GAE": (VALUE, {"critic": V, "trace_decay": 0.6}),
    "GAE without γᵗ": (VALUE, {"critic": V, "trace_decay": 0.6, "discount_steps": False}),
    "GAE in the long run": (REWARD, {"critic": V, "trace_decay": 0.6, "center": 0.2}),
    "GAE within a limit": (LIMITED[False], {"critic": V, "trace_decay": 0.6}),
    "GAE with a timed policy": (LIMITED[True], {"critic": V, "trace_decay": 0.6}),
    "off-policy": (pg.AverageValue(0.8, entropy=0.4), {"critic": V, "trace_decay": 0.6, "behavior": MU}),
    "off-policy in the long run": (REWARD, {"critic": V, "trace_decay": 0.6, "behavior": MU, "center": 0.2}),
    "action values": (VALUE, {"action_critic": Q}),
    "action values, off-policy": (REWARD, {"action_critic": Q, "behavior": MU}),
}


def functions(options):
    with_critic = "critic" in options or "action_critic" in options
    return (pg.actor_critic, pg.actor_critic_moments) if with_critic else (pg.reinforce, pg.reinforce_moments)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("row", ROWS)
def test_moments_match_enumeration(row, linear):
    (metric, options), mdp = ROWS[row], random_mdp(1, 2, 2, 2, 0.3)
    timed = getattr(metric, "timed", False)
    policy = pg.SoftmaxPolicy.from_logits(random_logits(mdp, batch=(3,) * timed))
    if linear and not timed:
        policy = pg.LinearSoftmaxPolicy(torch.randn(2, 2, 3))
        policy.weights.data.normal_()
    horizon = getattr(metric, "time_limit", 4)
    moments = functions(options)[1](mdp, policy, metric, horizon=horizon, **options)
    mean, variance = enumerated(mdp, policy, metric, horizon, **options)
    assert moments.mean.shape == next(policy.parameters()).shape
    close(moments.mean.ravel(), mean)
    close(moments.total_variance, variance)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.slow
def test_sampled_means_and_variances_lie_within_five_standard_errors(row):
    (metric, options), mdp = ROWS[row], random_mdp(1, 2, 2, 2, 0.3)
    (estimator, exactly), logits = functions(options), random_logits(mdp, batch=(3,) * getattr(metric, "timed", False))
    moments = exactly(mdp, logits.softmax(-1), metric, horizon=5, **options)

    def sample(count, episodes):
        return gradient(
            lambda pi: estimator(mdp, pi, metric, episodes=episodes, horizon=5, **options),
            logits.expand(count, *logits.shape),
        )

    means = sample(200, 200)
    assert ((means.mean(0) - moments.mean).abs() <= 5 * means.std(0) / math.sqrt(200) + 1e-12).all()
    squares = (sample(1500, 1) - moments.mean).square().flatten(1).sum(1)
    close(squares.mean(), moments.total_variance, 5 * float(squares.std()) / math.sqrt(1500))


@pytest.mark.parametrize("row", ["REINFORCE", "GAE", "off-policy", "action values"])
def test_no_horizon_is_the_limit_of_long_ones(row):
    (metric, options), mdp = ROWS[row], random_mdp(1, 2, 2, 2, 0.3)
    policy = pg.MLPPolicy(torch.randn(2, 3), 2, hidden=2)
    policy.outer.data.normal_()
    endless, long = (functions(options)[1](mdp, policy, metric, horizon=steps, **options) for steps in (math.inf, 400))
    close(endless.mean, long.mean)
    close(endless.total_variance, long.total_variance)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.floats(0, 1))
def test_the_true_values_as_critic_leave_no_bias(seed, trace):
    mdp, metric = random_mdp(seed, 5, 3, 8, 0.1), pg.AverageValue(0.9)
    pi = (logits := random_logits(mdp, seed)).softmax(-1)
    for critic in ({"critic": pg.state_values(mdp, pi, 0.9)}, {"action_critic": pg.action_values(mdp, pi, 0.9)}):
        mean = pg.actor_critic_moments(mdp, pi, metric, trace_decay=trace, horizon=math.inf, **critic).mean
        close(mean, gradient(partial(metric, mdp), logits))
    options = {"critic": pg.differential_values(mdp, pi), "trace_decay": min(trace, 0.99), "horizon": math.inf}
    close(pg.actor_critic_moments(mdp, pi, REWARD, **options).mean, gradient(partial(REWARD, mdp), logits))


@pytest.mark.parametrize(
    ("trace", "mean", "variance"),
    [(0, -1.0321241328, 11.5807211885), (0.5, -0.6318017599, 17.1611547882), (1, -0.1169102437, 31.0663914706)],
)
def test_gae_with_a_cut(trace, mean, variance):
    case, options = (puterman(0), pg.SoftmaxPolicy(2, 2), pg.AverageValue(0.9)), {"critic": V, "trace_decay": trace}
    moments, by_paths = pg.actor_critic_moments(*case, horizon=6, **options), enumerated(*case, 6, **options)
    close([[moments.mean[0, 0], moments.total_variance], [by_paths[0][0], by_paths[1]]], [mean, variance], 1e-10)


@pytest.mark.parametrize("trace", [0, 0.5, 1])
def test_td_on_bertsekass_chain(trace):
    """State k has the feature k, and only the last step pays. Its trace is z_k = Σ_j λ^(j−k) j over j ≥ k."""
    n, k = 50, np.arange(1, 51)
    mdp = from_rows([(s, 0, 1, max(s - 1, 0), s == 0, s == 0) for s in range(n)], np.eye(n)[-1])
    traces = np.array([sum(trace ** (j - own) * j for j in range(own, n + 1)) for own in k])
    expected = {0: 2 / (n * (n + 1)), 0.5: 0.0015710919, 1: 3 / (2 * n + 1)}[trace]
    close(
        [*pg.td_fixed_point(mdp, uniform(mdp), 1, k[:, None], trace_decay=trace), traces[0] / traces.sum()],
        expected,
        1e-10,
    )


def test_td_with_a_table_learns_the_true_values_on_or_off_policy(lake):
    pi = random_logits(lake, scale=3).softmax(-1)
    for behavior in (None, uniform(lake)):
        weights = pg.td_fixed_point(lake, pi, 0.9, np.eye(16), trace_decay=0.3, behavior=behavior)
        close(weights, pg.state_values(lake, pi, 0.9))


def test_a_fixed_point_that_repels_is_warned_of():
    """Features 1 and 2, and a policy that always goes to the second, which the behaviour seldom does."""
    mdp = from_rows([(s, a, 1, a, 1, 0) for s in (0, 1) for a in (0, 1)], [1, 0])
    with pytest.warns(UserWarning, match="diverges"):
        pg.td_fixed_point(mdp, [[0, 1]] * 2, 0.99, [[1], [2]], behavior=[[0.9, 0.1]] * 2)


def test_a_known_bias_passes_against_its_own_mean_only():
    mdp, options = puterman(0), {"critic": V, "trace_decay": 0.5, "horizon": 6}
    case, estimator = (mdp, uniform(mdp), VALUE), partial(pg.actor_critic, episodes=50, **options)
    assert pg.check_estimator(estimator, *case, samples=200).biased
    assert not pg.check_estimator(
        estimator, *case, samples=200, expected=pg.actor_critic_moments(*case, **options).mean
    ).biased


@pytest.mark.parametrize("metric", [VALUE, REWARD, pg.FiniteHorizon(4, final_values=[1, 2])])
def test_the_size_of_a_pack_changes_no_estimate(metric, monkeypatch):
    mdp = random_mdp(1, 2, 2, 2, 0.3)

    def estimate():
        pi, generator = uniform(mdp).requires_grad_(), torch.Generator().manual_seed(0)
        value = pg.actor_critic(mdp, pi, metric, critic=V, behavior=MU, episodes=50, horizon=4, generator=generator)
        return value, *torch.autograd.grad(value, pi)

    whole = estimate()
    monkeypatch.setattr("pgtorch.sampling.streams._PACK_STEPS", 7)
    for by_packs, at_once in zip(estimate(), whole, strict=True):
        close(by_packs, at_once)


@pytest.mark.parametrize("behavior", [None, MU])
@pytest.mark.parametrize("metric", [VALUE, pg.FiniteHorizon(3, 0.9, final_values=[4, -6])])
def test_the_sampled_value_is_that_of_the_objective_whatever_the_critic(metric, behavior):
    mdp = random_mdp(1, 2, 2, 2, 0.3)
    pi = uniform(mdp).expand(50, 2, 2)
    values = pg.actor_critic(mdp, pi, metric, critic=[30, -20], behavior=behavior, episodes=400)
    close(values.mean(), metric(mdp, pi[0]), 5 * float(values.std()) / math.sqrt(50))


def test_it_needs_no_solver(monkeypatch):
    monkeypatch.setattr("pgtorch.solver.ordering.memory_limit", lambda: 0)
    mdp = from_rows([(0, 0, 1, 0, 3, True)], [1])
    close(pg.actor_critic(mdp, uniform(mdp), VALUE, critic=[7], episodes=2), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critic": [1, 2, 3]}, r"critic must have shape \[2\]"),
        ({"critic": [1]}, r"critic must have shape \[2\]"),
        ({"critic": [1, math.nan]}, "critic must be finite"),
        ({}, "either critic"),
        ({"action_critic": V}, r"action_critic must have shape \[2, 2\]"),
        ({"critic": V, "trace_decay": 1.5}, "trace_decay"),
        ({"critic": V, "behavior": [[1, 0], [0.5, 0.5]]}, "never takes action 1 in state 0"),
        ({"critic": V, "behavior": [[1, 1], [0.5, 0.5]]}, "behavior sums to 2"),
    ],
)
def test_bad_input_is_named(options, message):
    mdp = puterman(0)
    for function in (partial(pg.actor_critic, episodes=1), pg.actor_critic_moments):
        with pytest.raises(pg.InputError, match=message):
            function(mdp, uniform(mdp), VALUE, **options)


def test_ratios_that_multiply_without_end_have_no_variance():
    mdp, options = puterman(0), {"critic": V, "trace_decay": 1, "behavior": [[0.9, 0.1]] * 2, "horizon": math.inf}
    with pytest.raises(pg.InputError, match="infinite"):
        _ = pg.actor_critic_moments(mdp, uniform(mdp), VALUE, **options).total_variance


def ring(n):
    """A walk round n states with uneven rewards, its only policy, and its P and r."""
    moves = 0.7 * np.roll(np.eye(n), 1, 1) + 0.3 * np.roll(np.eye(n), -1, 1)
    rewards = np.random.default_rng(0).random(n)
    return *markov_chain(moves, rewards), moves, rewards


@pytest.mark.parametrize(("degree", "tolerance"), [(10, 1e-7), (15, 1e-3)])
def test_td_gives_one_critic_for_every_basis_of_the_same_features(degree, tolerance):
    mdp, pi, moves, rewards = ring(30)
    x = np.linspace(0, 1, 30)
    basis, powers = np.polynomial.chebyshev.chebvander(2 * x - 1, degree), np.vander(x, degree + 1)
    expected = basis @ np.linalg.solve(basis.T @ (basis - 0.9 * moves @ basis), basis.T @ rewards)
    close(powers @ pg.td_fixed_point(mdp, pi, 0.9, powers).numpy(), expected, tolerance)


def test_td_shares_weight_among_redundant_features_and_refuses_what_it_cannot_resolve():
    mdp, pi, _, rewards = ring(30)
    close(pg.td_fixed_point(mdp, pi, 0.9, [[1, 2, 0]] * 30), 10 * rewards.mean() * np.array([0.2, 0.4, 0]))
    close(pg.td_fixed_point(mdp, pi, 0.9, [[0]] * 30), 0)
    with pytest.raises(pg.InputError, match="nearly dependent"):
        pg.td_fixed_point(mdp, pi, 0.9, np.vander(np.linspace(0, 1, 30), 26))


def test_moments_of_a_policy_that_requires_grad_are_formatted_as_numbers():
    pi = tensor([[0.5, 0.5]] * 2).requires_grad_()
    moments = pg.reinforce_moments(pg.make_mdp("pgtorch/Kakade-v0"), pi, pg.AverageValue(0))
    assert f"{moments.total_variance:.3f}" == "0.469"

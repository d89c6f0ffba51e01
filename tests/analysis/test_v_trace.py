"""Capped importance ratios. `by_listing` and `by_iteration` are the definitions, with no code of the package's."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch

import pgtorch as pg

from support import close, from_rows, gradient, random_logits, random_mdp, run, tensor, uniform

SWITCH = from_rows(
    [(0, 0, 1, 0, 1, False), (0, 1, 1, 1, 0, False), (1, 0, 1, 1, 2, False), (1, 1, 1, 0, 0, False)], [1, 0]
)
PI, VALUE, CRITIC = tensor([[0.3, 0.7], [0.8, 0.2]]), pg.AverageValue(0.9), tensor([4, 6])
CAPS = [0.6, 1, 1.4]


def by_listing(mdp, pi, mu, cap, values, gamma, decay, horizon):
    """The mean and total variance over every episode, by the trace z ← ρ (γλ z + γᵗ ψ) and ĝ ← ĝ + z δ."""
    table, pi, mu, values = mdp.table, pi.numpy(), mu.numpy(), values.numpy()
    todo, ends = [(p, s, 0, 0.0, 0.0) for s, p in enumerate(table.initial) if p], []
    while todo:
        chance, s, t, z, estimate = todo.pop()
        for o in np.flatnonzero((mdp.state == s) & (mu.ravel()[mdp.pair] > 0)):
            a, after, is_over = mdp.pair[o] % mdp.n_actions, table.next_state[o], table.terminated[o]
            score = np.zeros_like(pi)
            score[s] = np.eye(mdp.n_actions)[a] - pi[s]
            trace = min(pi[s, a] / mu[s, a], cap or math.inf) * (gamma * decay * z + gamma**t * score)
            total = estimate + trace * (table.reward[o] + (0 if is_over else gamma * values[after]) - values[s])
            p = chance * mu[s, a] * table.probability[o]
            if is_over or t + 1 == horizon:
                ends.append((p, total))
            else:
                todo.append((p, after, t + 1, trace, total))
    chances, estimates = map(np.array, zip(*ends, strict=True))
    mean = np.tensordot(chances, estimates, 1)
    return mean, chances @ np.square(estimates - mean).sum((1, 2))


def by_iteration(mdp, nu, gamma, decay, features, shares):
    """Expected TD(λ) until it stands still, where ν is μ times the capped ratios."""
    table, weights = mdp.table, np.zeros(features.shape[1])
    chance, goes_on = nu.numpy().ravel()[mdp.pair] * table.probability, gamma * ~table.terminated
    fit = np.linalg.solve(features.T @ (shares[:, None] * features), features.T * shares)
    moves = np.zeros((mdp.n_states,) * 2)
    np.add.at(moves, (mdp.state, table.next_state), chance * goes_on * decay)
    traced = fit @ np.linalg.inv(np.eye(mdp.n_states) - moves)
    for _ in range(3000):
        values = features @ weights
        errors = table.reward + goes_on * values[table.next_state] - values[mdp.state]
        weights = weights + traced @ np.bincount(mdp.state, chance * errors)
    return weights


def world(seed):
    """The last behaviour of each three leaves an action out."""
    mdp = random_mdp(seed, 3, 2, 2, 0.25)
    pi, mu = (random_logits(mdp, seed + k).softmax(-1) for k in (0, 100))
    if seed % 3 == 2:
        mu[0] = tensor([1, 0])
    return mdp, pi, mu, 2 * random_logits(mdp, seed + 200)[:, 0]


@pytest.mark.parametrize(
    ("cap", "stay", "variance"),
    [(None, [-0.1602888, 0.486144], 3.3081497456), (1, [0.0711474, 0.399906], 1.2775330718)],
)
def test_the_cap_lowers_the_variance_and_turns_a_sign(cap, stay, variance):
    options = {"critic": CRITIC, "trace_decay": 1, "horizon": 3, "behavior": "uniform", "max_ratio": cap}
    moments = pg.actor_critic_moments(SWITCH, PI, VALUE, **options)
    for found in (
        (moments.mean, moments.total_variance),
        by_listing(SWITCH, PI, uniform(SWITCH), cap, CRITIC, 0.9, 1, 3),
    ):
        close(found[0][:, 0], stay, 1e-10)
        close(found[1], variance, 1e-10)


@pytest.mark.parametrize(("cap", "values"), [(None, [12, 13.4285714286]), (1, [10.1941747573, 11.3398058252])])
@pytest.mark.parametrize("decay", [0, 0.7, 1])
def test_a_table_settles_at_the_values_of_the_capped_policy(cap, values, decay):
    nu = PI.clamp(max=(cap or math.inf) / 2)
    close(
        pg.td_fixed_point(SWITCH, PI, 0.9, np.eye(2), trace_decay=decay, behavior="uniform", max_ratio=cap),
        values,
        1e-10,
    )
    close(by_iteration(SWITCH, nu, 0.9, decay, np.eye(2), np.ones(2)), values, 1e-10)
    close(pg.state_values(SWITCH, nu / nu.sum(-1, True), 0.9), values, 1e-10)


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_moments_match_the_listing_and_the_samples(seed, cap):
    mdp, pi, mu, critic = world(seed)
    behavior, mu = (None, pi) if seed == 0 else (mu, mu)
    options = {"critic": critic, "trace_decay": 0.7, "horizon": 4, "behavior": behavior, "max_ratio": cap}
    moments = pg.actor_critic_moments(mdp, pi, VALUE, **options)
    mean, variance = by_listing(mdp, pi, mu, cap, critic, 0.9, 0.7, 4)
    close(moments.mean, mean)
    close(moments.total_variance, variance)
    sample = partial(
        pg.actor_critic, mdp, metric=VALUE, episodes=100, generator=torch.Generator().manual_seed(0), **options
    )
    draws = gradient(sample, pi.log().expand(200, -1, -1))
    squares = 100 * (draws - moments.mean).square().sum((1, 2))
    assert (draws.mean(0) - moments.mean).norm() <= 5 * math.sqrt(variance / 20_000)
    assert abs(squares.mean() - variance) <= 5 * squares.std() / math.sqrt(200)


@pytest.mark.parametrize(
    "metric", [pg.AverageReward(entropy=0.3), pg.FiniteHorizon(4, 0.8, final_values=[1, 2, 3], timed=True)]
)
@pytest.mark.parametrize("critic", ["table", "action"])
def test_the_agents_moments_are_those_of_its_samples(metric, critic):
    mdp, pi, _, _ = world(2)
    pi = pi.expand(*[4] * getattr(metric, "timed", False), -1, -1)
    agent = pg.ActorCritic(1000, 4, critic=critic, critic_lr=0, behavior=pg.Behavior(temperature=3), max_ratio=0.9)
    agent(mdp, pi, metric)
    agent.members[0].critic.values.normal_()
    moments = agent.moments(mdp, pi, metric)
    draws = torch.stack([gradient(lambda pi: agent(mdp, pi, metric), pi.log()) for _ in range(60)])
    assert (draws.mean(0) - moments.mean).norm() <= 5 * (moments.total_variance / 60).sqrt() < moments.mean.norm() / 4


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("gamma", [0.7, 1])
def test_no_horizon_is_the_limit_of_long_ones(gamma, cap):
    mdp, pi, mu, critic = world(5)
    options = {"critic": critic, "trace_decay": 1, "behavior": mu, "max_ratio": cap}
    endless, long = (
        pg.actor_critic_moments(mdp, pi, pg.AverageValue(gamma), horizon=h, **options) for h in (math.inf, 2000)
    )
    close(endless.mean, long.mean, 1e-10)
    close(endless.total_variance, long.total_variance, 1e-9)
    options["trace_decay"] = 0.5
    close(
        *(pg.actor_critic_moments(mdp, pi, pg.AverageReward(), horizon=h, **options).mean for h in (math.inf, 10**6)),
        1e-4,
    )


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize(("gamma", "decay"), [(0.8, 0.6), (1, 1)])
@pytest.mark.slow
def test_a_linear_critic_settles_where_expected_td_does(gamma, decay, cap):
    (mdp, pi, mu, _), features = world(5), np.array([[1, 0.5], [1, -1], [1, 2]])
    found = partial(
        pg.td_fixed_point, mdp, gamma=gamma, features=features, trace_decay=decay, behavior=mu, max_ratio=cap
    )
    shares = pg.stationary_distribution(mdp, mu).numpy()
    close(found(pi), by_iteration(mdp, pi.minimum(cap * mu), gamma, decay, features, shares), 1e-10)
    assert torch.autograd.gradcheck(lambda logits: found(logits.softmax(-1)), pi.log().requires_grad_())


def test_a_learned_table_settles_at_the_fixed_point():
    agent, values = pg.ActorCritic(100, 50, 0.8, behavior="uniform", max_ratio=1), []
    for _ in range(300):
        agent(SWITCH, PI, VALUE)
        values.append(agent.members[0].critic.values.clone())
    means = torch.stack(values[100:]).view(10, 20, 2).mean(1)
    fixed = pg.td_fixed_point(SWITCH, PI, 0.9, np.eye(2), trace_decay=0.8, behavior="uniform", max_ratio=1)
    assert (means.mean(0) - fixed).norm() <= 5 * means.std(0).norm() / math.sqrt(10) < 0.5


def test_the_sampled_value_is_the_policys_whatever_the_cap():
    options = {"critic": CRITIC, "episodes": 200, "horizon": 3, "behavior": "uniform", "max_ratio": 1}
    values = pg.actor_critic(SWITCH, PI.expand(100, 2, 2), VALUE, **options)
    assert abs(values.mean() - pg.FiniteHorizon(3, 0.9, timed=False)(SWITCH, PI)) <= 5 * values.std() / 10


def records_of(estimator, updates=12, policy=None, generator=None, **options):
    policy, generator = policy or pg.SoftmaxPolicy.from_logits(PI.log()), generator or torch.Generator().manual_seed(0)
    options |= {"estimator": estimator, "update": torch.optim.SGD(policy.parameters(), 0.05), "generator": generator}
    return list(pg.ascend(SWITCH, policy, VALUE, updates=updates, **options))


@pytest.mark.parametrize("rollout", [None, 3])
def test_a_stale_behavior_replays_resumes_and_is_logged(rollout):
    make = lambda: pg.ActorCritic(4, 6, rollout=rollout, behavior=pg.Behavior(5), max_ratio=1)  # noqa: E731
    replayed, eager = records_of(make(), compile=True), records_of(make(), compile=False)
    for record, other in zip(replayed, eager, strict=True):
        mu = eager[record.update // 5 * 5].pi
        close(record.pi, other.pi)
        close(
            record.logged["behavior_kl"](), (mu * (mu / other.pi).log()).sum(-1)[other.estimate.samples.states].mean()
        )
    first, second, shared = make(), make(), (pg.SoftmaxPolicy.from_logits(PI.log()), torch.Generator().manual_seed(0))
    records_of(first, 7, *shared, compile=True)
    pg.td_fixed_point(SWITCH, PI, 0.9, np.eye(2), behavior=first.behavior)  # neither of these may move it on
    if rollout is None:
        first.moments(SWITCH, PI, VALUE)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert records_of(second, 5, *shared, compile=True)[-1].pi.equal(replayed[-1].pi)


def test_a_cap_below_one_counts_in_one_step_actor_critic():
    close(
        *(records_of(pg.ActorCritic(1, rollout=1, max_ratio=0.5), every=4, compile=own)[-1].pi for own in (None, False))
    )


def test_expected_updates_move_the_behavior_on():
    records = records_of(pg.expected(pg.ActorCritic(4, 3, 1, critic_lr=0, behavior=pg.Behavior(3), max_ratio=1)), 5)
    for record in records:
        mu = records[record.update // 3 * 3].pi
        close(record.gradient, by_listing(SWITCH, record.pi, mu, 1, torch.zeros(2), 0.9, 1, 3)[0])
        visits = sum(pg.policy_transitions(SWITCH, mu).matrix_power(t)[0] for t in range(3))
        close(record.logged["behavior_kl"](), visits @ (mu * (mu / record.pi).log()).sum(-1) / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_ratio": 0}, "max_ratio must be above 0"),
        *(({"max_ratio": bad}, "max_ratio must be a finite number") for bad in (-1, math.nan, "1", True)),
        ({"behavior": pg.Behavior(top_k=1)}, "never takes action 0 in state 0.*max_ratio"),
        ({"behavior": [[0.5, 0.5]]}, "behavior must have the shape of pi"),
        ({"behavior": pg.Behavior}, "Call it first"),
    ],
)
def test_bad_input_is_refused(options, message):
    for call in (
        lambda: pg.actor_critic(SWITCH, PI, VALUE, critic=CRITIC, episodes=1, **options),
        lambda: pg.actor_critic_moments(SWITCH, PI, VALUE, critic=CRITIC, **options),
        lambda: pg.td_fixed_point(SWITCH, PI, 0.9, np.eye(2), **options),
        lambda: pg.ActorCritic(**options)(SWITCH, PI, VALUE),
    ):
        with pytest.raises(pg.InputError, match=message):
            call()


def test_with_no_discount_the_policy_must_terminate():
    with pytest.raises(pg.InputError, match="terminat"):
        pg.td_fixed_point(SWITCH, PI, 1, np.eye(2), trace_decay=1, behavior="uniform", max_ratio=1)


def test_the_command_takes_a_cap():
    for cap in (1, 9):
        words = f"--gradient actor-critic --gradient-kwargs behavior=uniform max_ratio={cap} --updates 3 --out {cap}"
        assert run("train", *words.split(), "--record", "minimal") == 0
    low, high = (pg.load_run(cap).history["behavior_kl"][-1] for cap in "19")
    assert 0 < low != high

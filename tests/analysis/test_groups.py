"""GRPO's exact moments, and the listing of any estimator's. The figures for Think come from a separate enumeration."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch.analysis.door import listed_moments

from support import close, from_rows, gradient, random_logits, random_mdp, tensor, think, uniform

TOTAL = pg.AverageValue(1)
RLOO = {"baseline": "leave-one-out", "standardize": False}


def grpo(size, **options):
    return pg.GRPO(size, **{"groups": 1, "eps": 0, "divide": None} | options)


def both(estimator, *arguments):
    return pg.estimator_moments(estimator, *arguments), listed_moments(estimator, *arguments)


@pytest.mark.parametrize(
    ("p", "size", "options", "factor"),
    [
        (0.3, 5, {"standardize": False}, 0.8),
        (0.3, 1, {"standardize": False}, 0),
        (0.3, 5, RLOO, 1),
        (1e-40, 5, RLOO, 1),
        (0.3, 2, {}, 0.5**0.5),
        (0.5, 4, {}, 1.3995190528),
        (0.1, 8, {}, 2.1773537340),
        (0.1, 8, {"eps": 1e-4}, 2.1768001651),
    ],
)
@pytest.mark.slow
def test_with_rewards_of_zero_or_one_each_rule_scales_the_gradient(p, size, options, factor):
    arms = from_rows([(0, 0, 1, 0, 1, True), (0, 1, 1, 0, 0, True)], [1])
    for moments in both(grpo(size, **options), arms, tensor([[p, 1 - p]]), TOTAL):
        close(moments.mean[0, 0] / (p * (1 - p)), factor, 1e-10)


@pytest.mark.parametrize(
    ("options", "mean", "variance"),
    [
        (RLOO, [-0.16, 0.1, 0.12], 0.0550666667),
        ({"standardize": False}, [-0.12, 0.075, 0.09], 0.030975),
        ({}, [-0.2245661265, 0.1403538291, 0.1684245949], 0.1062194581),
        ({"divide": "episode"}, [-0.1964953607, 0.1052653718, 0.0842122974], 0.0615188168),
        ({"divide": "batch"}, [-0.1599289479, 0.0950131022, 0.1056763720], 0.0525517523),
    ],
)
@pytest.mark.slow
def test_think(options, mean, variance):
    for moments in both(grpo(4, **options), *think(), TOTAL):
        close(moments.mean.ravel()[[1, 2, 3]], mean, 1e-10)
        close(moments.total_variance, variance, 1e-10)


@pytest.mark.parametrize("door", [pg.estimator_moments, pytest.param(listed_moments, marks=pytest.mark.slow)])
def test_three_worlds_where_the_sign_is_wrong(door):
    gamble = from_rows([(0, 0, 0.2, 0, 10, True), (0, 0, 0.8, 0, 0, True), (0, 1, 1, 0, 1, True)], [1])
    slow = [(0, 0, 0.6, 1, 0, False), (0, 0, 0.4, 0, 0, True), (0, 1, 0.5, 0, 1, True), (0, 1, 0.5, 0, 0, True)]
    slow += [(s, a, 1, 2, s == 2, s == 2) for s in (1, 2) for a in (0, 1)]
    chances = enumerate([(0.6, 0.4), (0.01, 0.19)])
    prompts = [(s, a, (1 - p, p)[r], s, r, True) for s, own in chances for a, p in enumerate(own) for r in (0, 1)]
    shared = pg.LinearSoftmaxPolicy(tensor([[[1], [0]]] * 2))
    slow, prompts = from_rows(slow, [1, 0, 0]), from_rows(prompts, [0.5, 0.5])
    for estimator, mdp, pi, truth, mean in [
        (grpo(8), gamble, uniform(gamble), 0.25, -0.1043227385),
        (grpo(4, standardize=False, divide="episode"), slow, uniform(slow), 0.025, -0.015),
        (grpo(8), prompts, shared, 0.0025, -0.0055952791),
    ]:
        close(grpo(2, **RLOO).moments(mdp, pi, TOTAL).mean.ravel()[0], truth)
        close(door(estimator, mdp, pi, TOTAL).mean.ravel()[0], mean, 1e-10)


@pytest.mark.parametrize(("term", "slope"), [("reward", 0.1301344843), ("k2", 0.1251006059), ("k3", 1 / 6)])
def test_only_the_kl_in_the_reward_gives_its_true_gradient(term, slope):
    for moments in both(grpo(2, kl_term=term, **RLOO), *think(), pg.AverageValue(1, kl=1)):
        close(0.1 - moments.mean[0, 2], slope, 1e-10)


def episodes_from(mdp, pi, state, steps):
    """Each is its chance, and a list of (state, action, reward, the next state or None)."""
    for s, a, p, following, reward, ends in zip(*(column.tolist() for column in mdp.outcomes[:6]), strict=True):
        if s == state:
            step = s, a, reward, None if ends else following
            for chance, rest in [(1, [])] if ends or steps == 1 else episodes_from(mdp, pi, following, steps - 1):
                yield pi[s, a] * p * chance, [step, *rest]


def by_listing(rule, mdp, pi, metric):
    """Straight from the definition, over every batch in every order."""
    gamma, size, log_ratio = metric.gamma, rule.group_size, np.log(pi / metric.reference)
    slope = {"reward": 0 * pi, "k2": log_ratio, "k3": 1 - np.exp(-log_ratio)}[rule.kl_term]
    bonus = -metric.entropy * np.log(pi) - metric.kl * log_ratio * (rule.kl_term == "reward")

    def summary(steps):
        scores = np.zeros((len(steps), *pi.shape))
        for t, (s, a, *_) in enumerate(steps):
            scores[t, s] = np.eye(pi.shape[1])[a] - pi[s]
        total = sum(gamma**t * (r + bonus[s, a]) for t, (s, a, r, _) in enumerate(steps))
        total += 0 if steps[-1][3] is None else gamma ** len(steps) * metric.final_values[steps[-1][3]]
        pull = sum(-metric.kl * gamma**t * slope[s, a] * scores[t] for t, (s, a, *_) in enumerate(steps))
        return total, len(steps), scores.sum(0), pull

    groups = []
    for first, share in enumerate(mdp.initial.tolist()):
        own = [(chance, summary(steps)) for chance, steps in episodes_from(mdp, pi, first, metric.time_limit)]
        for group in itertools.product(own, repeat=size) if share else ():
            returns, lengths, scores, pulls = map(np.array, zip(*(each for _, each in group), strict=True))
            baseline = returns.mean() if rule.baseline == "mean" else (returns.sum() - returns) / (size - 1)
            advantages = returns - baseline
            if rule.standardize:
                advantages = advantages / (returns.std(ddof=1) + rule.eps) if np.ptp(returns) > 1e-12 else 0 * returns
            terms = advantages[:, None, None] * scores + pulls
            terms = terms / lengths[:, None, None] if rule.divide == "episode" else terms
            count = lengths.sum() if rule.divide == "batch" else size
            groups.append((share * math.prod(chance for chance, _ in group), terms.sum(0), count))
    mean = square = 0
    for batch in itertools.product(groups, repeat=rule.groups):
        chances, terms, counts = zip(*batch, strict=True)
        estimate = sum(terms) / sum(counts)
        mean, square = mean + math.prod(chances) * estimate, square + math.prod(chances) * (estimate**2).sum()
    return mean, square - (mean**2).sum()


def tiny_case(seed):
    """Two states, both of them prompts, with five episodes between them."""
    draw = np.random.default_rng(seed)
    a, b, c, d = draw.choice([0, 0.1, 0.2, 1], 4)
    rows = [(0, 0, 1, 1, a, False), (0, 1, 1, 0, b, True), (1, 0, 1, 1, c, True), (1, 1, 1, 0, d, seed % 2)]
    mdp = from_rows(rows, draw.dirichlet([3, 3]))
    pi, reference = draw.dirichlet([2, 2], (2, 2))
    weights = {"entropy": draw.choice([0, 0.2]), "kl": draw.choice([0, 0.5, 0.5])}
    metric = pg.FiniteHorizon(
        2, draw.choice([1, 0.7]), final_values=draw.normal(size=2), reference=reference, **weights
    )
    return mdp, pi, metric


OPTIONS = itertools.product(
    ("mean", "leave-one-out"), (True, False), ("episode", "batch", None), ("reward", "k2", "k3")
)


@pytest.mark.parametrize(
    ("seed", "options"),
    [pytest.param(k, own, marks=[pytest.mark.slow] if k % 5 else []) for k, own in enumerate(OPTIONS)],
)
@pytest.mark.slow
def test_the_moments_agree_with_two_listings_and_with_samples(seed, options):
    mdp, pi, metric = tiny_case(seed)
    baseline, standardize, divide, term = options
    size, groups = (4, 1) if seed % 4 < 2 else (2, 2)
    rule = pg.GRPO(size, groups, baseline, standardize, (0, 0.01)[seed % 5 > 2], divide, term)
    mean, variance = by_listing(rule, mdp, pi, metric)
    for moments in both(rule, mdp, pi, metric):
        close(moments.mean, mean)
        close(moments.total_variance, variance)
    sampled = gradient(lambda pi: rule(mdp, pi, metric).sum(), tensor(pi).log().repeat(2000, 1, 1))
    assert ((sampled.mean(0) - tensor(mean)).abs() <= 5 * sampled.std(0) / 2000**0.5 + 1e-12).all()


def test_three_groups_that_share_one_divisor():
    mdp, pi, metric = tiny_case(1)
    rule = pg.GRPO(2, 3, divide="batch", kl_term="k3")
    moments = rule.moments(mdp, pi, metric)
    for found, expected in zip((moments.mean, moments.total_variance), by_listing(rule, mdp, pi, metric), strict=True):
        close(found, expected)


def test_the_moments_of_a_module_in_a_continuing_task():
    mdp = random_mdp(0, 2, ending=0.5).continuing()
    policy = pg.MLPPolicy(torch.randn(2, 2), 2, hidden=2)
    policy.outer.data.normal_()
    ours, listed = both(pg.GRPO(2, 1, kl_term="k2"), mdp, policy, pg.FiniteHorizon(1, kl=0.3))
    close(ours.mean, listed.mean)
    close(ours.total_variance, listed.total_variance)


def test_on_frozen_lake_rloo_is_unbiased_and_grpo_is_scaled_by_the_binomial_formula(lake):
    logits, metric = random_logits(lake), pg.FiniteHorizon(100)
    pi, truth = logits.softmax(-1), gradient(lambda pi: metric(lake, pi), logits)
    p = float(metric(lake, pi))
    terms = (math.comb(8, k) * p**k * (1 - p) ** (8 - k) * (56 * k * (8 - k)) ** 0.5 / 64 for k in range(9))
    close(grpo(8, **RLOO).moments(lake, pi, metric).mean, truth, 1e-15)
    close(grpo(8).moments(lake, pi, metric).mean, sum(terms) / (p * (1 - p)) * truth, 1e-15)


@pytest.mark.parametrize("divide", [None, "episode", "batch"])
def test_returns_that_differ_only_by_rounding_have_no_advantage(divide):
    rows = [(0, 0, 1, 1, 0.1, False), (0, 1, 1, 0, 0.3, True), (1, 0, 1, 1, 0.2, True), (1, 1, 1, 1, 0.2, True)]
    mdp = from_rows(rows, [1, 0])
    for moments in both(grpo(3, divide=divide), mdp, uniform(mdp), TOTAL):
        assert moments.total_variance == 0 and not moments.mean.any()


def at_once_or_in_steps(whole, parts):
    """Action 0 earns the `parts` one by one, and action 1 earns the `whole`."""
    rows = [(s, a, 1, (s + 1) % len(parts), r, s == len(parts) - 1) for s, r in enumerate(parts) for a in (0, 1)]
    rows[1] = 0, 1, 1, 0, whole, True
    return from_rows(rows, np.eye(len(parts))[0])


def test_a_return_is_one_number_at_all_its_lengths():
    mdp = at_once_or_in_steps(0.8, [0.7, 0.1])
    found = pg.return_distribution(mdp, uniform(mdp), TOTAL, lengths=True)
    assert found.returns[0] == found.returns[1] and found.lengths.tolist() == [1, 2]


def test_huge_rewards_that_cancel_hide_no_advantage():
    """Half of all pairs differ, and their advantages are ±1/√2."""
    mdp = at_once_or_in_steps(0, [1e15, -1e15, 1])
    for moments in both(grpo(2), mdp, uniform(mdp), TOTAL):
        close(moments.mean[0, 0], 0.5**0.5 / 4)


def test_huge_groups_and_horizons_get_an_answer_or_a_refusal(lake):
    tokens = pg.make_mdp("pgtorch/Tokens-v0")
    for options in ({}, RLOO):
        with pytest.raises(pg.InputError, match="smaller groups"):
            pg.GRPO(100_000, **options).moments(tokens, uniform(tokens), TOTAL)

    def sampled(mdp, horizon):
        estimator, generator = pg.GRPO(horizon=horizon), torch.Generator().manual_seed(0)
        return gradient(lambda pi: estimator(mdp, pi, TOTAL, generator=generator), uniform(mdp).log())

    close(sampled(tokens, 10**6), sampled(tokens, 3), 0)
    with pytest.raises(pg.InputError, match="padded to the horizon of 1,000,000"):
        sampled(lake, 10**6)


def test_nor_do_those_of_the_reference_itself_or_of_large_final_values():
    idle, pi = from_rows([(0, 0, 1, 0, 0, True), (0, 1, 1, 0, 0, True)], [1]), tensor([[0.8, 0.2]])
    fork = from_rows([(s, a, 1, 1 + a, (0.1, 0.3)[a], False) for s in range(3) for a in (0, 1)], [1, 0, 0])
    cases = (
        (idle, pi, pg.FiniteHorizon(1, kl=0.1, reference=pi)),
        (fork, uniform(fork), pg.FiniteHorizon(1, final_values=[0, 1000.2, 1000])),
    )
    assert not any(moments.mean.any() for case in cases for moments in both(grpo(3), *case))


@pytest.mark.parametrize("is_rewound", [True, False])
def test_common_random_numbers_are_refused(is_rewound):
    def twice(mdp, pi, metric, *, generator):
        state = generator.get_state()
        again = lambda: (generator if is_rewound else torch.Generator()).set_state(state)  # noqa: E731
        return own_rloo()(mdp, pi, metric, generator=again()) - own_rloo()(mdp, pi, metric, generator=again())

    with pytest.raises(pg.InputError, match="check_estimator"):
        pg.estimator_moments(twice, *think(), TOTAL)


def own_rloo(bug=None, size=2, groups=1):
    def estimator(mdp, pi, metric, *, generator):
        group = 1 if bug == "mixed prompts" else size
        batch = pg.sample(mdp, pi, episodes=groups * size, horizon=3, group_size=group, generator=generator)
        logs = pi[batch.states, batch.actions].log()
        ratios = logs.detach() + mdp.allowed.sum(-1).double().log()[batch.states]
        penalty = (-ratios).expm1() + ratios if bug == "k3 in the reward" else ratios
        returns = ((batch.rewards - metric.kl * penalty) * batch.mask).sum(-1).view(groups, size)
        advantages = returns - returns.mean(-1, True)
        if bug in ("mixed prompts", "standardised"):
            advantages = advantages / (returns.std(-1, keepdim=True) + 1e-6)
        scores = (logs if bug == "padding" else logs * batch.mask).sum(-1)
        return (advantages.flatten() * scores).mean() * (1 if bug == "divisor" else size / (size - 1))

    return estimator


def test_planted_bugs_are_exposed_exactly():
    mdp, pi = think()

    def mean(bug, metric=TOTAL):
        return pg.estimator_moments(own_rloo(bug), mdp, pi, metric).mean

    truth = gradient(lambda pi: TOTAL(mdp, pi), pi.log())
    close(mean(None), truth)
    close(mean("divisor"), truth / 2)
    # Padding counts ψ(0, right) once for each missing step, and Cov(R, 3 − length) = −0.1.
    close(mean("padding") - truth, [[-0.09, 0.04, 0.05], [0, 0, 0]])
    close(0.1 - mean("k3 in the reward", pg.AverageValue(1, kl=1))[0, 2], -0.0365321824, 1e-10)


def test_groups_that_mix_prompts_are_exposed():
    """Prompt 1 pays 5 more, so across prompts the standardised advantage says nothing of the action."""
    mdp = from_rows([(s, a, 1, s, 5 * s + a, True) for s in (0, 1) for a in (0, 1)], [0.5, 0.5])
    right, mixed = (
        pg.estimator_moments(own_rloo(bug), mdp, uniform(mdp), TOTAL) for bug in ("standardised", "mixed prompts")
    )
    close(right.mean[:, 1], [2**0.5 / 8] * 2, 1e-6)
    close(mixed.mean, right.mean / 2, 1e-6)


@pytest.mark.slow
def test_order_is_ignored_only_where_it_does_not_matter(monkeypatch):
    monkeypatch.setattr("pgtorch.analysis.listing._FEW_BATCHES", 50)
    monkeypatch.setattr("pgtorch.analysis.listing._REORDERED", 0)
    mdp, pi = think()

    def halves(mdp, pi, metric, *, generator):
        batch = pg.sample(mdp, pi, episodes=4, horizon=2)
        returns = batch.rewards.sum(-1)
        return (returns[0] - returns[1:].mean()) * (pi[batch.states[0], batch.actions[0]].log() * batch.mask[0]).sum()

    truth = gradient(lambda pi: TOTAL(mdp, pi), pi.log())
    close(pg.estimator_moments(own_rloo(size=12), mdp, pi, TOTAL).mean, truth)
    close(pg.estimator_moments(halves, mdp, pi, TOTAL).mean, truth)


def test_an_estimator_may_sample_again_until_the_returns_differ():
    arms = from_rows([(0, 0, 1, 0, 1, True), (0, 1, 1, 0, 0, True)], [1])

    def dynamic(mdp, pi, metric, *, generator):
        while (batch := pg.sample(mdp, pi, episodes=2, horizon=1)).rewards.std() == 0:
            pass
        return ((batch.rewards - 0.5) * pi[0, batch.actions].log()).sum()

    close(pg.estimator_moments(dynamic, arms, [[0.3, 0.7]], TOTAL).mean, [[0.5, -0.5]])


HIDDEN = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        np.random.random,
        random.random,
        lambda: HIDDEN.random() < 0.9,
        lambda: HIDDEN.random() < 0.999_999,
        lambda own=random.Random(0): own.random() < 0.999_999,  # noqa: B008
        lambda own=torch.Generator(): torch.rand((), generator=own) < 0.999_999,  # noqa: B008
        lambda: np.random.default_rng().random() < 0.999_999,
        lambda: random.Random().random() < 0.999_999,
    ],
)
@pytest.mark.slow
def test_randomness_of_its_own_is_refused(draw):
    def noisy(*arguments, generator):
        return own_rloo()(*arguments, generator=generator) * draw()

    with pytest.raises(pg.InputError, match="randomness of its own"):
        pg.estimator_moments(noisy, *think(), TOTAL)


@pytest.mark.slow
def test_what_cannot_be_listed_is_refused(lake, grid):
    for call, message in [
        (lambda: listed_moments(pg.Reinforce(2), *think(), TOTAL), "randomness of its own"),
        (lambda: listed_moments(pg.GRPO(8, 3), *think(), TOTAL), "762,355 different.*check_estimator"),
        (lambda: listed_moments(pg.GRPO(), lake, uniform(lake), TOTAL), r"more than 1e\+18 different"),
        (lambda: pg.GRPO().moments(grid, uniform(grid), pg.AverageValue(0.9)), "too many distinct returns"),
        (lambda: pg.GRPO(1), "at least 2, as a standard deviation"),
        (lambda: pg.GRPO(1, **RLOO), "at least 2, as the mean of the other"),
        (lambda: pg.GRPO(divide="token"), "divide must be one of"),
        (lambda: pg.GRPO()(lake, uniform(lake), pg.AverageReward()), "no long run"),
        (lambda: pg.GRPO()(grid, uniform(grid), TOTAL), "cut at the default horizon of 2,000"),
        (lambda: pg.sample(lake, uniform(lake), episodes=5, horizon=2, group_size=2), "multiple of group_size"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            call()


def test_the_episodes_of_a_group_share_their_first_state_and_nothing_else():
    mdp = pg.make_mdp("pgtorch/Tokens-v0")
    batch = pg.sample(mdp, uniform(mdp), episodes=9000, horizon=3, group_size=3)
    firsts, actions = batch.states[:, 0].view(-1, 3), batch.actions[:, 0].view(-1, 3)
    assert (firsts == firsts[:, :1]).all()
    close(firsts[:, 0].bincount()[[0, 7, 14]] / 3000, [1 / 3] * 3, 0.04)
    close((actions[:, 0] == actions[:, 1]).double().mean(), 1 / 3, 0.04)


def test_the_prompts_of_tokens_differ_in_difficulty():
    mdp = pg.make_mdp("pgtorch/Tokens-v0")
    close(pg.state_values(mdp, uniform(mdp), 1)[mdp.initial > 0], [1 / 3, 1 / 9 + 1 / 27, 1 / 27])
    assert pg.optimum(mdp, TOTAL).value == 1 and mdp.state_names[10] == "2 = 1 + 1"


@pytest.mark.slow
def test_a_sampled_check_tells_a_scaled_gradient_from_a_turned_one():
    scaled, turned = (
        pg.check_estimator(grpo(4, groups=64, divide=d), *think(), TOTAL, samples=400) for d in (None, "episode")
    )
    assert turned.turned and not scaled.turned
    assert scaled.biased and scaled.angle < 1 and abs(scaled.scale - 1.4035) < 0.02
    assert abs(turned.angle - 15) < 1.5 and "turned by 1" in str(turned)
    close(turned.mean[0, 2], 0.1052653718, 0.005)


@pytest.mark.parametrize("update", [lambda: None, pg.PPO])
@pytest.mark.parametrize("options", [{}, {"kl_term": "k3", "divide": "batch"}, RLOO | {"divide": None}])
@pytest.mark.kernels
def test_it_replays_as_it_runs_eagerly(update, options):
    mdp, metric = pg.make_mdp("pgtorch/Tokens-v0"), pg.AverageValue(1, entropy=0.01, kl=0.1)
    found = []
    for compile in (None, False):
        policy, generator = pg.SoftmaxPolicy(21, 3), torch.Generator().manual_seed(0)
        parts = {"estimator": pg.GRPO(4, 4, **options), "update": update(), "generator": generator}
        *_, last = pg.ascend(mdp, policy, metric, updates=30, compile=compile, **parts)
        assert last.compiled == (compile is None) and 16 <= last.env_steps <= 48
        found.append(policy())
    close(*found, 1e-7)
    assert metric(mdp, found[0]) > metric(mdp, uniform(mdp)) + 0.1


def test_ppo_starts_along_the_gradient_of_the_samples():
    mdp, pi = think()
    policy = pg.SoftmaxPolicy.from_logits(pi.log())
    parts = {"estimator": pg.GRPO(4, 4), "update": pg.PPO(1e-6, epochs=1, minibatches=1), "compile": False}
    (record,) = pg.ascend(mdp, policy, pg.AverageValue(1, kl=50), updates=1, **parts)
    samples = record.samples
    close(
        gradient(
            lambda pi: (samples.weights * samples.advantages * pi[samples.states, samples.actions].log()).sum(),
            pi.log(),
        ),
        record.gradient,
    )
    assert samples.with_bonus and ((policy.logits - pi.log()).nan_to_num().sign() == record.gradient.sign()).all()


def arms(*pays):
    return from_rows([(0, a, 1, 0, pay, True) for a, pay in enumerate(pays)], [1])


@pytest.mark.parametrize(("rare", "dtype", "tolerance"), [(1e-4, torch.float64, 1e-10), (0.01, torch.float32, 1e-5)])
def test_order_that_matters_only_in_rare_batches_is_noticed(rare, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("pgtorch.analysis.listing._FEW_BATCHES", 50)

    def first_as_baseline(mdp, pi, metric, *, generator):
        batch = pg.sample(mdp, pi, episodes=7, horizon=1, generator=generator)
        return ((batch.rewards[1:] - batch.rewards[0]) * pi[0, batch.actions[1:]].log()).mean()

    pi = torch.tensor([[1 - rare, rare]], dtype=dtype)
    close(pg.estimator_moments(first_as_baseline, arms(0, 1), pi, TOTAL).mean[0, 1], rare * (1 - rare), 0, tolerance)


def test_rounding_in_float32_is_not_taken_for_order(monkeypatch):
    monkeypatch.setattr("pgtorch.analysis.listing._REORDERED", 0)

    def centred(mdp, pi, metric, *, generator):
        batch = pg.sample(mdp, pi, episodes=6, horizon=1, group_size=6, generator=generator)
        rewards = batch.rewards.float()
        return ((rewards - rewards.mean()) * pi[0, batch.actions].log()).mean()

    pays = tensor([0.1, 0.7, 0.3, 0.9, 0.2, 0.6, 1.3])
    mdp = arms(*pays.tolist())
    close(pg.estimator_moments(centred, mdp, uniform(mdp), TOTAL).mean, 5 / 6 * (pays - pays.mean()) / 7, 1e-7)

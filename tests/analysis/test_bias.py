from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.analysis.audit import examine

from support import close, from_rows, random_logits, random_mdp, tensor, two_steps, uniform


def textbook(fault, episodes=32):
    def estimator(mdp, pi, metric, *, generator):
        steps = pg.sample(mdp, pi, episodes=episodes, horizon=2, generator=generator)
        logs, discounts = pi[steps.states, steps.actions].log(), torch.tensor([1, metric.gamma])
        returns = (steps.rewards * discounts).flip(-1).cumsum(-1).flip(-1) / discounts
        if fault == "no discount":
            return (logs * returns).sum(-1).mean()
        if fault == "averaged first":
            return (logs.mean(-1) * returns[:, 0]).mean()
        if fault == "standardised":
            returns = (returns - returns.mean(0)) / returns.std(0)
        return (discounts * logs * returns).sum(-1).mean()

    return estimator


def check(estimator, samples=400, **options):
    return pg.check_estimator(
        estimator, two_steps(), uniform(two_steps()), pg.AverageValue(0.5), samples=samples, **options
    )


@pytest.mark.parametrize("fault", ["no discount", "averaged first", "standardised"])
def test_wrong_estimators_are_caught(fault):
    assert check(textbook(fault)).biased


def test_the_size_of_the_bias():
    """The mean is (0.25, 0.25) for (0.25, 0.125), so the relative bias is 1 / √5."""
    result = check(textbook("no discount"))
    assert result.bias == pytest.approx(5**-0.5, abs=4 * result.noise)
    assert "biased by about 4" in str(result)


@pytest.mark.filterwarnings("ignore:std")
def test_an_estimate_that_is_not_finite_is_biased():
    assert check(textbook("standardised", episodes=1)).biased


def test_a_short_trace_is_caught_and_ours_passes(grid):
    short = partial(pg.reinforce, episodes=4, trace_decay=0.5)
    assert pg.check_estimator(short, grid, uniform(grid), pg.AverageReward(), samples=100).biased
    for estimator in (
        partial(pg.reinforce, episodes=16),
        pg.Reinforce(16),
        lambda mdp, pi, metric, generator: metric(mdp, pi),
    ):
        assert not pg.check_estimator(estimator, grid, uniform(grid), pg.AverageValue(0.9), samples=400).biased


@pytest.mark.slow
def test_false_alarms_come_at_the_stated_rate():
    generator = torch.Generator().manual_seed(0)
    alarms = sum(check(textbook(None, 8), 20, confidence=0.8, generator=generator).biased for _ in range(100))
    assert 6 <= alarms <= 34  # 20 ± 3.5 standard errors


def test_a_bare_assert_cannot_pass_by_accident():
    with pytest.raises(TypeError, match="biased"):
        assert check(textbook("no discount"), 20)


def times(factor):
    return lambda mdp, pi, metric, generator: factor * metric(mdp, pi)


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageReward()])
def test_a_tiny_gradient_is_still_a_gradient(metric):
    mdp = pg.make_mdp("pgtorch/Chain-v0", {"length": 30})
    verdicts = [pg.check_estimator(times(factor), mdp, uniform(mdp), metric, samples=20) for factor in (1, 0, -1)]
    assert [verdict.biased for verdict in verdicts] == [False, True, True]
    close([verdict.bias for verdict in verdicts], [0, 1, 2], 1e-9)
    with pytest.raises(pg.InputError, match="every estimate was 0"):
        pg.check_estimator(partial(pg.reinforce, episodes=1), mdp, uniform(mdp), pg.AverageValue(0.9), samples=20)


def test_rounding_is_no_bias_where_every_action_is_as_good():
    mdp = random_mdp(0, 6, 3, 4, rewards=[0.7])

    def by_a_dense_solve(mdp, pi, metric, generator):
        matrix = torch.eye(6) - 0.9 * pg.policy_transitions(mdp, pi)
        return mdp.initial @ torch.linalg.solve(matrix, pg.policy_rewards(mdp, pi))

    pi = random_logits(mdp).softmax(-1)
    assert not pg.check_estimator(by_a_dense_solve, mdp, pi, pg.AverageValue(0.9), samples=20).biased


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([1e-100, 1e100, 1e-13, 1e160, 1e-200]), st.booleans())
@pytest.mark.slow
def test_the_scale_of_the_rewards_changes_no_verdict(seed, scale, discount_steps):
    has_squares = 1e-150 < scale < 1e150  # otherwise the variance is only sampled

    def verdicts(scale):
        mdp, metric = random_mdp(seed, ending=0.1, rewards=[0, scale, -2 * scale]), pg.AverageValue(0.5)
        pi, estimator = uniform(mdp), partial(pg.reinforce, episodes=64, discount_steps=discount_steps)
        result = pg.check_estimator(estimator, mdp, pi, metric, samples=100)
        assert result.biased != discount_steps
        figures = [result.p_value, result.bias, result.noise]
        for each in (pg.Reinforce(64, discount_steps=discount_steps), pg.Reinforce(64, horizon=10)):
            for objective in (metric, pg.AverageReward()) if each.horizon else (metric,):
                found = examine(each, mdp, pi, objective, 100, torch.Generator().manual_seed(0))
                figures += [found.exact.bias, found.exact.scale, *found.sampled]
                figures += [found.exact.variance] * has_squares
        return figures

    close(verdicts(scale), verdicts(1), 1e-9, 1e-6)


class Learning:
    """Half the gradient at first, and all of it from its second call on."""

    def __init__(self):
        self.share, self.noise = 0.5, np.random.default_rng(0)

    def __call__(self, mdp, pi, metric, *, generator):
        share, self.share = self.share, 1.0
        return (share + 0.1 * self.noise.normal()) * metric(mdp, pi)


@pytest.mark.filterwarnings("ignore:the estimator gave another result")
def test_an_estimator_that_learns_is_judged_as_it_stood_and_left_so():
    estimator = Learning()
    result = check(estimator, 100)
    assert result.biased and result.bias == pytest.approx(0.5, abs=4 * result.noise) and estimator.share == 0.5


def test_learning_that_cannot_be_held_still_is_warned_of():
    hidden = Learning()
    with pytest.warns(UserWarning, match="learns through state that cannot be copied"):
        check(lambda *arguments, generator: hidden(*arguments, generator=generator), 20)


@pytest.mark.slow
def test_rare_rewards_raise_no_false_alarm(lake):
    """One episode in 70 pays, so a check meets about three."""
    generator, verdicts = torch.Generator().manual_seed(0), []
    for _ in range(40):
        with suppress(pg.InputError):
            estimator, metric = partial(pg.reinforce, episodes=5), pg.AverageValue(0.9)
            verdicts.append(pg.check_estimator(estimator, lake, uniform(lake), metric, samples=40, generator=generator))
    assert len(verdicts) > 30 and not any(verdict.biased for verdict in verdicts)


@pytest.mark.filterwarnings("error")
def test_drawing_from_the_global_generator_needs_no_warning():
    assert not check(lambda mdp, pi, metric, generator: (1 + torch.randn(())) * metric(mdp, pi), 100).biased


TOTAL = pg.AverageValue(1)


def arms(*outcomes):
    """Each outcome is (arm, probability, reward)."""
    return from_rows([(0, arm, chance, 0, reward, True) for arm, chance, reward in outcomes], [1])


COIN_OR_FIVE = arms((0, 0.5, 1), (0, 0.5, 2), (1, 1, 5))


def pulls(how, episodes, factor=1, baseline=0):
    """REINFORCE on `COIN_OR_FIVE`, by each kind of sampler."""

    def estimator(mdp, pi, metric, *, generator):
        if how == "built in":
            return factor * pg.reinforce(mdp, pi, metric, episodes=episodes, baseline=baseline, generator=generator)
        if how == "sample":
            steps = pg.sample(mdp, pi, episodes=episodes, horizon=1, generator=generator)
            actions, rewards = steps.actions, steps.rewards
        else:
            actions = torch.multinomial(pi[0], episodes, True, generator=generator)
            rewards = torch.where(actions == 1, 5, torch.randint(1, 3, (episodes,), generator=generator))
        table = pi / pi.sum() if how == "counted" else pi
        objective = factor * ((rewards - baseline) * table[0, actions].log()).mean()
        return pg.Estimate(objective, episodes) if how == "counted" else objective

    return estimator


@pytest.mark.parametrize("how", ["built in", "sample", "own", "counted"])
@pytest.mark.slow
def test_an_arm_that_was_never_pulled_gives_no_verdict_and_one_that_was_does(how):
    for baseline in (0, -1000):
        with pytest.raises(pg.InputError, match="hardly ever draw"):
            pg.check_estimator(pulls(how, 2, 1, baseline), COIN_OR_FIVE, [[1 - 1e-6, 1e-6]], TOTAL, samples=200)
    right, long = (
        pg.check_estimator(pulls(how, 1000, factor), COIN_OR_FIVE, [[0.999, 0.001]], TOTAL, samples=200)
        for factor in (1, 3)
    )
    assert not right.biased and long.biased and not long.turned


def test_nor_does_a_prize_that_was_never_won():
    lottery = arms((0, 0.5, 1), (0, 0.5, 2), (1, 1 - 1e-7, 0), (1, 1e-7, 1e8))
    with pytest.raises(pg.InputError, match="hardly ever draw"):
        pg.check_estimator(partial(pg.reinforce, episodes=8), lottery, [[0.5, 0.5]], TOTAL, samples=200)


def test_nor_does_an_arm_that_only_the_behaviour_avoids():
    def weighted(mdp, pi, metric, *, generator):
        behaviour = tensor([[1 - 1e-7, 1e-7]])
        steps = pg.sample(mdp, behaviour, episodes=8, horizon=1, generator=generator)
        return (steps.rewards * (pi / behaviour)[0, steps.actions]).mean()

    with pytest.raises(pg.InputError, match="hardly ever draw"):
        pg.check_estimator(weighted, COIN_OR_FIVE, [[0.5, 0.5]], TOTAL, samples=200)


def test_a_private_generator_is_not_taken_for_an_exact_estimator():
    private = np.random.default_rng(0)

    def one_pull(mdp, pi, metric, *, generator):
        arm = int(private.random() < pi[0, 1])
        return (1 + 4 * arm) * pi[0, arm].log()

    with pytest.raises(pg.InputError, match="no verdict"):
        pg.check_estimator(one_pull, arms((0, 1, 1), (1, 1, 5)), [[1 - 1e-7, 1e-7]], TOTAL, samples=20)


@pytest.mark.slow
def test_many_arms_that_are_each_rare_still_show_a_bias():
    mdp = arms(*((arm, 1, arm % 2) for arm in range(200)))
    assert pg.check_estimator(pulls("built in", 2, 5), mdp, uniform(mdp), TOTAL, samples=1000).biased


@pytest.mark.parametrize("kind", ["table", "linear"])
@pytest.mark.slow
def test_a_module_gets_no_false_alarm_from_a_critic_that_is_wrong_about_a_rare_arm(kind):
    def check(logit, critic):
        policy = pg.SoftmaxPolicy(1, 2) if kind == "table" else pg.LinearSoftmaxPolicy(tensor([[[0], [1]]]))
        next(policy.parameters()).data.view(-1)[-1] = logit
        right = partial(pg.actor_critic, episodes=2, horizon=1, action_critic=[[1, 1000]])
        mean = pg.actor_critic_moments(COIN_OR_FIVE, policy, TOTAL, horizon=1, action_critic=[critic]).mean

        def noisy(*case, generator):
            return (1 + 0.1 * torch.randn((), generator=generator)) * right(*case, generator=generator)

        return pg.check_estimator(noisy, COIN_OR_FIVE, policy, TOTAL, samples=200, expected=mean)

    with pytest.raises(pg.InputError, match="hardly ever draw"):
        check(-14, [1, 1000])
    assert not check(0, [1, 1000]).biased and check(0, [1, 500]).biased


@pytest.mark.slow
def test_noise_is_not_reported_as_a_turn(lake):
    def tenth(*case, generator):
        return 0.1 * pg.reinforce(*case, episodes=4, generator=generator)

    result = pg.check_estimator(tenth, lake, uniform(lake), pg.AverageValue(0.99))
    assert result.biased and not result.turned and "degrees" not in str(result)


def test_a_reversed_gradient_is_turned_and_a_shortened_one_is_not():
    assert [check(times(factor), 20).turned for factor in (1, 0.5, 0, -1)] == [False, False, False, True]


def test_a_module_is_judged_by_its_parameters():
    """One weight serves both states. The mean (0.25, 0.25) for (0.25, 0.125) is then only 4/3 too long."""
    shared = pg.LinearSoftmaxPolicy(tensor([[[1], [0]]] * 2))
    right, long = (
        pg.check_estimator(textbook(fault), two_steps(), shared, pg.AverageValue(0.5), samples=200)
        for fault in (None, "no discount")
    )
    assert not right.biased and long.biased and not long.turned
    close(long.mean.abs(), [0.5], 4 * 0.375 * long.noise)


def test_a_bias_is_found_with_a_masked_module_and_an_objective_that_reads_the_grid():
    mdp = pg.make_mdp("pgtorch/GridWorld-v0", {"layout": "S.G"}).replace(allowed=[[0, 1, 1, 1, 1]] * 3)
    value, policy = pg.AverageValue(0.5), pg.SoftmaxPolicy(3, 5, allowed=mdp.allowed)

    def by_grid(model, pi):
        assert model.grid is mdp.grid
        return value(model, pi)

    def tripled(mdp, pi, metric, *, generator):
        return 3 * pg.reinforce(mdp, pi, value, episodes=256, generator=generator)

    result = pg.check_estimator(tripled, mdp, policy, by_grid, samples=60)
    assert result.biased and not result.turned


def test_a_nan_from_the_padding_is_named():
    def by_ratios(mdp, pi, metric, *, generator):
        steps = pg.sample(mdp, pi, episodes=4, horizon=3, generator=generator)
        logs = (pi[steps.states, steps.actions].log() * steps.mask).sum(-1)
        return (steps.rewards.sum(-1) * (logs - logs.detach()).exp()).mean()

    mdp = pg.make_mdp("pgtorch/Tokens-v0")
    pi = uniform(mdp)
    pi[0] = tensor([0, 0.5, 0.5])
    with pytest.raises(pg.InputError, match="padding"):
        pg.check_estimator(by_ratios, mdp, pi, TOTAL)

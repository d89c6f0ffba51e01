from functools import partial

import pytest
import torch

import pgtorch as pg

from support import two_steps, uniform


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


def test_false_alarms_come_at_the_stated_rate():
    generator = torch.Generator().manual_seed(0)
    alarms = sum(check(textbook(None, 8), 20, confidence=0.8, generator=generator).biased for _ in range(100))
    assert 6 <= alarms <= 34  # 20 ± 3.5 standard errors


def test_a_bare_assert_cannot_pass_by_accident():
    with pytest.raises(TypeError, match="biased"):
        assert check(textbook("no discount"), 20)

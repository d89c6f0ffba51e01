"""The distribution of returns, against closed forms and, for FrozenLake, a separate recursion."""

import pytest
import torch

import pgtorch as pg

from support import close, from_rows, gradient, random_logits, random_mdp, tensor, think, uniform

ARMS = from_rows([(0, a, 1, 0, reward, True) for a, reward in enumerate((0, 1, 3))], [1])


def variance(returns, chances):
    return chances @ returns**2 - (chances @ returns) ** 2


def worst_half(returns, chances):
    return 2 * chances.cumsum(0).clamp(max=0.5).diff(prepend=tensor([0])) @ returns


def best_of_four(returns, chances):
    return (chances.cumsum(0) ** 4).diff(prepend=tensor([0])) @ returns


@pytest.mark.parametrize(
    ("function", "value", "slopes", "divisor"),
    [
        (variance, 14 / 9, [2, -13, 11], 27),
        (worst_half, 1 / 3, [-4, 2, 2], 9),
        (best_of_four, 70 / 27, [-24, -20, 44], 81),
    ],
)
def test_three_arms(function, value, slopes, divisor):
    def objective(pi):
        found = pg.return_distribution(ARMS, pi, pg.AverageValue(1))
        return function(found.returns, found.probabilities)

    close(objective(uniform(ARMS)), value)
    close(gradient(objective, torch.zeros(1, 3).double()), tensor([slopes]) / divisor)


def test_frozen_lake(lake):
    found = pg.return_distribution(lake, uniform(lake), pg.FiniteHorizon(100))
    assert found.returns.tolist() == [0, 1] and found.lengths is None
    close(1 - found.probabilities[0] ** 8, 0.1062265424, 1e-10)
    joint = pg.return_distribution(lake, uniform(lake), pg.FiniteHorizon(100), lengths=True)
    close(joint.probabilities @ joint.lengths.double(), 7.6726023476, 1e-10)


def test_returns_and_lengths_together():
    found = pg.return_distribution(*think(), pg.AverageValue(0.5), lengths=True)
    assert (found.returns.tolist(), found.lengths.tolist()) == ([0, 0, 0.5, 1], [1, 2, 2, 1])
    close(found.probabilities, [0.4, 0.2, 0.3, 0.1])


@pytest.mark.parametrize("seed", range(6))
def test_its_mean_is_the_metric_with_the_same_derivatives(seed):
    mdp = random_mdp(seed, ending=0.3)
    mdp = mdp.continuing() if seed % 3 == 2 else mdp
    metric = pg.FiniteHorizon(3, 0.8, "uniform", final_values=torch.randn(5), timed=seed % 2 == 1)
    logits = random_logits(mdp, seed, batch=(2, 3))

    def mean(pi):
        found = pg.return_distribution(mdp, pi, metric)
        assert (found.returns.diff() > 0).all()
        return found.probabilities @ found.returns

    close(mean(logits.softmax(-1)), metric(mdp, logits.softmax(-1)))
    ours, exact = (
        torch.autograd.functional.hvp(lambda x, f=f: f(x.softmax(-1)).sum(), logits, logits)[1]
        for f in (mean, lambda pi: metric(mdp, pi))
    )
    close(ours, exact)


def test_it_has_derivatives_by_the_transitions_and_the_start():
    chances, start = tensor([0.3, 0.7, 1]).requires_grad_(), tensor([1, 0]).requires_grad_()
    mdp = pg.TabularMDP.from_outcomes([0, 0, 1], [0, 0, 0], chances, [0, 1, 1], [1, 2, 4], [1, 0, 1], start)
    found, metric = pg.return_distribution(mdp, [[1], [1]], pg.FiniteHorizon(2)), pg.FiniteHorizon(2)
    values = found.probabilities @ found.returns, metric(mdp, [[1], [1]])
    close(*(torch.cat(torch.autograd.grad(value, [chances, start])) for value in values))


def test_huge_rewards_that_cancel_join_no_different_returns():
    rows = [(0, 0, 1, 0, 0, True), (0, 1, 1, 0, 1, True), (0, 2, 1, 1, 1e13, False)]
    mdp = from_rows(rows + [(1, a, 1, 1, 0.5 - 1e13, True) for a in range(3)], [1, 0])
    found = pg.return_distribution(mdp, [[0.5, 0.5, 0]] * 2, pg.AverageValue(1))
    assert (found.returns.tolist(), found.probabilities.tolist()) == ([0, 0.5, 1], [0.5, 0, 0.5])


def test_what_has_no_finite_distribution_is_refused(lake):
    wide, paid = random_mdp(0, 6, 3, 3), ARMS.replace(rewards=tensor([[0, 1, 3]]).requires_grad_())
    for mdp, metric, message in [
        (lake, pg.AverageValue(0.9), "for ever.*FiniteHorizon"),
        (lake, pg.AverageReward(), "long run"),
        (ARMS, pg.AverageValue(1, kl=1), "would depend on pi"),
        (wide, pg.FiniteHorizon(50, 0.9), r"too many distinct returns to list: [\d,]+ different"),
        (paid, pg.AverageValue(1), "no derivative by the rewards"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            pg.return_distribution(mdp, uniform(mdp), metric)

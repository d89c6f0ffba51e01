"""Training by an estimator's exact mean."""

import pytest
import torch

import pgtorch as pg

from support import close, run, think

TOTAL = pg.AverageValue(1)


def rloo(mdp, pi, metric, *, generator, scale=1):
    steps = pg.sample(mdp, pi, episodes=2, group_size=2, horizon=2, generator=generator)
    returns = steps.rewards.sum(-1, True)
    return scale * ((returns - returns.flip(0)) * steps.log_probs_of(pi)).sum() / 2


def by_a_loop(*case, generator):
    objective = rloo(*case, generator=generator)
    return objective + 0 * objective.item()


class Learning:
    """REINFORCE with a running mean of the returns, as its baseline or as its scale."""

    def __init__(self, is_baseline):
        self.mean, self.is_baseline = 0.5, is_baseline

    def __call__(self, mdp, pi, metric, *, generator):
        steps = pg.sample(mdp, pi, episodes=1, horizon=2, generator=generator)
        weight = steps.rewards.sum() - self.mean if self.is_baseline else steps.rewards.sum() * self.mean
        self.mean = 0.9 * self.mean + 0.1 * steps.rewards.sum()
        return weight * steps.log_probs_of(pi).sum()


def trained(estimator, batch=()):
    mdp, pi = think()
    policy = pg.SoftmaxPolicy.from_logits(pi.log().expand(*batch, -1, -1))
    list(pg.ascend(mdp, policy, TOTAL, updates=5, estimator=estimator, update=torch.optim.SGD(policy.parameters(), 1)))
    return policy()


@pytest.mark.parametrize(
    "estimator",
    [pg.Reinforce(3), pg.GRPO(4, baseline="leave-one-out", standardize=False, divide=None), rloo, by_a_loop],
)
@pytest.mark.slow
def test_an_unbiased_estimators_mean_gives_the_exact_run(estimator):
    close(trained(pg.expected(estimator), batch=(2,)), trained(pg.exact))
    assert pg.estimator_moments(pg.expected(estimator), *think(), TOTAL).total_variance == 0


def test_what_it_learns_must_not_change_its_mean():
    close(trained(pg.expected(Learning(is_baseline=True))), trained(pg.exact))
    for make in (lambda: Learning(is_baseline=False), pg.ActorCritic):
        with pytest.raises(pg.InputError, match="depends on what it learns"):
            trained(pg.expected(make()))


def test_other_chance_and_other_parameters_are_refused():
    weight = torch.ones((), requires_grad=True)
    for scale, cause in ((lambda: torch.rand(()), "randomness of its own"), (lambda: weight, "trains other tensors")):
        with pytest.raises(pg.InputError, match=cause):
            trained(pg.expected(lambda *case, generator, scale=scale: rloo(*case, generator=generator, scale=scale())))


@pytest.mark.parametrize("optimizer", [[], ["--optimizer", "sgd"], ["--kl", 0.1, "--env-kwargs", "length=2"]])
@pytest.mark.slow
def test_the_command_with_rloos_mean_is_the_exact_run(optimizer):
    words = ["train", "--env", "pgtorch/Tokens-v0", "--gamma", 1, "--updates", 40, *optimizer]
    assert run(*words, "--out", "exact") == run(*words, "--gradient", "rloo", "--expected", "--out", "mean") == 0
    close(pg.load_run("mean").policy(), pg.load_run("exact").policy(), 1e-10)
    assert run("train", "--resume", "mean", "--updates", 45) == 0


class Clamped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1, 1)


def clamped_by_a_hook(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return x


@pytest.mark.parametrize("clamped", [Clamped.apply, clamped_by_a_hook])
def test_a_gradient_that_is_clipped_is_clipped_for_each_batch(clamped):
    def estimator(mdp, pi, metric, *, generator):
        step = pg.sample(mdp, pi, episodes=1, horizon=1, generator=generator)
        return (step.rewards * clamped(step.log_probs_of(pi))).sum()

    policy = pg.SoftmaxPolicy(2, 2)
    pg.expected(estimator)(pg.make_mdp("pgtorch/Kakade-v0"), policy(), pg.FiniteHorizon(1)).backward()
    assert policy.logits.grad.tolist() == [[0.125, -0.125]] * 2  # the second state's reward of 2 counts as 1

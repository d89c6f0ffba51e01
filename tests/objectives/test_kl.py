"""The KL penalty. Expected values come from closed forms, or from dense linear algebra on the definition."""

import math

import numpy as np
import pytest
import torch

import pgtorch as pg

from oracle import tables
from support import close, from_rows, gradient, masked, random_logits, random_mdp, tensor, think, uniform

ARMS = from_rows([(0, 0, 1, 0, 1, True), (0, 1, 1, 0, 0, True)], [1])


def metrics(**options):
    return [
        pg.AverageValue(0.8, **options),
        pg.AverageValue(1, **options),
        pg.AverageReward(**options),
        pg.FiniteHorizon(4, 0.9, **options),
    ]


def by_definition(mdp, pi, which, reference):
    """The same order as `metrics`, with an entropy weight of 0.1 and a KL weight of 0.7."""
    moves, rewards = map(torch.tensor, tables(mdp, restarts=which == 2))
    chain = torch.einsum("sa,sat->st", pi, moves)
    paid = (pi * (rewards - 0.1 * pi.log() - 0.7 * (pi / reference).log())).sum(-1)
    eye = torch.eye(len(pi))
    if which < 2:
        return mdp.initial @ torch.linalg.solve(eye - (0.8, 1)[which] * chain, paid)
    if which == 2:
        return mdp.initial @ torch.linalg.matrix_power((eye + chain) / 2, 2**12) @ paid
    return sum(mdp.initial @ torch.linalg.matrix_power(0.9 * chain, t) @ paid for t in range(4))


def world(seed):
    mdp = random_mdp(seed, n_actions=3, branching=3, ending=0.4)
    return mdp, random_logits(mdp, seed), random_logits(mdp, seed + 100).softmax(-1)


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("seed", [0, 1])
def test_the_value_and_both_gradients_are_those_of_the_definition(which, seed):
    mdp, logits, reference = world(seed)

    def ours(pi, reference=reference):
        return metrics(entropy=0.1, kl=0.7, reference=reference)[which](mdp, pi)

    def theirs(pi, reference=reference):
        return by_definition(mdp, pi, which, reference)

    pi = logits.softmax(-1)
    close(ours(pi), theirs(pi), 1e-11)
    close(gradient(ours, logits), gradient(theirs, logits), 1e-11)
    close(*(gradient(lambda own, f=f: f(pi, own), reference.log()) for f in (ours, theirs)), 1e-11)


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_reference_is_copied_unless_it_requires_grad(which, is_trained):
    mdp, logits, first = world(0)
    pi, given = logits.softmax(-1), first.clone().requires_grad_(is_trained)
    metric = metrics(entropy=0.1, kl=0.7, reference=given)[which]
    close(metric(mdp, pi), by_definition(mdp, pi, which, first), 1e-11)
    given.detach().copy_(pi)
    close(metric(mdp, pi), by_definition(mdp, pi, which, pi if is_trained else first), 1e-11)


@pytest.mark.parametrize("which", range(4))
def test_the_optimum_of_two_arms_is_the_log_of_the_tilted_reference(which):
    best = pg.optimum(ARMS, metrics(kl=1, reference=[[0.2, 0.8]])[which])
    close(best.value, math.log(0.2 * math.e + 0.8))
    close(best.policy.reshape(-1, 2)[0], tensor([0.2 * math.e, 0.8]) / (0.2 * math.e + 0.8))


def test_the_kl_of_whole_episodes_against_a_uniform_reference():
    mdp, pi = think()

    def divergence(pi):
        return pg.AverageValue(1)(mdp, pi) - pg.AverageValue(1, kl=1)(mdp, pi)

    close(divergence(pi), 0.1653316531, 1e-10)
    close(gradient(divergence, pi.log())[0, 2], 0.1301344843, 1e-10)


def test_the_default_reference_costs_the_uniform_policy_nothing(lake):
    for mdp in (lake, masked(random_mdp(3, n_actions=3, ending=0.3), 1)):
        pi = mdp.allowed / mdp.allowed.sum(-1, True).double()
        close(pg.AverageValue(0.9, "uniform", kl=5)(mdp, pi), pg.average_value(mdp, pi, 0.9, "uniform"), 1e-13)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("compile", [False, None])
def test_the_natural_gradient_reaches_the_optimum(which, compile):
    mdp, logits, reference = world(0)
    metric, policy = metrics(kl=0.5, reference=reference)[which], pg.SoftmaxPolicy.from_logits(logits)
    list(pg.ascend(mdp, policy, metric, updates=150, update=pg.NaturalGradient(growth=1.2), compile=compile))
    close(policy(), pg.optimum(mdp, metric).policy, 1e-8)


def test_the_mean_of_reinforce_is_the_penalised_gradient():
    mdp, logits, reference = world(1)
    metric = pg.AverageValue(0.8, kl=0.7, reference=reference)
    mean = pg.reinforce_moments(mdp, logits.softmax(-1), metric, horizon=math.inf).mean
    close(mean, gradient(lambda pi: metric(mdp, pi), logits))


@pytest.mark.parametrize("kind", ["table", "critic", "step", "critic by step", "timed"])
def test_every_estimator_is_unbiased_for_the_penalised_metric(kind):
    mdp, logits, reference = world(0)
    metric = pg.FiniteHorizon(3, kl=2, reference=reference, timed=kind == "timed")
    pi = logits.softmax(-1).expand(3, -1, -1) if kind == "timed" else logits.softmax(-1)

    def make_env():
        return pg.TabularEnv(mdp)

    estimator = {
        "critic": lambda: pg.ActorCritic(4000, trace_decay=1),
        "step": lambda: pg.EnvReinforce(make_env, 4000),
        "critic by step": lambda: pg.ActorCritic(100, trace_decay=1, critic_lr=0, make_env=make_env),
    }.get(kind, lambda: pg.Reinforce(4000))()
    calls = 40 if kind == "critic by step" else 1
    found = gradient(lambda pi: sum(estimator(mdp, pi, metric) for _ in range(calls)) / calls, pi.log())
    error = 5 * (pg.reinforce_moments(mdp, pi, metric).total_variance / 4000).sqrt()
    truth = gradient(lambda pi: metric(mdp, pi), pi.log())
    without = pg.FiniteHorizon(3, entropy=2, timed=kind == "timed")
    assert (found - truth).norm() < error < (gradient(lambda pi: without(mdp, pi), pi.log()) - truth).norm()


@pytest.mark.parametrize("which", range(4))
def test_a_reference_of_zero_rules_an_action_out(which):
    metric = metrics(kl=1, reference=[[0, 1]])[which]
    close(metric(ARMS, [[0, 1]]), 0)
    close(pg.optimum(ARMS, metric).value, 0)
    policy = pg.SoftmaxPolicy(1, 2)
    for call in (
        lambda: metric(ARMS, uniform(ARMS)),
        lambda: pg.reinforce(ARMS, policy(), metric, episodes=2),
        lambda: pg.reinforce_moments(ARMS, policy(), metric),
        lambda: list(pg.ascend(ARMS, policy, metric, updates=5)),
    ):
        with pytest.raises(pg.InputError, match="state 0, action 0 the probability 0 and pi does not"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl": -1}, "kl must"),
        ({"kl": 1, "reference": [0.5, 0.5]}, r"shape \[1, 2\]"),
        ({"kl": 1, "reference": [[-0.7, -0.7]]}, "probabilities that sum to 1"),
        ({"kl": 1, "reference": [[np.nan, 1]]}, "probabilities that sum to 1"),
        ({"kl": 1, "reference": pg.SoftmaxPolicy(1, 2)}, "For a module"),
    ],
)
def test_a_bad_penalty_is_refused(options, message):
    with pytest.raises(pg.InputError, match=message):
        pg.AverageValue(0.9, **options)(ARMS, uniform(ARMS))

"""Each member of a list of MDPs gives what it would alone."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import pgtorch as pg
from pgtorch._runtime.compiled import IS_FAST
from pgtorch.errors import InputError
from tests.support import close, masked, random_logits, random_mdp

REFERENCE = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64).expand(5, 3)
METRICS = [
    pg.AverageValue(0.9),
    pg.AverageValue(0.8, "uniform", entropy=0.1, kl=0.2, reference=REFERENCE),
    pg.AverageValue(0.9999, 1),
    pg.AverageValue(0.9, "stationary"),
    pg.AverageReward(entropy=0.1),
    pg.FiniteHorizon(3, final_values=[1, 0, 2, 0, 1]),
    pg.FiniteHorizon(2, 0.9, kl=0.3, timed=True),
]


def models(count=5):
    """They differ in their links, their allowed actions, their terminal states and their first states."""
    mdps = [random_mdp(seed, 5, 3, 2 + seed % 3, ending=0.2 * (seed % 2)) for seed in range(count)]
    transitions = torch.rand(5, 3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ending = pg.TabularMDP.from_arrays(transitions.softmax(-1), transitions[..., 0], terminal=[False] * 4 + [True])
    return [masked(mdps[0], 0), ending, *mdps[2:]]


def logits_for(mdps, metric, batch=()):
    steps = (metric.time_limit,) if getattr(metric, "timed", False) else ()
    tables = [random_logits(mdp, k, batch=batch + steps).where(mdp.allowed, -torch.inf) for k, mdp in enumerate(mdps)]
    return torch.stack(tables, len(batch))


def trained(mdp, logits, metric, make_update, compile):
    policy = pg.SoftmaxPolicy.from_logits(logits.clone())
    *_, last = pg.ascend(mdp, policy, metric, updates=4, update=make_update(policy), compile=compile)
    return last


def rule(logits, step):
    for s in range(logits.shape[0]):
        for a in range(logits.shape[1]):
            logits[s, a] += 0.1 * step.occupancy[s] * step.pi[s, a] * step.advantages[s, a]


def sgd(policy):
    return torch.optim.SGD(policy.parameters(), 0.1)


@pytest.mark.parametrize("metric", METRICS)
def test_each_member_gives_what_it_would_alone(metric):
    mdps = models()
    logits = logits_for(mdps, metric, (4,))
    pi = logits.softmax(-1).requires_grad_()
    values, advantages, best = metric(mdps, pi), pg.advantages(mdps, pi, metric), pg.optimum(mdps, metric)
    (slopes,) = torch.autograd.grad(values.sum(), pi)
    shared = metric(mdps, pi[0, 0])
    for k, mdp in enumerate(mdps):
        close(values[:, k], metric(mdp, pi[:, k]))
        close(shared[k], metric(mdp, pi[0, 0]))
        close(slopes[:, k], torch.autograd.grad(metric(mdp, pi[:, k]).sum(), pi)[0][:, k])
        close(advantages[:, k], pg.advantages(mdp, pi[:, k], metric))
        close(best.value[k], (alone := pg.optimum(mdp, metric)).value)
        close(best.policy[k], alone.policy)
    assert "mean value" in repr(best)


@pytest.mark.parametrize(
    "make_update",
    [
        lambda _: pg.NaturalGradient(1e-4),
        pytest.param(lambda _: None, marks=pytest.mark.slow),
        pytest.param(lambda _: pg.PPO(), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("metric", METRICS)
def test_each_member_is_trained_as_it_would_be_alone(metric, make_update):
    mdps = models()
    logits = logits_for(mdps, metric, (2,))
    plain, replayed = (trained(mdps, logits, metric, make_update, compile) for compile in (False, None))
    assert replayed.compiled == IS_FAST
    for k, mdp in enumerate(mdps):
        alone = trained(mdp, logits[:, k], metric, make_update, False)
        for last, name in product((plain, replayed), ("pi", "objective", "gradient", "advantages", "occupancy")):
            close(getattr(last, name)[:, k], getattr(alone, name), 1e-7, 1e-7)


def test_the_worst_case_is_replayed_if_asked():
    def worst_case(mdps, pi):
        return pg.average_value(mdps, pi, 0.9).amin()

    mdps = models()[1:]
    plain, replayed = (trained(mdps, REFERENCE.log(), worst_case, sgd, compile) for compile in (False, True))
    close(replayed.pi, plain.pi)


@pytest.mark.parametrize("count", [3, 5])
def test_a_replay_refuses_an_action_that_one_member_rules_out(count):
    with pytest.raises(InputError, match="not allowed there"):
        trained(models(count)[::-1], REFERENCE.log(), METRICS[0], sgd, True)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_policy_climbs_the_sum(compile):
    mdps, metric = models()[1:], pg.AverageValue(0.9, entropy=0.1)
    logits = expected = random_logits(mdps[0])
    for _ in range(3):
        expected = expected + 0.1 * sum(
            torch.func.grad(lambda x, m=m: metric(m, x.softmax(-1)))(expected) for m in mdps
        )
    for make_update in (sgd, lambda _: pg.CompiledUpdate(rule)):
        last = trained(mdps, logits, metric, make_update, compile)
        close(last.pi, expected.softmax(-1))
        close(last.gradient, (last.occupancy[..., None] * last.pi * last.advantages).sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, None])
def test_one_policy_takes_the_natural_step_of_the_sum(compile):
    mdps, metric = models()[2:], pg.AverageValue(0.9)
    logits = random_logits(mdps[0])
    linear = pg.LinearSoftmaxPolicy(torch.eye(15, dtype=torch.float64).view(5, 3, 15))  # it solves by the Fisher matrix
    *_, expected = pg.ascend(mdps, linear, metric, updates=4, update=pg.NaturalGradient(0.01, damping=1e-10))
    close(trained(mdps, 0 * logits, metric, lambda _: pg.NaturalGradient(0.01), compile).pi, expected.pi, 1e-7)
    twice, once = (trained(mdp, logits, metric, lambda _: pg.PPO(), compile) for mdp in (mdps[:1] * 2, mdps[0]))
    close(twice.pi, once.pi, 1e-5)  # as Adam does not heed the gradient's scale


def test_the_functions_take_a_list_and_models_get_gradients():
    rewards = torch.tensor([[0.7, 0.3]], dtype=torch.float64, requires_grad=True)
    bandits = [pg.TabularMDP.from_arrays([[[1], [1]]], paid) for paid in (rewards, [[0, 2]])]
    close(pg.average_reward(bandits, [[0.5, 0.5]]), [0.5, 1])
    close(pg.average_value(bandits, [[[1, 0]], [[0, 1]]], 0.5), [1.4, 4])
    pg.optimum(bandits, pg.AverageReward()).value.sum().backward()
    close(rewards.grad, [[1, 0]])


def test_bad_lists_are_refused():
    mdps, metric, pi = models(3)[1:], pg.AverageValue(0.9), REFERENCE
    calls = [
        lambda mdps: metric(mdps, pi),
        lambda mdps: pg.advantages(mdps, pi, metric),
        lambda mdps: pg.optimum(mdps, metric),
        lambda mdps: pg.ascend(mdps, pg.SoftmaxPolicy(5, 3), metric, updates=1),
    ]
    for call in calls:
        for bad, cause in (
            ([], "empty"),
            ([*mdps, random_mdp(0, 4, 3)], r"member 2 has \(4, 3\)"),
            ([pi], "is Tensor"),
        ):
            with pytest.raises(InputError, match=cause):
                call(bad)
    with pytest.raises(InputError, match=r"for 2 MDPs pi must have shape \[..., 2, 5, 3\]"):
        metric(mdps, pi.expand(3, 5, 3))
    with pytest.raises(InputError, match="share their weights"):
        replace(metric, weights=torch.eye(2, 5))(mdps, pi.expand(2, 2, 5, 3))
    with pytest.raises(InputError, match="needs exact gradients"):
        pg.ascend(mdps, pg.SoftmaxPolicy(5, 3), metric, updates=1, estimator=pg.Reinforce())
    with pytest.raises(InputError, match=r"not a list. Call it for each member"):
        list(pg.ascend(mdps, pg.SoftmaxPolicy(5, 3), lambda mdps, pi: pg.state_values(mdps, pi, 0.9).sum(), updates=1))


def test_an_error_names_the_member_at_fault():
    forbidding, ending, endless = models(3)
    with pytest.raises(InputError, match=r"for member 2 of the list of MDPs, pi gives .* not allowed"):
        list(pg.ascend([ending, endless, forbidding, ending], pg.SoftmaxPolicy(5, 3), pg.AverageValue(0.9), updates=1))
    with pytest.raises(InputError, match=r"for member 1 of the list of MDPs, .*gamma = 1"):
        pg.optimum([ending, endless], pg.AverageValue(1))


@pytest.mark.parametrize("compile", [False, True])
def test_ppo_standardises_each_member_by_itself(compile):
    mdps, metric = models()[1:], pg.AverageValue(0.9)
    logits = logits_for(mdps, metric, ())
    last = trained(mdps, logits, metric, lambda _: pg.PPO(normalize=True), compile)
    for mdp, own, found in zip(mdps, logits, last.pi, strict=True):
        close(found, trained(mdp, own, metric, lambda _: pg.PPO(normalize=True), False).pi, 1e-7, 1e-7)

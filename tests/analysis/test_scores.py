"""Exact moments where a policy is no plain softmax. The reference is the estimator itself, called on every batch."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import pgtorch as pg
from pgtorch.analysis.door import listed_moments

from support import tensor

KAKADE, TWO_STEPS = pg.make_mdp("pgtorch/Kakade-v0"), pg.FiniteHorizon(2)
RLOO = pg.GRPO(2, 1, "leave-one-out", standardize=False, divide=None)


class Direct(nn.Module):
    def __init__(self, pi):
        super().__init__()
        self.pi = nn.Parameter(tensor(pi))

    def forward(self):
        return self.pi.clone()


class Doubled(nn.Module):
    def forward(self, logits):
        return 2 * logits


def written_out(mdp, pi, metric, *, generator):
    steps = pg.sample(mdp, pi, episodes=1, horizon=1, generator=generator)
    return (steps.rewards * steps.log_probs_of(pi)).sum()


def test_moments_by_the_probabilities_themselves():
    """Half of the episodes start in each state. Only action 0 pays: 1 in the first state, and 2 in the second."""
    policy, chances, pay = Direct([[0.2, 0.8], [0.5, 0.5]]), tensor([0.1, 0.25]), tensor([1, 2])
    built_in = pg.Reinforce(1, baseline=False)  # which divides each row by its sum
    for estimator, scores in (written_out, [[5, 0], [2, 0]]), (built_in, [[4, -1], [1, -1]]):
        gradients = pay[:, None] * tensor(scores)
        mean = chances[:, None] * gradients
        moments = pg.estimator_moments(estimator, KAKADE, policy, pg.FiniteHorizon(1))
        assert torch.allclose(moments.mean, mean)
        assert torch.allclose(moments.total_variance, chances @ gradients.square().sum(-1) - mean.square().sum())


@pytest.mark.parametrize("judge", [pg.estimator_moments, pg.check_estimator])
def test_parameters_that_move_a_probability_of_zero_are_refused(judge):
    with pytest.raises(pg.InputError, match="move a probability that is 0"):
        judge(pg.Reinforce(), KAKADE, Direct([[0, 1], [0.5, 0.5]]), TWO_STEPS)


def test_a_table_that_a_hook_or_a_parametrization_changes_is_a_module():
    hooked, doubled = pg.SoftmaxPolicy(2, 2), pg.SoftmaxPolicy(2, 2)
    hooked.register_forward_hook(lambda module, inputs, pi: pi / 2 + 0.25)
    parametrize.register_parametrization(doubled, "logits", Doubled())
    for policy in hooked, doubled:
        (truth,) = torch.autograd.grad(TWO_STEPS(KAKADE, policy()), list(policy.parameters()))
        assert torch.allclose(RLOO.moments(KAKADE, policy, TWO_STEPS).mean, truth)
    first, *_, last = pg.ascend(KAKADE, doubled, TWO_STEPS, updates=2, update=pg.NaturalGradient())
    assert last.objective > first.objective


@pytest.mark.parametrize(("hook", "share"), [(lambda _, __, pi: pi.flip(-1), -1), (lambda *_: None, 1)])
def test_the_natural_step_of_a_table_follows_its_hook(hook, share):
    """If a hook exchanges the two actions, each logit must take the other's step."""
    plain, hooked = pg.SoftmaxPolicy(2, 2), pg.SoftmaxPolicy(2, 2)
    hooked.register_forward_hook(hook)
    for policy in plain, hooked:
        next(pg.ascend(KAKADE, policy, pg.AverageValue(0.5), updates=1, update=pg.NaturalGradient(damping=0)))
    assert plain.logits.norm() > 0 and torch.allclose(hooked.logits, share * plain.logits)


def test_the_natural_step_leaves_an_unused_parameter_alone():
    plain, padded = (pg.MLPPolicy(torch.eye(2).double(), 2, 3, torch.Generator().manual_seed(0)) for _ in range(2))
    padded.unused, before = nn.Parameter(tensor([1, 2])), plain().detach()
    for policy in plain, padded:
        next(pg.ascend(KAKADE, policy, pg.AverageValue(0.5), updates=1, update=pg.NaturalGradient()))
    assert padded.unused.tolist() == [1, 2]
    assert torch.allclose(padded(), plain()) and not torch.allclose(plain(), before)


@pytest.mark.parametrize("loss", [pg.losses.reinforce, partial(pg.losses.importance, low=0.5)])
def test_an_action_that_only_the_behaviour_takes_adds_no_score(loss):
    grpo, pi = pg.GRPO(2, 1, loss=loss, behavior="uniform"), tensor([[1, 0], [0.3, 0.7]])
    ours, listed = (find(grpo, KAKADE, pi, TWO_STEPS) for find in (pg.estimator_moments, listed_moments))
    assert torch.allclose(ours.mean, listed.mean)
    assert torch.allclose(ours.total_variance, listed.total_variance)


def test_all_samples_has_the_objectives_gradient_by_the_transitions():
    transitions = tensor([[[0.3, 0.7], [0.6, 0.4]], [[0.9, 0.1], [0.5, 0.5]]]).requires_grad_()
    mdp = pg.TabularMDP.from_arrays(transitions, tensor([[1, 0], [0, 3]]), order="state-first")
    pi = tensor([[0.2, 0.8], [0.5, 0.5]])
    steps = pg.all_samples(mdp, pi, episodes=1, horizon=2)
    (found,) = torch.autograd.grad(steps.probabilities @ steps.rewards.sum((1, 2)), transitions)
    assert torch.allclose(found, torch.autograd.grad(TWO_STEPS(mdp, pi), transitions)[0])


def test_a_ratio_that_overflows_is_clipped():
    log_probs = torch.full((2, 200), -1.0, dtype=torch.float32, requires_grad=True)
    advantages = torch.tensor([[1.0], [0.0]]).expand(2, 200)
    terms = pg.losses.clipped(log_probs, log_probs.detach() - 0.5, advantages, torch.ones(2, 200), level="sequence")
    assert torch.allclose(terms, -1.2 * advantages)
    assert not torch.autograd.grad(terms.sum(), log_probs)[0].any()


def test_the_least_top_p_keeps_the_likeliest_action():
    assert pg.Behavior(top_p=math.ulp(1))([[0.6, 0.4]]).tolist() == [[1, 0]]

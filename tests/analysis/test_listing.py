"""One batch, sampled or listed: `all_samples`, and the three ways to an estimator's moments."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.analysis import listing

from support import close, gradient, masked, random_logits, random_mdp, tensor, think

TOTAL = pg.AverageValue(1)


def problem(seed):
    mdp = masked(random_mdp(seed, 2, 2, 2, 0.4, rewards=[0, 1, 3]), seed)
    return mdp, random_logits(mdp, seed).masked_fill(~mdp.allowed, -torch.inf)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.booleans())
def test_the_listed_batches_have_the_objective_and_its_gradient(seed, restarts):
    mdp, logits = problem(seed)
    mdp = mdp.continuing() if restarts else mdp

    def mean_return(pi):
        steps = pg.all_samples(mdp, pi, episodes=2, horizon=2, group_size=1 + seed % 2)
        close(steps.probabilities.sum(), 1)
        return steps.probabilities @ steps.rewards.sum(-1).mean(-1)

    close(mean_return(logits.softmax(-1)), pg.FiniteHorizon(2)(mdp, logits.softmax(-1)))
    close(gradient(mean_return, logits), gradient(partial(pg.FiniteHorizon(2), mdp), logits))


def test_each_sampled_batch_is_listed_and_comes_at_its_rate():
    mdp, pi = think()
    shape = {"episodes": 2, "horizon": 3}
    listed, drawn = pg.all_samples(mdp, pi, **shape), pg.sample(mdp, pi.expand(4000, -1, -1), **shape)
    names = "states", "actions", "rewards", "next_states", "terminated", "truncated", "mask", "log_probs"
    is_same = torch.stack([getattr(listed, name)[:, None] == getattr(drawn, name) for name in names]).all(0)
    counts, chances = is_same.flatten(2).all(-1).sum(1), listed.probabilities
    assert counts.sum() == 4000 and ((counts - 4000 * chances).abs() < 5 * (4000 * chances).sqrt()).all()
    close(listed.log_probs.sum((1, 2)).exp(), chances)


@pytest.mark.parametrize("first", [0, torch.nan])
def test_log_probs_are_safe_in_the_padding(first):
    mdp, pi = think()
    steps = pg.sample(mdp, [[0, 0.5, 0.5], [0.5, 0.5, 0]], episodes=8, horizon=3)
    pi[0, 0] = first
    logs = steps.log_probs_of(pi.requires_grad_())
    assert torch.autograd.grad(logs.sum(), pi)[0].isfinite().all() and not logs[~steps.mask].any()
    close(steps.log_probs, np.log(0.5) * steps.mask.double())
    close(logs[:, 0], pi[0, steps.actions[:, 0]].log())


def reinforce(mdp, pi, metric, *, generator, episodes):
    steps = pg.sample(mdp, pi, episodes=episodes, horizon=2, generator=generator)
    returns = (steps.rewards * 0.9 ** torch.arange(2.0).double()).flip(-1).cumsum(-1).flip(-1)
    return (returns * steps.log_probs_of(pi)).sum(-1).mean()


def dr_grpo(mdp, pi, metric, *, generator, episodes):
    steps = pg.sample(mdp, pi, episodes=episodes, group_size=episodes, horizon=2, generator=generator)
    returns = steps.rewards @ tensor([1, 0.9])
    return ((returns - returns.mean())[:, None] * steps.log_probs_of(pi)).sum() / steps.mask.sum()


def with_numpy(estimator):
    """The same estimator, in a form that `vmap` cannot take."""

    def looped(mdp, pi, metric, *, generator):
        objective = estimator(mdp, pi, metric, generator=generator)
        return objective * np.isfinite(objective.detach().numpy()).item()

    return looped


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_closed_forms_vmap_the_loop_and_sampling_agree(seed, is_grouped, is_network):
    (mdp, logits), metric = problem(seed), pg.FiniteHorizon(2, 0.9)
    policy = pg.LinearSoftmaxPolicy(random_logits(mdp, seed, batch=(3,)).movedim(0, -1), mdp.allowed)
    policy = policy if is_network else pg.SoftmaxPolicy.from_logits(logits)
    built_in = pg.GRPO(2, 1, standardize=False, divide="batch") if is_grouped else pg.Reinforce(2, baseline=False)
    own = partial(dr_grpo if is_grouped else reinforce, episodes=2)
    closed, mapped, looped = (pg.estimator_moments(e, mdp, policy, metric) for e in (built_in, own, with_numpy(own)))
    assert (closed.method, mapped.method) == ("closed form", "listing")
    for moments in (mapped, looped):
        close(moments.mean, closed.mean)
        close(moments.total_variance, closed.total_variance)
    total = sum(own(mdp, policy(), metric, generator=None) for _ in range(100)) / 100
    (sampled,) = torch.autograd.grad(total, list(policy.parameters()))
    assert (sampled - closed.mean).norm() <= 5 * (closed.total_variance / 100).sqrt() + 1e-12


def test_pieces_and_several_calls_need_no_loop(monkeypatch):
    def twice(*case, generator):
        return sum(reinforce(*case, generator=generator, episodes=count) for count in (1, 2))

    monkeypatch.setattr(listing, "_PIECE", 50)
    monkeypatch.setattr(listing.Loop, "piece", None)
    case = *think(), pg.AverageValue(0.9)
    found, one = pg.estimator_moments(twice, *case), pg.reinforce_moments(*case)
    close(found.mean, 2 * one.mean)
    close(found.total_variance, 1.5 * one.total_variance)


def test_what_vmap_would_get_wrong_is_looped_over():
    mdp, pi = think()
    policy = pg.SoftmaxPolicy.from_logits(pi.log().clamp(min=-5))
    policy.allowed = mdp.allowed

    def decayed(*case, generator, policy=policy):
        return reinforce(*case, generator=generator, episodes=1) - policy.logits.square().sum() / 2

    def hiding(*case, generator):
        objective = reinforce(*case, generator=generator, episodes=1)
        try:
            return objective * (2 + 0 * objective.item())
        except RuntimeError:
            return objective

    truth = pg.reinforce_moments(mdp, pi, pg.AverageValue(0.9)).mean
    for estimator in (decayed, partial(decayed, policy=policy)):  # the second is copied for each call
        close(pg.estimator_moments(estimator, mdp, policy, TOTAL).mean, truth - policy.logits)
        with pytest.raises(pg.InputError, match="other than by `pi`"):  # samples would miss that term
            pg.check_estimator(estimator, mdp, policy, TOTAL)
    close(pg.estimator_moments(hiding, mdp, pi, TOTAL).mean, 2 * truth)


def test_the_exact_gradient_has_no_variance_and_too_many_batches_are_refused():
    mdp, pi = think()
    moments = pg.estimator_moments(pg.exact, mdp, pi, TOTAL)
    close(moments.mean, [[0.06, -0.16, 0.1], [0.12, -0.12, 0]])
    assert moments.total_variance == 0 and moments.method == "closed form"
    tokens, pi = pg.make_mdp("pgtorch/Tokens-v0"), torch.full((21, 3), 1 / 3)
    with pytest.raises(pg.InputError, match="10,000,000"):
        pg.estimator_moments(partial(dr_grpo, episodes=20), tokens, pi, TOTAL)
    with pytest.raises(pg.InputError, match="34,171,875 batches"):
        pg.all_samples(tokens, pi, episodes=6, group_size=6, horizon=3)

"""GRPO's losses on another policy's episodes. `by_enumeration` is the definition, with no code of the package's."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch import losses
from pgtorch.analysis.door import listed_moments

from support import ROOT, close, masked, random_logits, random_mdp, tensor, think

TOTAL = pg.AverageValue(1)
RLOO = {"baseline": "leave-one-out", "standardize": False, "divide": None}
MU = tensor([[0.35, 0.45, 0.2], [0.48, 0.52, 0]])


def by_enumeration(factor, mu, by_length=False):
    """RLOO on one group of four in `think`, where factor(ratios, A) gives each step's k."""
    pi, mu = think()[1].numpy(), mu.numpy()
    episodes = [[(0, 0)], [(0, 1)], [(0, 2), (1, 0)], [(0, 2), (1, 1)]]
    chances, gradients = [], []
    for group in itertools.product(episodes, repeat=4):
        if chance := math.prod(mu[step] for episode in group for step in episode):
            rewards, total = np.array([episode[-1][1] == 0 for episode in group], float), np.zeros((2, 3))
            for episode, advantage in zip(group, rewards - (rewards.sum() - rewards) / 3, strict=True):
                factors = np.broadcast_to(factor(np.array([pi[x] / mu[x] for x in episode]), advantage), len(episode))
                for (s, a), k in zip(episode, factors, strict=True):
                    total[s] += k * advantage * (np.eye(3)[a] - pi[s]) / 4 / (len(episode) if by_length else 1)
            chances.append(chance)
            gradients.append(total)
    mean = np.tensordot(chances, gradients, 1)
    return mean, chances @ np.square(gradients - mean).sum((1, 2))


def cut(w, advantage, high):
    return w * ((w <= high) if advantage > 0 else (w >= 0.8))


CASES = {
    "reinforce": (losses.reinforce, {}, lambda r, _: 1, [-0.2007, 0.0068, 0.049104, 0.0479348080]),
    "token": (losses.importance, {}, lambda r, _: r, [-0.136, 0.07, 0.048, 0.0650091123]),
    "sequence": (losses.importance, {"level": "sequence"}, lambda r, _: r.prod(), [-0.16, 0.1, 0.12, 0.1059080575]),
    "truncated": (losses.importance, {"high": 2}, lambda r, _: r.clip(0, 2), [-0.13464, 0.0683, 0.048, 0.0494558403]),
    "CISPO": (
        losses.importance, {"high": 1.28}, lambda r, _: r.clip(0, 1.28), [-0.1326816, 0.065852, 0.048, 0.0319585909]
    ),
    "masked": (
        losses.importance, {"level": "sequence", "high": 3, "outside": "drop"},
        lambda r, _: r.prod() * (r.prod() <= 3), [-0.09352, 0.0169, 0.05352, 0.0421147320],
    ),
    "DAPO": (losses.clipped, {"high": 1.28}, partial(cut, high=1.28), [-0.082816, 0.00352, 0.026592, 0.0381729529]),
    "GSPO": (
        losses.clipped, {"level": "geometric"}, lambda r, a: cut(r.prod() ** (1 / len(r)), a, 1.2),
        [-0.1163353930, 0.0454192413, 0.0192969104, 0.0142247314],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_each_published_loss_on_one_small_task(name):
    loss, options, factor, figures = CASES[name]
    rule = RLOO | {"divide": "episode" if name == "GSPO" else None, "behavior": MU}
    mean, variance = by_enumeration(factor, MU, name == "GSPO")
    close([mean[0, 1], mean[0, 2], mean[1, 0], variance], figures, 1e-10)
    for own in (partial(loss, **options) if options else loss, lambda *given: loss(*given, **options)):
        moments = pg.estimator_moments(pg.GRPO(4, 1, loss=own, **rule), *think(), TOTAL)
        close(moments.mean, mean)
        close(moments.total_variance, variance)
        assert moments.method == "closed form"


def test_no_ratio_makes_up_for_an_answer_that_is_never_sampled():
    loss = partial(losses.importance, level="sequence")
    mean = pg.GRPO(4, 1, loss=loss, behavior=pg.Behavior(top_k=2), **RLOO).moments(*think(), TOTAL).mean
    close(mean, by_enumeration(lambda r, _: r.prod(), tensor([[0, 4 / 9, 5 / 9], [0.6, 0.4, 0]]))[0])
    close(mean.flatten()[[1, 2, 3]], [-2 / 15, 2 / 15, 0.12])


def test_the_slope_of_the_clip():
    ratios, advantages = tensor([[0.5, 1.5, 1.5, 0.5]]).requires_grad_(), tensor([[-1, 1, -1, 1]])
    losses.clipped(ratios.log(), torch.zeros(1, 4), advantages, torch.ones(1, 4)).sum().backward()
    close(-ratios.grad, [[0, 0, -1, 1]])


@pytest.mark.parametrize(
    "level", ["token", *(pytest.param(own, marks=pytest.mark.slow) for own in ("sequence", "geometric"))]
)
@pytest.mark.parametrize("kind", ["clamp", "drop", "clipped"])
@settings(max_examples=2)
@given(st.integers(0, 10**6))
def test_the_closed_form_is_that_of_listing_groups_and_of_sampling(kind, level, seed):
    random = np.random.default_rng([seed, len(kind), len(level)])
    mdp = masked(random_mdp(seed, 2, 2, 1, 0.4, rewards=[0, 1, 3]), seed)
    logits, other = (random_logits(mdp, seed + k).masked_fill(~mdp.allowed, -torch.inf) for k in (0, 1))
    loss = losses.clipped if kind == "clipped" else partial(losses.importance, outside=kind)
    estimator = pg.GRPO(
        *[(2, 1), (3, 1)][random.integers(2)], standardize=bool(random.integers(2)),
        divide=["episode", "batch", None][random.integers(3)], kl_term=["reward", "k2", "k3"][random.integers(3)],
        loss=partial(loss, level=level, low=0.7, high=1.5), behavior=other.softmax(-1),
    )  # fmt: skip
    metric, pi = pg.FiniteHorizon(2, 0.9, kl=0.3, final_values=[0, 2]), logits.softmax(-1)
    closed, listed = estimator.moments(mdp, pi, metric), listed_moments(estimator, mdp, pi, metric)
    close(closed.mean, listed.mean)
    close(closed.total_variance, listed.total_variance)
    copies = pg.SoftmaxPolicy.from_logits(logits.expand(200, -1, -1))
    estimator(mdp, copies(), metric).sum().backward()
    assert (copies.logits.grad.mean(0) - closed.mean).norm() <= 5 * (closed.total_variance / 200).sqrt() + 1e-12


def test_several_groups_and_a_network():
    mdp, _ = think()
    policy = pg.MLPPolicy(torch.eye(2), 3, 4, allowed=mdp.allowed)
    policy.outer.data.normal_()
    estimator = pg.GRPO(2, 2, divide="batch", loss=losses.clipped, behavior=MU)
    closed, listed = estimator.moments(mdp, policy, TOTAL), listed_moments(estimator, mdp, policy, TOTAL)
    close(closed.mean, listed.mean)
    close(closed.total_variance, listed.total_variance)


@pytest.mark.parametrize(
    ("loss", "method"),
    [
        (lambda new, old, a, mask: losses.clipped(new, old, a, mask) + 0.1 * (new - old) ** 2, "closed form"),
        (lambda new, old, a, mask: -a.clamp(max=0.4) * new, "listing"),
        (lambda new, old, a, mask: -a * a.abs() * new, "listing"),
        (lambda new, old, a, mask: -a * (a.abs() != 0.5) * new, "listing"),
        (lambda new, old, a, mask: -a * new / mask.sum(), "listing"),
        (lambda new, old, a, mask: -a * new * ((new - old).max() < 0.5), "listing"),
    ],
)
@pytest.mark.slow
def test_a_loss_of_another_form_is_listed(loss, method):
    estimator = pg.GRPO(3, 1, loss=loss, behavior=MU, **RLOO)
    moments, listed = estimator.moments(*think(), TOTAL), listed_moments(estimator, *think(), TOTAL)
    close(moments.mean, listed.mean)
    close(moments.total_variance, listed.total_variance)
    assert moments.method == method


def test_a_behavior_goes_stale_and_then_cools_and_cuts():
    first, second = tensor([[0.1, 0.2, 0.2, 0.5]]), tensor([[0.7, 0.1, 0.1, 0.1]])
    stale = pg.Behavior(sync_every=2)
    assert [stale(pi)[0, 0].item() for pi in (first, second, second, first, first)] == [0.1, 0.1, 0.7, 0.7, 0.1]
    close(pg.Behavior(temperature=0.5)(first), tensor([[1, 4, 4, 25]]) / 34)
    close(pg.Behavior(top_k=2)(first), tensor([[0, 2, 2, 5]]) / 9)
    close(pg.Behavior(top_p=0.5)(first), [[0, 0, 0, 1]])
    close(pg.Behavior(top_p=0.6)(first), tensor([[0, 2, 2, 5]]) / 9)
    close(pg.Behavior(temperature=0.5, top_k=3, top_p=0.75)(first), [[0, 0, 0, 1]])  # 25 of 33, but not of 34


def run_of(estimator, updates=12, policy=None, **options):
    mdp, pi = think()
    policy = policy or pg.SoftmaxPolicy.from_logits(pi.log())
    update, generator = torch.optim.SGD(policy.parameters(), 1), torch.Generator().manual_seed(0)
    metric = pg.AverageValue(1, kl=0.1)
    records = pg.ascend(
        mdp, policy, metric, updates=updates, estimator=estimator, update=update, generator=generator, **options
    )
    return list(records)


@pytest.mark.parametrize(
    "loss", [losses.clipped, partial(losses.importance, level="geometric", high=1.1, outside="drop")]
)
@pytest.mark.kernels
def test_it_is_replayed_by_default_and_logs_how_far_the_behavior_is(loss):
    make = lambda: pg.GRPO(4, 4, kl_term="k3", loss=loss, behavior=pg.Behavior(3, 0.8, 2, 0.99))  # noqa: E731
    replayed, eager = run_of(make()), run_of(make(), compile=False)
    assert replayed[-1].compiled and replayed[-1].logged["behavior_kl"] > 0
    close(replayed[-1].pi, eager[-1].pi)
    close(replayed[-1].logged["behavior_kl"], eager[-1].logged["behavior_kl"])


def test_expected_updates_move_the_behavior_on_and_moments_do_not():
    estimator = pg.GRPO(4, 1, loss=losses.clipped, behavior=pg.Behavior(3), **RLOO)
    estimator.moments(think()[0], MU, TOTAL)
    records = run_of(pg.expected(estimator), 5)
    for record, stale in zip(records, [0, 0, 0, 3, 3], strict=True):
        fixed = pg.GRPO(4, 1, loss=losses.clipped, behavior=records[stale].pi, **RLOO)
        close(record.gradient, fixed.moments(record.mdp, record.pi, record.metric).mean)
        assert (record.logged["behavior_kl"]() > 1e-9) == (record.update != stale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"behavior": [[0.5, 0.5]]}, r"behavior must have the shape of pi, \[2, 3\]"),
        ({"behavior": lambda pi: 2 * pi}, "behavior sums to 2"),
        ({"behavior": "greedy"}, "uniform or a function"),
        ({"behavior": pg.Behavior}, "Call it first"),
        ({"loss": lambda *given: losses.clipped(*given).mean()}, r"a number for each step.*not shape \[\]"),
        ({"loss": lambda new, *_: new.log()}, "NaN or infinite"),
        ({"loss": lambda new, *_: new.detach()}, "must depend on log_probs"),
        ({"loss": partial(losses.clipped, low=1.2, high=0.8)}, "low must be at most high"),
        ({"loss": partial(losses.importance, level="word")}, "level must be"),
    ],
)
def test_bad_input(options, message):
    for use in (pg.GRPO.__call__, pg.GRPO.moments):
        with pytest.raises(pg.InputError, match=message):
            use(pg.GRPO(**options), *think(), TOTAL)


def test_ppo_on_top_of_a_behavior_is_refused():
    mdp, pi = think()
    estimator, policy = pg.GRPO(behavior="uniform"), pg.SoftmaxPolicy.from_logits(pi.log())
    with pytest.raises(pg.InputError, match="PPO"):
        list(pg.ascend(mdp, policy, TOTAL, updates=1, estimator=estimator, update=pg.PPO()))


def ratio_of(new, old):
    return (new - old).exp()


GSPO, CISPO = partial(losses.clipped, level="geometric"), partial(losses.importance, high=1.28)
BUGS = {
    "a minimum before the advantage": lambda n, o, a, m: -torch.minimum(r := ratio_of(n, o), r.clamp(0.8, 1.2)) * a,
    "no minimum": lambda n, o, a, m: -ratio_of(n, o).clamp(0.8, 1.2) * a,
    "a maximum": lambda n, o, a, m: -torch.maximum((r := ratio_of(n, o)) * a, r.clamp(0.8, 1.2) * a),
}


@pytest.mark.slow
def test_the_manuals_test_catches_each_planted_bug():
    page = (ROOT / "docs/language-models.md").read_text()
    exec(
        page.split("## Testing your own loss")[1].split("```python")[1].split("```")[0],
        own := {"pg": pg, "torch": torch},
    )
    agrees, advantages, ppo = own["agrees"], own["my_advantages"], own["my_loss"]
    assert not any(agrees(advantages, bug, losses.clipped) for bug in BUGS.values())
    assert agrees(advantages, lambda n, o, a, m: -ratio_of(n, o).clamp(max=1.28).detach() * a * n, CISPO)
    assert not agrees(advantages, lambda n, o, a, m: -ratio_of(n, o).clamp(max=1.28) * a * n, CISPO)

    assert agrees(advantages, lambda n, o, a, m: ppo((n - o).sum(-1, True) / m.sum(-1, True), 0, a, m), GSPO)
    assert not agrees(advantages, lambda n, o, a, m: ppo((n - o).mean(-1, True), 0, a, m), GSPO)
    assert not agrees(lambda rewards: 2 * (rewards - rewards[0]), losses.reinforce, losses.reinforce)
    assert not agrees(lambda rewards: rewards - rewards[0], ppo, losses.clipped)

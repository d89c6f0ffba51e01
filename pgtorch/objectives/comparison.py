"""Exact advantages, from differences of values, so that they hold where the values themselves are huge."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch.mdp import TabularMDP
from pgtorch.metrics import Metric, discount_of
from pgtorch.objectives.chain import Chain, entropies, plain_policies
from pgtorch.values import restore_batch

#: Differences below this share of the numbers that made them are taken for rounding.
NOISE = 1e-13


class Comparison(NamedTuple):
    """The actions of each state, set against a policy."""

    advantage: Tensor  # [B, S, A], with mean 0 under the policy
    noise: Tensor  # [B, S, A], the size up to which an advantage may be rounding
    values: Tensor  # [B, S + 1]


@torch.no_grad()
def compare(mdp: TabularMDP, pi: Tensor, gamma: float | None, entropy: float) -> tuple[Comparison | None, Comparison]:
    """How actions change the gain, if several closed classes let them, and then the value or (γ = None) the bias."""
    chain = Chain(mdp, pi, "long run" if gamma is None else gamma, entropy)
    chain = chain.anchored() if gamma is None else chain
    head, own = torch.from_numpy(chain.graph.head[: len(mdp.pair)]), chain.pi
    paid = pad((own * chain.expected(chain.reward.abs())).sum(-1) + entropy * entropies(own), (0, 1))

    def around(sources: Tensor) -> Tensor:
        """For each outcome, the values of `sources` at both its ends."""
        values = chain.system.values(sources)
        return values[:, head] + values[:, chain.state]

    def comparison(sources: Tensor, terms: Tensor, sizes: Tensor) -> Comparison:
        """From each outcome's term of q, and the size of the numbers that made it."""
        q, noise = chain.expected(terms), NOISE * chain.expected(sizes)
        q = q - q.gather(-1, own.argmax(-1, True))
        noise = noise + (own * noise).sum(-1, True) + 1e-300
        return Comparison(q - (own * q).sum(-1, True), noise, chain.system.values(sources))

    by_gain = None
    if gamma is None and ((chain.root == chain.nodes) & chain.is_state).sum(-1).max() > 1:
        gains = chain.gain_sources(chain.rewards())
        steps = chain.steps(gains)
        steps = torch.where(steps.abs() > NOISE * around(chain.gain_sources(paid)), steps, 0)
        by_gain = comparison(gains, steps, steps.abs())
    if gamma is None:
        sources, floor = chain.bias_sources, paid.amax(-1, True)
    else:
        sources = chain.rewards()
        floor = around(torch.where(chain.closed, 0, paid)) if gamma == 1 else (1 - gamma) * around(paid)
    steps = chain.steps(sources)
    return by_gain, comparison(sources, chain.reward + steps, chain.reward.abs() + steps.abs() + floor.clamp(max=1e300))


def advantages(mdp: TabularMDP, pi: Tensor, metric: Metric) -> Tensor:
    """A_π(s, a): q_π, with the metric's entropy bonus, less its mean under π. It carries no derivative.

    In the long run q_π is differential, except in states whose actions choose between classes of unequal gain:
    there it is that gain.
    """
    by_gain, by_value = compare(mdp, plain_policies(mdp, pi), discount_of(metric), metric.entropy)
    if by_gain is None:
        return restore_batch(pi, by_value.advantage)
    decided = (by_gain.advantage.abs() > by_gain.noise).any(-1, True)
    return restore_batch(pi, torch.where(decided, by_gain.advantage, by_value.advantage))

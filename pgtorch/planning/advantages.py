"""Exact advantages, from differences of values, so that they hold where the values themselves are huge."""

from typing import NamedTuple

import torch
from torch import Tensor

from pgtorch.mdp import TabularMDP
from pgtorch.metrics import Metric, discount_of
from pgtorch.solver.chain import Chain, checked
from pgtorch.values import like

#: Differences below this share of the numbers that made them are taken for rounding.
NOISE = 1e-13


class Comparison(NamedTuple):
    """The actions of each state, set against a policy."""

    advantage: Tensor  # [B, S, A], with mean 0 under the policy
    noise: Tensor  # [B, S, A], the size up to which an advantage may be rounding
    values: Tensor  # [B, S + 1]


@torch.no_grad()
def compare(
    mdp: TabularMDP, pi: Tensor, gamma: float | None, entropy: float
) -> tuple[Comparison | None, Comparison]:
    """How actions change the gain, if several closed classes let them, and then the value or (γ = None) the bias."""
    chain = Chain(mdp, pi, "long run" if gamma is None else gamma, entropy)
    scale = float(chain.reward.abs().max()) + entropy

    def comparison(sources: Tensor, rewards: Tensor | float, steps: Tensor, floor: float) -> Comparison:
        q, values = chain.expected(rewards + steps), chain.system.values(sources)
        q = q - q.gather(-1, chain.pi.argmax(-1, True))
        size = (
            chain.expected(abs(rewards) + steps.abs())
            + floor
            + (1 - chain.gamma) * values[:, :-1, None].abs().nan_to_num()
        )
        return Comparison(q - (chain.pi * q).sum(-1, True), NOISE * size + 1e-300, values)

    if gamma is not None:
        rewards = chain.rewards()
        return None, comparison(rewards, chain.reward, chain.steps(rewards), scale if gamma == 1 else 0.0)
    chain = chain.anchored()
    gains, surplus = chain.gain_and_bias_sources()
    by_gain = None
    if ((chain.root == chain.nodes) & chain.is_state).sum(-1).max() > 1:
        steps = chain.steps(gains)
        by_gain = comparison(gains, 0.0, torch.where(steps.abs() > NOISE * scale, steps, 0), 0.0)
    return by_gain, comparison(surplus, chain.reward, chain.steps(surplus), scale)


def advantages(mdp: TabularMDP, pi: Tensor, metric: Metric) -> Tensor:
    """A_π(s, a): q_π, with the metric's entropy bonus, less its mean under π. It carries no derivative.

    In the long run q_π is differential, except in states whose actions choose between classes of unequal gain:
    there it is that gain.
    """
    by_gain, by_value = compare(mdp, checked(mdp, pi).detach().cpu(), discount_of(metric), metric.entropy)
    if by_gain is None:
        return like(pi, by_value.advantage)
    decided = (by_gain.advantage.abs() > by_gain.noise).any(-1, True)
    return like(pi, torch.where(decided, by_gain.advantage, by_value.advantage))

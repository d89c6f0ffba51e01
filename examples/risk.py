"""Objectives that depend on the whole distribution of the return. Each is a few lines, and has an exact gradient.

python -m pgtorch.train --env FrozenLake-v1 --metric risk:pass_at_k --metric-kwargs k=8
"""

import torch

import pgtorch as pg


def mean_less_variance(mdp, pi, aversion=1.0, time_limit=100):
    found = pg.return_distribution(mdp, pi, pg.FiniteHorizon(time_limit))
    mean = found.probabilities @ found.returns
    return mean - aversion * (found.probabilities @ found.returns**2 - mean**2)


def cvar(mdp, pi, share=0.5, time_limit=100):
    """The conditional value at risk: the mean of the worst `share` of the episodes."""
    found = pg.return_distribution(mdp, pi, pg.FiniteHorizon(time_limit))
    return _increments(found.probabilities.cumsum(-1).clamp(max=share) / share) @ found.returns


def pass_at_k(mdp, pi, k=8, time_limit=100):
    """The probability that one of k episodes from the same first state earns more than 0."""
    total = 0
    for state in mdp.initial.nonzero().flatten().tolist():
        found = pg.return_distribution(mdp, pi, pg.FiniteHorizon(time_limit, weights=state))
        total = total + mdp.initial[state] * (1 - found.probabilities[..., found.returns <= 0].sum(-1) ** k)
    return total


def best_of_n(mdp, pi, n=4, time_limit=100):
    """The mean of the largest of n independent returns."""
    found = pg.return_distribution(mdp, pi, pg.FiniteHorizon(time_limit))
    return _increments(found.probabilities.cumsum(-1) ** n) @ found.returns


def _increments(cumulative):
    return torch.nn.functional.pad(cumulative, (1, 0)).diff()


def main():
    """Arm 0 always pays 1, and arm 1 pays 4 or 0. Gives the probability of arm 1 after training by each objective."""
    arms = pg.TabularMDP.from_outcomes([0, 0, 0], [0, 1, 1], [1, 0.4, 0.6], [0, 0, 0], [1, 4, 0], [1, 1, 1], [1])
    chances = {}
    for objective in (mean_less_variance, cvar, pass_at_k, best_of_n):
        policy = pg.SoftmaxPolicy(1, 2)
        *_, last = pg.ascend(arms, policy, objective, updates=200)
        chances[objective.__name__] = round(float(last.pi[0, 1]), 2)
    return chances


if __name__ == "__main__":
    print(main())

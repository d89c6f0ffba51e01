"""A policy and an update of your own: the probabilities are the parameters, and each step is projected back.

python -m pgtorch.train --policy projected:Direct --optimizer projected:step --lr 0.5
"""

import torch

import pgtorch as pg


class Direct(torch.nn.Module):
    def __init__(self, mdp):
        super().__init__()
        self.pi = torch.nn.Parameter(torch.ones(mdp.n_states, mdp.n_actions, dtype=torch.float64) / mdp.n_actions)

    def forward(self):
        return self.pi


def step(policy, record, lr=0.5):
    """The nearest distribution lowers each entry by one threshold, and clips it at 0."""
    target = policy.pi + lr * record.gradient
    descending = target.sort(descending=True).values
    thresholds = (descending.cumsum(-1) - 1) / torch.arange(1, target.shape[-1] + 1)
    policy.pi.copy_((target - thresholds.amax(-1, keepdim=True)).clamp(min=0))


def main():
    mdp, metric = pg.make_mdp("pgtorch/GridWorld-v0"), pg.AverageValue(0.9)
    *_, last = pg.ascend(mdp, Direct(mdp), metric, updates=1000, update=step)
    return last.objective.item(), pg.optimum(mdp, metric).value


if __name__ == "__main__":
    print("{:.6f} of {:.6f}".format(*main()))

"""The bias and the noise of GPOMDP, in a set-up after Baxter, Bartlett and Weaver (2001).

GPOMDP estimates the gradient of the average reward by REINFORCE with later rewards faded by β. The policy sees two
features of each of three states, and arriving in the third state pays 1.
"""

import math

import matplotlib.pyplot as plt
import torch

import pgtorch as pg

FROM_A_OR_C, FROM_B = [[0, 0.8, 0.2], [0, 0.2, 0.8]], [[0.8, 0, 0.2], [0.2, 0, 0.8]]
MDP = pg.TabularMDP.from_arrays([FROM_A_OR_C, FROM_B, FROM_A_OR_C], [[0.2, 0.8]] * 3)
SEEN = torch.tensor([[12, 6], [6, 12], [5, 5]], dtype=torch.float64) / 18
STEPS = 10_000


def main():
    policy = pg.LinearSoftmaxPolicy(torch.einsum("ab,sf->sabf", torch.eye(2).double(), SEEN).flatten(2))
    policy.weights.data = torch.tensor([1.0, 1, -1, -1]).double()  # two for each action
    reward = pg.average_reward(MDP, policy())
    (truth,) = torch.autograd.grad(reward, policy.weights)
    decays, bias, noise = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95], [], []
    for decay in decays:
        endless, cut = (
            pg.reinforce_moments(MDP, policy, pg.AverageReward(), trace_decay=decay, horizon=steps)
            for steps in (math.inf, STEPS)
        )
        bias.append(float((endless.mean - truth).norm() / truth.norm()))
        noise.append(float(cut.total_variance.sqrt() / truth.norm()))
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.semilogy(decays, bias, "o-", color="#0072B2", label="bias, however long it runs")
    axes.semilogy(decays, noise, "s-", color="#E69F00", label=f"noise after {STEPS:,} steps")
    axes.set(xlabel="Trace decay β", ylabel="Error over the gradient's norm")
    axes.legend(frameon=False)
    figure.savefig("gpomdp.png", dpi=110)
    return reward.item(), bias, noise


if __name__ == "__main__":
    print(main())

"""A controller with memory on the Tiger problem, whose state is hidden (Kaelbling, Littman and Cassandra, 1998).

A tiger is behind one of two doors. Listening costs 1, and tells the right door with probability 0.85. Opening a door
pays 10, or −100 if it is the tiger's, and then the tiger is placed afresh.

The controller sees its own memory and the last observation, and chooses an action and its next memory. That is a
policy on the MDP of (tiger, observation, memory) whose rows are the same for both places of the tiger.
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import torch

import pgtorch as pg

LISTEN, OPTIMUM = 2, 4063900 / 209789  # the best policy listens until one door leads by two


def product_mdp(memories):
    def number(tiger, heard, memory):
        return (2 * tiger + heard) * memories + memory

    outcomes = []
    for tiger, heard, memory, action, kept in itertools.product(*map(range, (2, 2, memories, 3, memories))):
        for placed, told in itertools.product(range(2), repeat=2):
            if action == LISTEN:
                chance, reward = (placed == tiger) * (0.85 if told == tiger else 0.15), -1
            else:
                chance, reward = 0.25, -100 if action == tiger else 10
            pair = number(tiger, heard, memory), action * memories + kept
            outcomes.append((*pair, chance, number(placed, told, kept), reward, False))
    return pg.TabularMDP.from_outcomes(*zip(*outcomes, strict=True), initial=np.tile(np.eye(1, memories)[0], 4) / 4)


class Controllers(torch.nn.Module):
    """Several at once, from random logits."""

    def __init__(self, count, memories):
        super().__init__()
        shape, generator = (count, 2 * memories, 3 * memories), torch.Generator().manual_seed(0)
        self.logits = torch.nn.Parameter(torch.randn(shape, dtype=torch.float64, generator=generator))

    def forward(self):
        return self.logits.softmax(-1).repeat(1, 2, 1)  # the same rows wherever the tiger is


def main(starts=60, updates=3000):
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    finals = {}
    for memories, colour, label in ((4, "#0072B2", "four memory states"), (1, "#E69F00", "no memory")):
        policy = Controllers(starts, memories)
        adam = torch.optim.Adam(policy.parameters(), lr=0.1, betas=(0.9, 0.9), eps=1e-30)
        records = pg.ascend(product_mdp(memories), policy, pg.AverageValue(0.95), updates=updates, update=adam, every=5)
        counts, values = zip(*((record.update, record.objective) for record in records), strict=True)
        axes.plot(counts, torch.stack(values), color=colour, linewidth=0.8, alpha=0.5)[0].set_label(label)
        finals[memories] = values[-1]
    axes.axhline(OPTIMUM, color="black", linestyle="--", label="the optimum")
    axes.set(xlabel="Updates", ylabel="Discounted return", xscale="log", xlim=(20, updates), ylim=(-60, 25))
    axes.legend(frameon=False, loc="lower right")
    figure.savefig("tiger.png", dpi=110)
    return finals


if __name__ == "__main__":
    finals = main()
    print(f"With memory, {(finals[4] > OPTIMUM - 1e-3).sum()} of {len(finals[4])} runs reach {OPTIMUM:.4f}.")
    print(f"Without, the best reaches {finals[1].max():.4f}.")

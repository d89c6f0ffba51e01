"""Clipped PPO can settle on middling arms of a wide bandit. After Hsu, Mendler-Dünner and Hardt (2020)."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import torch

import pgtorch as pg

DRAWN = torch.randn(99, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MEANS = torch.cat([torch.ones(1), 0.5 + 0.1 * DRAWN[:49], 0.1 * DRAWN[49:]])  # the best arm, middling ones, poor ones
BANDIT, METRIC = pg.TabularMDP.from_arrays(torch.ones(1, 100, 1), MEANS[None]), pg.AverageValue(0)


def pulls(mdp, pi, metric, *, generator):
    """32 rewards, which PPO standardises into advantages."""
    arms = torch.multinomial(pi[0].detach(), 32, replacement=True, generator=generator)
    rewards = MEANS[arms] + 0.001 * torch.randn(32, generator=generator)
    samples = SimpleNamespace(states=torch.zeros_like(arms), actions=arms, advantages=rewards)
    return pg.Estimate((rewards * pi[0, arms].log()).mean(), env_steps=32, samples=samples)


def policies(estimator, seed):
    """The chances of the arms after 0 to 50 rounds."""
    parts = {"estimator": estimator, "update": pg.PPO(lr=0.1, clip=0.2, epochs=10, minibatches=1, normalize=True)}
    generator = torch.Generator().manual_seed(seed)
    records = pg.ascend(BANDIT, pg.SoftmaxPolicy(1, 100), METRIC, updates=51, generator=generator, **parts)
    return torch.cat([record.pi for record in records])


def main(runs=400):
    chances = torch.stack([policies(pulls, seed) for seed in range(runs)])
    stuck = (chances[:, -1, 1:50].sum(-1) > 0.95).double().mean().item()
    sampled, exact = chances @ MEANS, policies(pg.exact, 0) @ MEANS
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.plot(sampled[:40].T, color="#E69F00", linewidth=0.7, alpha=0.7)[0].set_label("32 pulls a round")
    axes.plot(exact, color="#0072B2", linewidth=2, label="exact expectations")
    axes.set(xlabel="Rounds", ylabel="Mean reward", title=f"{stuck:.0%} of {runs} runs stick (40 are drawn)")
    axes.legend(frameon=False)
    figure.savefig("hsu.png", dpi=110)
    return stuck, exact[-1].item()


if __name__ == "__main__":
    print(main())

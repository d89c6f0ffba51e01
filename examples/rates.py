"""How fast the gap closes on a bandit: as 1/t by plain ascent, and geometrically by two other methods."""

import matplotlib.pyplot as plt
import numpy as np
import torch

import pgtorch as pg

BANDIT = pg.TabularMDP.from_arrays([[[1], [1], [1]]], [[1, 0.9, 0.1]])


def gaps(metric, make_update, last):
    """The gap after 1, 2, … updates, at counts that grow by a tenth, up to `last`."""
    policy, best, found, done = pg.SoftmaxPolicy(1, 3), pg.optimum(BANDIT, metric).value, {}, 0
    update = make_update(policy)
    for count in np.unique(np.geomspace(1, last, round(24 * np.log10(last)) + 1).round().astype(int)).tolist():
        for _ in pg.ascend(BANDIT, policy, metric, updates=count - done, update=update, every=count):
            pass
        found[count], done = best - metric(BANDIT, policy()).item(), count
    return found


def main(updates=10**7):
    def plain(policy):
        return torch.optim.SGD(policy.parameters(), lr=0.4)

    curves = {
        "plain": gaps(pg.AverageValue(0), plain, updates),
        "with entropy, τ = 0.2": gaps(pg.AverageValue(0, entropy=0.2), plain, 100_000),
        "natural": gaps(pg.AverageValue(0), lambda policy: pg.NaturalGradient(0.4), 1000),
    }
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for (name, curve), colour in zip(curves.items(), ("#0072B2", "#E69F00", "#009E73"), strict=True):
        axes.loglog(*np.transpose([point for point in curve.items() if point[1] > 1e-14]), color=colour, label=name)
    axes.loglog([30, updates], [5 / 3 / 30, 5 / 3 / updates], "k--", linewidth=1, label="5 / (3t)")
    axes.set(xlabel="Updates t", ylabel="Gap to the optimum")
    axes.legend(frameon=False)
    figure.savefig("rates.png", dpi=110)
    return curves


if __name__ == "__main__":
    main()

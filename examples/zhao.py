"""Zhao's value tables, and what each choice of weights does to training.  python examples/zhao.py"""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg


def main(out="zhao.png", updates=1000):
    mdp, everywhere = pg.make_mdp("pgtorch/GridWorld-v0"), pg.AverageValue(0.9, "uniform")
    best = pg.optimum(mdp, everywhere)
    tables = {
        "Uniform policy": pg.state_values(mdp, pg.SoftmaxPolicy(25, 5)().detach(), 0.9),
        "Optimal policy": pg.state_values(mdp, best.policy, 0.9),
    }
    plt.style.use("tableau-colorblind10")
    figure, (*panels, own, whole) = plt.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
    for axes, (title, values) in zip(panels, tables.items(), strict=True):
        axes.imshow(values.view(5, 5).numpy(), cmap="Blues", alpha=0.6)
        axes.set(title=title, xticks=[], yticks=[])
        for state, value in enumerate(values):
            axes.text(state % 5, state // 5, f"{value:.1f}", ha="center", va="center")

    gaps = {}
    styles = {"uniform": {}, 0: {"linestyle": "--"}, "stationary": {"linewidth": 6, "alpha": 0.6, "zorder": 1}}
    for weights, style in styles.items():
        metric = pg.AverageValue(0.9, weights)
        pi = torch.stack([record.pi for record in pg.ascend(mdp, pg.SoftmaxPolicy(25, 5), metric, updates=updates)])
        gaps[weights] = pg.optimum(mdp, metric).value - metric(mdp, pi), best.value - everywhere(mdp, pi)
        for axes, gap in zip((own, whole), gaps[weights], strict=True):
            axes.semilogy(gap.clamp(min=1e-14), label="state 0" if weights == 0 else weights, **style)
    own.set(title="Gap in the metric that is trained", xlabel="Updates")
    whole.set(title="Gap averaged over all states", xlabel="Updates")
    whole.legend(title="weights")
    figure.savefig(out, dpi=100)
    return tables, gaps


if __name__ == "__main__":
    main()

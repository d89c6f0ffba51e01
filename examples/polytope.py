"""Dadashi's value polytope, and the paths of three kinds of ascent in it.  python examples/polytope.py"""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg

STARTS = [(5, -5), (-1, -5), (-1, 0)]  # the logit of action 0 in each state


def main(out="polytope.png", updates=3000):
    mdp, generator = pg.make_mdp("pgtorch/Dadashi-v0"), torch.Generator().manual_seed(0)
    chances = torch.rand(50_000, 2, generator=generator, dtype=torch.float64).mul(torch.pi / 2).sin().square()
    cloud = pg.state_values(mdp, torch.stack([chances, 1 - chances], -1), 0.9)
    vertices = pg.state_values(mdp, torch.eye(2).double()[torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])], 0.9)
    methods = {
        "Plain gradient": (0, lambda policy: torch.optim.SGD(policy.parameters(), 0.1)),
        "With entropy, τ = 0.1": (0.1, lambda policy: torch.optim.SGD(policy.parameters(), 0.1)),
        "Natural gradient": (0, lambda _: pg.NaturalGradient(0.01)),
    }
    plt.style.use("tableau-colorblind10")
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    paths = {}
    for axes, (name, (entropy, make_update)) in zip(panels, methods.items(), strict=True):
        policy = pg.SoftmaxPolicy.from_logits([[[first, 0], [second, 0]] for first, second in STARTS])
        records = pg.ascend(
            mdp, policy, pg.AverageValue(0.9, entropy=entropy), updates=updates, update=make_update(policy)
        )
        paths[name] = pg.state_values(mdp, torch.stack([record.pi for record in records], 1), 0.9)
        axes.plot(*cloud.T, ".", color="0.88", markersize=2)
        axes.plot(*vertices.T, "k^")
        for path, start, colour in zip(paths[name], STARTS, ("C0", "C1", "C3"), strict=True):
            axes.plot(*path.T, "-o", color=colour, markevery=25, markersize=4, label=f"from {start}")
        axes.set(title=name, xlabel="v(state 0)")
    panels[0].set_ylabel("v(state 1)")
    panels[0].legend(title="A dot every 25 updates")
    figure.savefig(out, dpi=100)
    return vertices, paths


if __name__ == "__main__":
    main()

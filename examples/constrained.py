"""Primal-dual natural gradient: reach the target, while entering forbidden cells no more than a limit allows."""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg

LIMIT = 0.1  # discounted entries


def main(updates=4000):
    world = pg.make_mdp("pgtorch/GridWorld-v0", {"reward_forbidden": 0})
    forbidden = {"reward_forbidden": 1, "reward_target": 0, "reward_boundary": 0}
    cost = pg.make_mdp("pgtorch/GridWorld-v0", forbidden).to_arrays().rewards
    costly, metric = world.replace(rewards=cost), pg.AverageValue(0.9)
    best = pg.optimum(world, metric, costs=cost[None], limits=[LIMIT])

    logits, multiplier, history = torch.zeros(25, 5, dtype=torch.float64), 0.0, []
    visits = torch.zeros_like(logits)
    for update in range(updates):
        pi = logits.softmax(-1)
        value, spent = metric(world, pi).item(), metric(costly, pi).item()
        history.append((value, spent, multiplier))
        visits += (update >= updates // 2) * pg.discounted_occupancy(world, pi, 0.9)[:, None] * pi
        logits += 0.5 * (pg.advantages(world, pi, metric) - multiplier * pg.advantages(costly, pi, metric))
        logits = (logits - logits.amax(-1, keepdim=True)).clamp(min=-15)  # so that no action is lost for good
        multiplier = max(multiplier + 0.1 * (spent - LIMIT), 0.0)

    iterates = torch.tensor(history)
    sums = iterates.cumsum(0)
    half = torch.arange(updates) // 2
    averages = (sums - sums[half] + iterates[half]) / (torch.arange(updates) - half + 1)[:, None]
    optimal = best.value, LIMIT, best.multipliers.item()
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for k, (axes, name) in enumerate(zip(panels, ("Value", "Cost", "Multiplier"), strict=True)):
        axes.plot(iterates[:, k], color="#56B4E9", linewidth=0.7, label="iterates")
        axes.plot(averages[:, k], color="#0072B2", label="mean of the latter half")
        axes.axhline(optimal[k], color="black", linestyle="--", linewidth=1, label="linear program")
        axes.set(xlabel="Updates", title=name)
    panels[0].set_ylim(best.value - 1, best.value + 1)
    panels[1].set_ylim(0, 5 * LIMIT)
    panels[2].legend(frameon=False)
    figure.savefig("constrained.png", dpi=100)
    learned = visits / visits.sum(-1, keepdim=True)  # the one policy that does what the iterates do on average
    for name, pi in (("learned", learned), ("optimal", best.policy)):
        pg.plot_policy(world, pi).savefig(f"constrained_{name}.png")
    return (metric(world, learned).item(), metric(costly, learned).item(), averages[-1, 2].item()), optimal


if __name__ == "__main__":
    print(*main(), sep="\n")

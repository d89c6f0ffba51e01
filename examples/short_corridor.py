"""Sutton and Barto's short corridor, by REINFORCE with and without a baseline.  python examples/short_corridor.py"""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg


class Aliased(torch.nn.Module):
    """A batch of policies that act alike in all three states, and go right with the chances `right`."""

    def __init__(self, right):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.stack([1 - right, right], -1).double().log())

    def forward(self):
        return self.logits.softmax(-1)[:, None].expand(-1, 3, -1)


def main(out="short_corridor.png", runs=100, episodes=1000):
    mdp, total = pg.make_mdp("pgtorch/ShortCorridor-v0"), pg.AverageValue(gamma=1)
    right = torch.linspace(0.04, 0.96, 461, dtype=torch.float64)
    values = total(mdp, Aliased(right)()).detach()
    plt.style.use("tableau-colorblind10")
    figure, (landscape, learning) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    landscape.plot(right, values)
    landscape.plot(right[values.argmax()], values.max(), "ko")
    landscape.set(xlabel="Chance of going right", ylabel="Total reward")
    landscape.set_title(f"Best: {values.max():.2f} at {right[values.argmax()]:.3f}")

    curves = {}
    for baseline, power in ((False, 13), (True, 9)):
        policy, estimator = Aliased(torch.full((runs,), 0.05)), pg.Reinforce(1, horizon=1000, baseline=baseline)
        generator, update = torch.Generator().manual_seed(0), torch.optim.SGD(policy.parameters(), 2**-power)
        records = pg.ascend(
            mdp, policy, total, updates=episodes, estimator=estimator, update=update, generator=generator
        )
        worth = torch.stack([total(mdp, record.pi) for record in records])
        # Quartiles, since one run that a long episode throws to a nearly certain action would swamp a mean.
        low, curves[baseline], high = worth.quantile(torch.tensor([0.25, 0.5, 0.75]).double(), 1).numpy()
        learning.plot(curves[baseline], label=f"{'with' if baseline else 'no'} baseline, step $2^{{-{power}}}$")
        learning.fill_between(range(episodes), low, high, alpha=0.25)
    learning.axhline(values.max(), color="black", linestyle=":", label="best aliased policy")
    learning.set(xlabel="Episodes", title=f"Exact total reward, quartiles of {runs} runs")
    learning.legend()
    figure.savefig(out, dpi=100)
    return float(right[values.argmax()]), float(values.max()), curves


if __name__ == "__main__":
    main()

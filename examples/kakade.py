"""Kakade's plateau: plain against natural ascent of the average reward.  python examples/kakade.py"""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg


def main(out="kakade.png", stride=0.01):
    mdp, metric = pg.make_mdp("pgtorch/Kakade-v0"), pg.AverageReward()
    first = torch.tensor([[0.8, 0.2], [0.2, 0.8]], dtype=torch.float64)  # so d = (0.8, 0.2)
    plt.style.use("tableau-colorblind10")
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    curves = {}
    for name, direction in (("plain", "gradient"), ("natural", "advantages")):
        times, rewards = [0.0], []

        def follow(policy, record, direction=direction, times=times):
            """Follow dθ/dt = direction in strides of one length, so that a long plateau takes few updates."""
            velocity = getattr(record, direction)
            policy.logits += stride * velocity / velocity.norm()
            times.append(times[-1] + stride / float(velocity.norm()))

        for record in pg.ascend(mdp, pg.SoftmaxPolicy.from_logits(first.log()), metric, updates=20_000, update=follow):
            rewards.append(float(record.objective))
            if rewards[-1] > 1.999:
                break
        curves[name] = torch.tensor(times[:-1]), torch.tensor(rewards)
        axes.semilogx(times[1:-1], rewards[1:], label=f"{name} gradient")
    axes.set(xlabel="Time (learning rate × updates)", ylabel="Average reward")
    axes.legend()
    figure.savefig(out, dpi=100)
    return curves


if __name__ == "__main__":
    main()

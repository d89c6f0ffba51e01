"""Off-policy actor-critic climbs the wrong way when two states look alike. After Imani, Graves and White (2018)."""

import matplotlib.pyplot as plt
import torch

import pgtorch as pg

# State 0 leads to 1 or 2. Those pay (2, 0) and (0, 1), and end.
OUTCOMES = [
    (0, 0, 1, 1, 0, 0),
    (0, 1, 1, 2, 0, 0),
    (1, 0, 1, 1, 2, 1),
    (1, 1, 1, 1, 0, 1),
    (2, 0, 1, 2, 0, 1),
    (2, 1, 1, 2, 1, 1),
]
MDP = pg.TabularMDP.from_outcomes(*zip(*OUTCOMES, strict=True), initial=[1, 0, 0])
BEHAVIOR = [[0.25, 0.75]] * 3
METRIC = pg.AverageValue(1, weights=pg.stationary_distribution(MDP, BEHAVIOR))


def true_gradient(policy):
    return torch.autograd.grad(METRIC(MDP, policy()), policy.weights)[0]


def semi_gradient(policy):
    """One step from the behaviour's states, with the true action values as the critic."""
    critic = pg.action_values(MDP, policy(), 1)
    return pg.actor_critic_moments(MDP, policy, METRIC, action_critic=critic, behavior=BEHAVIOR, horizon=1).mean


def main(updates=400):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    findings = {}
    for name, gradient, colour in (
        ("true gradient", true_gradient, "#0072B2"),
        ("semi-gradient", semi_gradient, "#E69F00"),
    ):
        policy = pg.LinearSoftmaxPolicy([[[1, 0], [0, 0]], [[0, 1], [0, 0]], [[0, 1], [0, 0]]])  # 1 and 2 share a logit
        policy.weights.data += torch.tensor(9.0, dtype=torch.float64).log()
        first, history = gradient(policy)[1].item(), []
        for _ in range(updates):
            history.append((METRIC(MDP, policy()).item(), policy()[1, 0].item()))
            policy.weights.data += 8 * gradient(policy)
        values, chances = zip(*history, strict=True)
        left.plot(values, color=colour, label=name)
        right.plot(chances, color=colour)
        findings[name] = values[0], first, values[-1]
    left.set(xlabel="Updates", ylabel="Objective", xscale="symlog", xlim=(0, updates))
    right.set(xlabel="Updates", ylabel="Chance of action 0 in states 1 and 2", xscale="symlog", xlim=(0, updates))
    left.legend(frameon=False)
    figure.savefig("imani.png", dpi=110)
    return findings


if __name__ == "__main__":
    print(main())

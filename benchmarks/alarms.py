"""How often `check_estimator` calls an unbiased estimator biased, in 2,000 checks."""

from functools import partial

import torch

import pgtorch as pg

CASES = [  # world, episodes in a call, calls in a check
    ("FrozenLake-v1", 1, 200),
    ("FrozenLake-v1", 4, 100),
    ("FrozenLake-v1", 64, 100),
    ("pgtorch/GridWorld-v0", 1, 100),
    ("pgtorch/Chain-v0", 1000, 40),
]
LEVELS = (0.9, 0.99, 0.999)

generator = torch.Generator().manual_seed(0)
print("| World | Episodes | Samples | Verdicts | " + " | ".join(f"Alarms at {level}" for level in LEVELS) + " |")
print("|---" * 7 + "|")
for world, episodes, samples in CASES:
    mdp, p_values = pg.make_mdp(world, {"length": 7} if "Chain" in world else {}), []
    pi, estimator = pg.SoftmaxPolicy(mdp.n_states, mdp.n_actions)(), partial(pg.reinforce, episodes=episodes)
    while len(p_values) < 400:
        try:
            check = pg.check_estimator(estimator, mdp, pi, pg.AverageValue(0.9), samples=samples, generator=generator)
        except pg.InputError:  # no reward was met, so there is no verdict
            continue
        p_values.append(check.p_value)
    alarms = [sum(p < 1 - level for p in p_values) for level in LEVELS]
    print("| " + " | ".join(map(str, [world, episodes, samples, len(p_values), *alarms])) + " |", flush=True)

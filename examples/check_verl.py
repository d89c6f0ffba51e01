"""The exact mean of verl's own advantage functions, divisors and KL terms, beside what each is meant to estimate.

It needs `pip install verl`, and runs on the CPU.
"""

from functools import partial

import numpy as np
import torch
from verl.trainer.ppo import core_algos

import pgtorch as pg

SIZE, KL = 3, 0.1
MDP = pg.make_mdp("pgtorch/Tokens-v0", {"targets": [0, 2], "length": 2})
RLOO = {"baseline": "leave-one-out", "standardize": False, "divide": None}
#: verl's advantage estimator, divisor and KL loss, and the options of `pg.GRPO` that should match them.
CASES = [
    ("rloo", "seq-mean-token-sum", None, RLOO),
    ("rloo_vectorized", "seq-mean-token-sum", None, RLOO),
    ("grpo", "seq-mean-token-sum", None, {"divide": None}),
    ("grpo", "seq-mean-token-mean", None, {"divide": "episode"}),
    ("grpo", "token-mean", None, {"divide": "batch"}),
    ("grpo_vectorized", "token-mean", None, {"divide": "batch"}),
    ("rloo", "seq-mean-token-sum", "k2", RLOO | {"kl_term": "k2"}),
    ("rloo", "seq-mean-token-sum", "k3", RLOO | {"kl_term": "k3"}),
    ("rloo", "seq-mean-token-sum", "k3+", RLOO | {"kl_term": "k2"}),
]


def through_verl(mdp, pi, metric, *, generator, advantage, divisor, kl_loss):
    batch = pg.sample(mdp, pi, episodes=SIZE, horizon=2, group_size=SIZE, generator=generator)
    logs, mask = pi[batch.states, batch.actions].log(), batch.mask.double()
    advantages, _ = core_algos.get_adv_estimator_fn(advantage)(batch.rewards, mask, np.zeros(SIZE, int))
    gains = advantages * logs
    if kl_loss:
        gains = gains - metric.kl * core_algos.kl_penalty(logs, torch.full_like(logs, 1 / 3).log(), kl_loss)
    return core_algos.agg_loss(gains, mask, divisor)


def main():
    """For each case, the relative distance of verl's mean from `pg.GRPO`'s, and its angle to the true gradient."""
    logits = torch.randn(MDP.n_states, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    policy, findings = pg.SoftmaxPolicy.from_logits(logits), {}
    for advantage, divisor, kl_loss, options in CASES:
        metric = pg.AverageValue(1, kl=KL if kl_loss else 0)
        (truth,) = torch.autograd.grad(metric(MDP, policy()), policy.logits)
        estimator = partial(through_verl, advantage=advantage, divisor=divisor, kl_loss=kl_loss)
        theirs = pg.estimator_moments(estimator, MDP, policy, metric).mean
        ours = pg.GRPO(SIZE, groups=1, **options).moments(MDP, policy, metric).mean
        angle = torch.cosine_similarity(theirs.flatten(), truth.flatten(), 0).clamp(max=1).acos().rad2deg()
        findings[advantage, divisor, kl_loss or "no KL"] = float((theirs - ours).norm() / ours.norm()), float(angle)
    return findings


if __name__ == "__main__":
    for case, (distance, angle) in main().items():
        print(f"{', '.join(case):44} {distance:7.0e} from pg.GRPO, {angle:4.1f} degrees from the gradient")

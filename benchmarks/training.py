"""Whole training runs beside JAX, in float64 at γ = 0.9. Each pair must end at the same logits before it is timed."""

from collections import deque

import numpy as np
import torch

import pgtorch as pg

import training_peers as peers
from speed import GAMMA, draw, grid, seconds


def momentum(logits, step):
    velocity = step.memory[0]
    for s in range(logits.shape[0]):
        for a in range(logits.shape[1]):
            velocity[s, a] = 0.9 * velocity[s, a] + step.gradient[s, a]
            logits[s, a] += 0.01 * velocity[s, a]


def in_python(policy, record):
    policy.logits += 0.1 * record.gradient


def ours(mdp, logits, make_update, updates, make_estimator=lambda: pg.exact):
    def call():
        policy = pg.SoftmaxPolicy.from_logits(logits)
        parts = {"estimator": make_estimator(), "update": make_update(policy)}
        deque(pg.ascend(mdp, policy, pg.AverageValue(GAMMA), updates=updates, every=updates, **parts), 0)
        return policy.logits.detach().numpy()

    return call


def report(name, own, other, updates, target):
    times = np.array(seconds(own, other)) / updates * 1e6
    print(f"| {name} | {times[0]:.3g} µs | {times[1]:.3g} µs | {times[1] / times[0]:.2f}× | {target}× |", flush=True)


def exact_runs():
    dense = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 5, "n_actions": 5})
    random, rule = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 50}), pg.CompiledUpdate(momentum, memory=1)
    rules = {
        "sgd": (0.1, lambda policy: torch.optim.SGD(policy.parameters(), 0.1)),
        "adam": (0.01, lambda policy: torch.optim.Adam(policy.parameters(), 0.01)),
        "natural": (1e-4, lambda policy: pg.NaturalGradient(1e-4)),
        "momentum": (0.01, lambda policy: rule.load_state_dict({"memory": None}) or rule),
    }
    for name, mdp, kind, batch, updates, target in [
        ("SGD, 5 states × 5 actions, dense", dense, "sgd", (), 20_000, 5),
        ("SGD, 5×5", grid(5), "sgd", (), 10_000, 5),
        ("Adam, 5×5", grid(5), "adam", (), 10_000, 5),
        ("SGD, random, 50 states", random, "sgd", (), 2000, 1.5),
        ("SGD, 64 runs, 5 states", dense, "sgd", (64,), 2000, 8),
        ("SGD, 64 runs, 5×5", grid(5), "sgd", (64,), 300, 8),
        ("natural gradient, 5×5", grid(5), "natural", (), 10_000, 4),
        ("a `CompiledUpdate`, 5×5", grid(5), "momentum", (), 10_000, 3),
    ]:
        (lr, make_update), logits = rules[kind], draw(mdp, *batch)
        own, other = (
            ours(mdp, logits, make_update, updates),
            peers.scanned(peers.exact_step(mdp, GAMMA, kind, lr), logits, updates),
        )
        np.testing.assert_allclose(own(), other(), rtol=0, atol=1e-5)
        report(name, own, other, updates, target)
    mdp, logits = grid(5), draw(grid(5))
    own = ours(mdp, logits, lambda _: in_python, 2000)
    other = peers.from_python(peers.exact_step(mdp, GAMMA, "sgd", 0.1), logits, 2000)
    np.testing.assert_allclose(own(), other(), rtol=0, atol=1e-9)
    report("an update in Python, 5×5; JAX's step is called from Python", own, other, 2000, 0.5)


def sampled_runs():
    """Random streams differ, so these must agree in how far they move at a rate too small to change the policy."""
    mdp, logits = grid(5), draw(grid(5))

    def by_sgd(lr, updates, make_estimator):
        return ours(mdp, logits, lambda policy: torch.optim.SGD(policy.parameters(), lr), updates, make_estimator)

    def reinforce(lr, updates):
        own = by_sgd(lr, updates, lambda: pg.Reinforce(1, 50, baseline=False))
        return own, peers.reinforce(mdp, logits, GAMMA, lr, 50, updates)

    def actor_critic(lr, updates):
        own = by_sgd(lr, updates, lambda: pg.ActorCritic(1, 50, rollout=1, critic_lr=0.01))
        return own, peers.one_step_actor_critic(mdp, logits, GAMMA, lr, 0.01, 50, updates)

    for name, pair, updates, target in [
        ("REINFORCE, one episode of 50 steps, 5×5", reinforce, 20_000, 2),
        ("one-step actor-critic, 5×5", actor_critic, 500_000, 10),
    ]:
        own, other = (call() - logits.numpy() for call in pair(1e-9, updates))
        assert np.linalg.norm(own - other) < 0.25 * np.linalg.norm(other), name
        report(name, *pair(1e-4, updates), updates, target)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Each update of | pgtorch | JAX | Speed-up | Aim |\n|---|---|---|---|---|")
    exact_runs()
    sampled_runs()

"""Worst absolute errors of r̄ and ∇r̄ on the default grid, over five draws of logits ~ N(0, σ²), against mpmath."""

import sys
from pathlib import Path

import torch

import pgtorch as pg

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import oracle

mdp = pg.make_mdp("pgtorch/GridWorld-v0")
transitions, rewards, initial, _ = mdp.to_arrays()


def textbook(logits):
    pi = logits.softmax(-1)
    matrix = torch.eye(25) - (pi[..., None] * transitions).sum(1) + initial
    return torch.linalg.solve_ex(matrix.T, initial).result @ (pi * rewards).sum(1)


def ours(logits):
    return pg.average_reward(mdp, logits.softmax(-1))


def by_autograd(function, logits):
    value = function(leaf := logits.clone().requires_grad_())
    return torch.autograd.grad(value, leaf)[0], value.detach()


print("| σ | `torch.linalg.solve` | the kernel | plain PyTorch |\n|---|---|---|---|")
for sigma in (1, 5, 10, 20, 40, 80):
    errors = []
    for logits in sigma * torch.randn(5, 25, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)):
        value, gradient, *_ = oracle.long_run(mdp, logits, 40 + 10 * sigma)
        found = by_autograd(textbook, logits), by_autograd(ours, logits), torch.func.grad_and_value(ours)(logits)
        errors.append([[abs(v - value), (g - gradient).abs().max()] for g, v in found])
    print(f"| {sigma} | " + " | ".join(f"{v:.0e}, {g:.0e}" for v, g in torch.tensor(errors).amax(0)) + " |")

"""A policy's logarithms and entropy, accurate where it is nearly certain."""

import torch
from torch import Tensor

#: A probability below this adds no entropy. Its second derivative, 1 / π, would overflow.
NEGLIGIBLE = 1e-300


def log_policy(pi: Tensor) -> Tensor:
    """log π, and 0 with finite derivatives where π = 0.

    A nearly certain action has rounded to 1, so its logarithm comes from the others.
    """
    likely = pi > 0.75
    others = torch.where(likely, 0, pi).sum(-1, True)
    return torch.where(likely, -others, 0).log1p() + torch.where(likely | (pi <= NEGLIGIBLE), 1, pi).log()


def entropies(pi: Tensor) -> Tensor:
    """H(π(·|s)) = −Σ_a π log π for each state."""
    return -(pi * log_policy(pi)).sum(-1)

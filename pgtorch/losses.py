"""The losses of policy gradient methods for language models, for answers that another policy μ has sampled.

A loss is `loss(log_probs, old_log_probs, advantages, mask)`. Each argument is [episodes, steps], and so is the result,
which is to be minimised. `old_log_probs` are those of μ. `GRPO` applies the mask and its divisor.

Each loss here has the gradient −k A ∇log π at each step. They differ in how k follows from a ratio w. By `level`, that
is the step's own π / μ ("token"), the product of the episode's ("sequence"), or their geometric mean ("geometric").

Example:
    >>> log_probs, old_log_probs = torch.tensor([[0.6, 0.3]]).log(), torch.tensor([[0.3, 0.3]]).log()
    >>> pg.losses.clipped(log_probs, old_log_probs, torch.ones(1, 2), torch.ones(1, 2), high=1.5).tolist()
    [[-1.5, -1.0]]
"""

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from pgtorch.errors import InputError, check_number

__all__ = ["clipped", "importance", "reinforce"]

Level: TypeAlias = Literal["token", "sequence", "geometric"]


def reinforce(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """k = 1, which ignores the behaviour. On-policy it is the gradient of REINFORCE."""
    return -advantages * log_probs


def importance(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    level: Level = "token",
    low: float = 0,
    high: float = math.inf,
    outside: Literal["clamp", "drop"] = "clamp",
) -> Tensor:
    """k = w from `low` to `high`. Outside, it is the nearer bound or, with `outside="drop"`, 0.

    These are importance sampling, its truncated and masked forms, and CISPO.
    """
    _check_bounds(low, high)
    if outside not in ("clamp", "drop"):
        raise InputError(f"outside must be clamp or drop, not {outside!r}.")
    w = _log_ratio(log_probs, old_log_probs, mask, level).exp()
    k = w.clamp(low, high) if outside == "clamp" else w.where((low <= w) & (w <= high), 0)
    return -k * advantages * log_probs


def clipped(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    level: Level = "token",
    low: float = 0.8,
    high: float = 1.2,
) -> Tensor:
    """k = w, but 0 where A > 0 and w > `high`, or A < 0 and w < `low`.

    These are PPO, DAPO and, by the level "geometric", GSPO.
    """
    _check_bounds(low, high)
    w = _log_ratio(log_probs, old_log_probs, mask, level).exp()  # which may overflow
    bounded = torch.where(advantages >= 0, w.clamp(max=high), w.clamp(min=low))
    return -advantages * bounded * (log_probs - log_probs.detach()).where(bounded == w, 0).exp()  # ∇w = w ∇log π


def _log_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, level: Level) -> Tensor:
    """log w, with no derivative."""
    if level not in ("token", "sequence", "geometric"):
        raise InputError(f"level must be token, sequence or geometric, not {level!r}.")
    by_step = (log_probs - old_log_probs).detach().where(mask.bool(), 0)
    if level == "token":
        return by_step
    return by_step.sum(-1, True) / (1 if level == "sequence" else mask.to(by_step).sum(-1, True).clamp(min=1))


def _check_bounds(low: float, high: float) -> None:
    if check_number("low", low, 0) > (high if high == math.inf else check_number("high", high, 0)):
        raise InputError(f"low and high bound the ratio itself, so low must be at most high, not {low} and {high}.")

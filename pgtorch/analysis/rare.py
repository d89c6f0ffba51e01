"""How far a sampled mean can be from its expectation because of actions and outcomes that were hardly drawn.

Samples cannot show what they never met, so the model must. Events that are expected k times in all are missed with
probability e⁻ᵏ. So a test at level α allows for those events, expected −log α times in all, that matter most.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.estimators.trace import Trace
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.chain import scatter_sum
from pgtorch.objectives.metrics import AverageValue
from pgtorch.objectives.protocol import Objective, knows
from pgtorch.sampling.setup import Request

_MOST_STEPS = 10_000  # that are counted in one episode
_SHIFT = 1e-4  # of the logits, for a central difference
_MARGIN = 1.25  # as the effect of a missed event is found only to first order


def expected_tries(
    mdp: TabularMDP, pi: Tensor, metric: Objective, plays: Sequence[Request] = (), steps: int = 0
) -> Array:
    """How often one call of an estimator takes each action, shaped like `pi`. A try at step t counts as γᵗ.

    The call used the sampler for those `plays`. If it used another, it is taken to follow `pi` for that many `steps`,
    and for at least one episode.
    """
    trace = Trace.of(metric if knows(metric, "returns") else AverageValue(0.99), None, 1, True)
    if plays := [play for play in plays if play.pi[0].size == pi.numel()]:
        fewest = min(play.episodes for play in plays)  # a larger batch may serve only for a baseline
        tries = sum(_tries(play, trace.fade) for play in plays if play.episodes == fewest)
    else:
        task, start = trace.task(mdp, ())
        play = Request(task, trace.rows(pi).numpy(force=True), start, 1, trace.horizon)
        tries = _tries(play, trace.fade) * max(1, steps and steps / _tries(play, 1).sum())
    return np.reshape(tries, pi.shape)


def _tries(play: Request, fade: float) -> Array:
    mdp, pi = play.mdp, play.pi.mean(0)
    flows = pi.ravel()[mdp.pair] * mdp.table.probability
    mass, visits = play.start.mean(0), np.zeros(mdp.n_states)
    for _ in range(min(play.horizon, _MOST_STEPS)):
        visits += mass
        arrived = fade * np.bincount(mdp.head, mass[mdp.state] * flows, mdp.n_states + 1)
        mass = arrived[:-1] + mdp.restarts * arrived[-1] * mdp.table.initial
        if mass.sum() < 1e-6:
            break
    return np.asarray(len(play.pi) * play.episodes * visits[:, None] * pi)


class SeenTries:
    """The tries that gradients by π show for themselves, as that of log π(a|s) is 0 for each action but a.

    That fails if an estimator normalises π or adds an entropy. Then it counts none.
    """

    def __init__(self, pi: Tensor) -> None:
        self.pi = pi.numpy(force=True)
        self.total, self.largest = np.zeros((2, *pi.shape))
        self.is_telling = np.zeros(pi.shape, bool)

    def add(self, by_pi: Tensor) -> None:
        credit = self.pi * np.where(self.pi > 0, by_pi.numpy(force=True), 0)
        size = np.abs(credit)
        is_unnormalised = np.abs(credit.sum(-1, keepdims=True)) > 1e-3 * size.sum(-1, keepdims=True)
        self.is_telling |= is_unnormalised & (credit == 0)
        self.total, self.largest = self.total + size, np.maximum(self.largest, size)

    def count(self) -> Array:
        """A try counts by its weight, beside the heaviest."""
        return np.asarray(self.is_telling * self.total / np.where(self.largest > 0, self.largest, 1))


@dataclass(frozen=True)
class Rarities:
    """What samples that are expected to make these `tries` may miss, with probability over 1 − `confidence`.

    Gradients and directions are by the logits, and shaped like `pi`.
    """

    mdp: TabularMDP
    pi: Tensor
    metric: Objective
    tries: Array
    confidence: float

    def share_in(self, gradient: Array, direction: Array) -> float:
        """How much of `gradient` · `direction` is credit for rare actions, which depends on an estimator's baseline."""
        pi = self.pi.numpy(force=True)
        usual = np.where(pi > 0, self.tries, -1).argmax(-1, keepdims=True)
        credit = gradient - pi * np.take_along_axis(gradient, usual, -1) / np.take_along_axis(pi, usual, -1)
        scores = direction - (pi * direction).sum(-1, keepdims=True)
        return self._worst(credit * scores, self.tries)

    def has_actions_along(self, direction: Array) -> bool:
        """Whether `direction` changes the chance of a rare action."""
        pi = self.pi.numpy(force=True)
        return self._worst(self.tries * (direction - (pi * direction).sum(-1, keepdims=True)), self.tries) > 0

    def effect(self, direction: Array) -> float:
        """How far the exact gradient moves along `direction` if rare outcomes, or rare actions, never happen."""
        outcomes = self.mdp.snapshot().outcomes
        pair = (outcomes.state * self.mdp.n_actions + outcomes.action).numpy()
        draws = self.tries.reshape(-1, self.mdp.mask.size).sum(0)[pair] * outcomes.probability.numpy()

        def slopes(shift: Array) -> Array:
            """The objective's derivative by the log of each outcome's chance, at the shifted logits."""
            with torch.enable_grad():
                logs = torch.zeros(len(pair), dtype=torch.float64, requires_grad=True)
                chances = outcomes.probability * logs.exp()
                by_pair = scatter_sum(chances, pair, self.mdp.mask.size)
                model = TabularMDP.from_outcomes(*outcomes._replace(probability=chances / by_pair[pair]))
                model = self.mdp._described(model)  # an objective may read its features or names
                weights = self.pi.cpu().double() * torch.from_numpy(shift).exp() * by_pair.view_as(outcomes.allowed)
                value = self.metric(model, weights / weights.sum(-1, True)).sum()
                return torch.autograd.grad(value, logs)[0].numpy()

        step = _SHIFT / (np.abs(direction).max() or 1)
        return self._worst((slopes(step * direction) - slopes(-step * direction)) / (2 * step), draws)

    def _worst(self, effects: Array, draws: Array) -> float:
        """The most that events which could all be missed add up to. Those with most effect for each draw go first."""
        budget = -math.log(max(1 - self.confidence, 1e-16))
        is_rare = (draws < budget) & (effects != 0)
        effects, draws = np.abs(effects[is_rare]), draws[is_rare]
        order = np.argsort(np.log(draws.clip(min=1e-300)) - np.log(effects))
        return _MARGIN * float(effects[order][draws[order].cumsum() - draws[order] < budget].sum())

"""Critics that learn. Each has `values` [S], and moves them towards their λ-returns by a semi-gradient."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.agents.adam import Adam
from pgtorch.entropy import entropy_bonus
from pgtorch.errors import InputError
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.protocol import Objective, occupancy, returns_of
from pgtorch.policies import MLPPolicy, trainable
from pgtorch.scale import norm
from pgtorch.values import differential_values, state_values


def _means(index: Array, errors: Array, size: int) -> tuple[Array, Array]:
    """The mean error at each index, and how often it came."""
    counts = np.bincount(index, minlength=size)
    return np.bincount(index, errors, size) / np.maximum(counts, 1), counts


class TableCritic:
    """V(s) moves by `lr` times the mean error of its visits. With one visit that is the textbook's α δ."""

    def __init__(self, lr: float, size: int) -> None:
        self.lr, self.values = lr, np.zeros(size)

    def learn(self, index: Array, errors: Array) -> None:
        self.values += self.lr * _means(index, errors, len(self.values))[0]

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values = state["values"].copy()


class LinearCritic(TableCritic):
    """V = Φw moves by `lr` times the least-squares fit of the errors, as a table does for one-hot features."""

    def __init__(self, lr: float, features: Array) -> None:
        super().__init__(lr, len(features))
        self.features = features

    def learn(self, index: Array, errors: Array) -> None:
        means, counts = _means(index, errors, len(self.values))
        seen, weights = counts > 0, np.sqrt(counts[counts > 0])
        fit = np.linalg.lstsq(weights[:, None] * self.features[seen], weights * means[seen], rcond=1e-6)[0]
        self.values += self.lr * (self.features @ fit)


class NetworkCritic(TableCritic):
    """One hidden layer, which takes a step of Adam on the mean squared error."""

    def __init__(self, lr: float, features: Array, seed: int) -> None:
        super().__init__(lr, len(features))
        self.network = MLPPolicy(features, 1, generator=torch.Generator().manual_seed(seed))
        self.adam = Adam(trainable(self.network), lr)

    def learn(self, index: Array, errors: Array) -> None:
        uphill = torch.from_numpy(np.bincount(index, errors, len(self.values)) / len(index))
        self.network.zero_grad()
        with torch.enable_grad():
            self.network.logits()[:, 0].backward(uphill)
        with torch.no_grad():
            self.adam.step()
            self.values = self.network.logits()[:, 0].numpy()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"network": self.network.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.network.load_state_dict(state["network"])
        self.adam.load_state_dict(copy.deepcopy(state["adam"]))


def critic_error(mdp: TabularMDP, pi: Tensor, metric: Objective, values: Array) -> Callable[[], float] | None:
    """The root-mean-square error of a critic's `values` where the policy goes. It needs a solve, so it is put off."""
    if returns_of(metric).time_limit:
        return None
    return partial(_critic_error, mdp, pi.detach().reshape(pi.shape[-2:]).clone(), metric, values)


def _critic_error(mdp: TabularMDP, pi: Tensor, metric: Objective, values: Array) -> float:
    returns, pi = returns_of(metric), pi.double().cpu()
    if returns.entropy:
        mdp = mdp.paying(mdp.table.reward + entropy_bonus(mdp, returns.entropy, pi).numpy()[mdp.state])
    try:
        truth = differential_values(mdp, pi) if returns.long_run else state_values(mdp, pi, returns.gamma)
        shares = occupancy(mdp, pi, metric).numpy()
    except InputError:  # with γ = 1, some state has no value
        return math.nan
    errors, shares = values - truth.numpy(), shares / shares.sum()
    if returns.long_run:  # differential values are learned up to a constant
        errors -= shares @ errors
    return float(norm(np.sqrt(shares) * errors))

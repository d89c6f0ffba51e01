"""The critic that linear TD(λ) learns. With d the share of time in each state and D = diag(d), its weights solve

Φᵀ D (I − γλ P_π)⁻¹ (r_π + γ P_π Φw − Φw) = 0.
"""

import warnings
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import take
from pgtorch.arrays import as_array
from pgtorch.checks import one_policy
from pgtorch.errors import InputError, check_number
from pgtorch.estimators.actor_critic import behaviour_of, gae_trace
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageReward
from pgtorch.values import chain_of, stationary_distribution

MAX_FEATURES = 2000


@torch.no_grad()
def td_fixed_point(
    mdp: TabularMDP, pi: Tensor, gamma: float, features: Any, *, trace_decay: float = 0, behavior: Any = None
) -> Tensor:
    """The weights [F] at which linear TD(λ) settles, for `features` [S, F]. Its critic is `features @ weights`.

    States count by their visits in the continuing task, under `behavior` if that is given. Where features are
    redundant, these are the smallest such weights, which TD reaches from 0.
    """
    pi, gamma = one_policy(mdp, pi), check_number("gamma", gamma, 0, 1)
    trace = gae_trace(AverageReward(), 1, trace_decay, True)
    phi = torch.from_numpy(as_array("features", features))
    if phi.ndim != 2 or len(phi) != mdp.n_states or not 0 < phi.shape[1] <= MAX_FEATURES or not phi.isfinite().all():
        raise InputError(f"features must be finite, of shape [{mdp.n_states}, F] with F at most {MAX_FEATURES:,}.")
    shares = stationary_distribution(mdp, torch.from_numpy(behaviour_of(mdp, pi, behavior, trace)[0][0]))
    chain = chain_of(mdp, pi, gamma * trace_decay)
    target = phi.T @ (shares * chain.values()[0, :-1])

    def traced_errors(feature: Tensor) -> Tensor:
        following = torch.cat([feature, mdp.restarts * (mdp.initial @ feature)[None]])
        return chain.system.values(pad(feature, (0, 1)) - gamma * chain.paid(take(following, mdp.head)))[0, :-1]

    matrix = (phi.T @ (shares[:, None] * torch.stack([traced_errors(feature) for feature in phi.T], -1))).numpy()
    # Rare states give small rows, which must not be taken for redundant features.
    sizes = np.sqrt(np.where((own := (shares @ phi.square()).numpy()) > 0, own, 1))
    scaled, goal = matrix / sizes[:, None] / sizes, target.numpy() / sizes
    weights = np.linalg.lstsq(scaled, goal, rcond=1e-13)[0]
    if np.abs(scaled @ weights - goal).max() > 1e-8 * np.abs(goal).max():
        raise InputError("TD has no fixed point here. With gamma = 1 the policy must terminate.")
    if behavior is not None and np.linalg.eigvals(matrix).real.min() < -1e-12 * np.abs(matrix).max():
        warnings.warn("off-policy TD diverges here: this fixed point repels it.", stacklevel=3)
    idle = np.linalg.qr(scipy.linalg.null_space(scaled, rcond=1e-13) / sizes[:, None])[0]
    return torch.from_numpy(weights / sizes - idle @ (idle.T @ (weights / sizes)))

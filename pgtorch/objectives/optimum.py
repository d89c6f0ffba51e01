"""`optimum`, and the linear program behind it when costs are limited.

A metric is linear in the occupancy x(s, a) = occupancy(s) π(a|s), and the occupancies of all policies form a polytope
whose vertices are the deterministic ones. So the best policy within limits is a mixture of a few vertices. A small
linear program finds the best mixture of those known, and its multipliers λ make the reward r − λ·c, whose exact
optimum is the next vertex to try (Dantzig and Wolfe's method). When that is no better, the mixture is the best of all.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.arrays import as_array
from pgtorch.checks import check_mdp
from pgtorch.errors import InputError, RunError
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.discounted import Discounted
from pgtorch.objectives.protocol import (
    Objective,
    Optimum,
    advantages,
    knows,
    occupancy,
    returns_of,
    unconstrained_optimum,
)
from pgtorch.scale import unit_of

_MAX_VERTICES = 2000
_CLOSE = 1e-9  # of each signal's own scale


@torch.no_grad()
def optimum(mdp: TabularMDP, metric: Objective, *, costs: Any = None, limits: Any = None) -> Optimum:
    """The best value of `metric` over all policies, and a policy that has it. That is best from every state.

    With γ = 1 it searches the policies whose total reward is defined from the weighted states, and raises if
    there is none or if that reward has no upper bound.

    With `costs` [K, S, A], it is the best policy whose same metric of each cost is at most its entry of `limits`
    [K]. That policy is randomised in general, and best from the weighted states only. `multipliers` [K] is then
    what one more unit of each limit is worth.
    """
    if costs is None and limits is None:
        return unconstrained_optimum(mdp, metric)
    check_mdp(mdp)
    returns = returns_of(metric)
    is_total = returns.gamma == 1 and not returns.long_run
    if not knows(metric, "optimum") or returns.entropy or returns.time_limit or is_total:
        raise InputError("limits on costs need the average reward, or an average value with gamma < 1, and no entropy.")
    if costs is None or limits is None:
        raise InputError("costs and limits go together: give both.")
    costs, limits, shape = as_array("costs", costs), as_array("limits", limits), (mdp.n_states, mdp.n_actions)
    if limits.ndim != 1 or costs.shape != (len(limits), *shape):
        found = f"{list(costs.shape)} and {list(limits.shape)}"
        raise InputError(f"costs must have shape [K, {shape[0]}, {shape[1]}] and limits [K], not {found}.")
    if not np.isfinite(limits).all() or not np.isfinite(costs[:, mdp.mask]).all():
        raise InputError("costs and limits must be finite.")
    return _Program(mdp.snapshot(), metric, costs, limits).solve()


class _Program:
    """Signal 0 is minus the reward, and the others are the costs: less is better. Each is scaled to about 1."""

    def __init__(self, mdp: TabularMDP, metric: Objective, costs: Array, limits: Array) -> None:
        self.mdp, self.metric = mdp, metric
        worlds = [mdp, *(mdp.replace(rewards=cost) for cost in costs)]
        self.signals = np.stack([world.mean_rewards for world in worlds])
        self.signals[0] *= -1
        self.policies: list[Tensor] = []
        self.occupancies: list[Array] = []
        self.totals = np.zeros((len(self.signals), 0))  # of each signal under each policy
        for signal in self.signals:
            self._add(self._best_against(signal))
        self.least = np.diag(self.totals)[1:].copy()
        self.units = unit_of(self.totals.T, 0)
        self.signals /= self.units[:, None, None]
        self.totals /= self.units[:, None]
        self.limits = limits / self.units[1:]

    def _best_against(self, signal: Array) -> Tensor:
        policy: Tensor = unconstrained_optimum(self.mdp.replace(rewards=-signal), self.metric).policy
        return policy

    def _occupancy(self, pi: Tensor) -> Array:
        return (occupancy(self.mdp, pi, self.metric)[:, None] * pi).numpy()

    def _add(self, pi: Tensor) -> None:
        self.policies.append(pi)
        self.occupancies.append(self._occupancy(pi))
        self.totals = np.column_stack([self.totals, np.tensordot(self.signals, self.occupancies[-1])])

    def _mix(self, bounds: Array, price: Array, extra: Array, extra_cost: float, extra_share: float) -> Any:
        """Minimise price·totals + `extra_cost` · z over mixtures, with totals + z · `extra` ≤ `bounds` where finite.

        The one more variable z ≥ 0 counts `extra_share` towards the mixture's sum of 1.
        """
        from scipy.optimize import linprog

        rows = np.isfinite(bounds)
        tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
        for _ in range(_MAX_VERTICES):
            objective, shares = np.append(price @ self.totals, extra_cost), [[1.0] * len(self.policies) + [extra_share]]
            result = linprog(
                objective, np.column_stack([self.totals, extra])[rows], bounds[rows], shares, [1], options=tight
            )
            if not result.success:
                raise RunError(f"the linear program failed: {result.message}")
            result.prices = price.copy()
            result.prices[rows] -= result.ineqlin.marginals
            pi = self._best_against(np.tensordot(result.prices, self.signals, 1))
            gain = (result.prices @ self.totals).min() - result.prices @ np.tensordot(self.signals, self._occupancy(pi))
            if gain <= 1e-13 * np.abs(result.prices).sum():
                return result
            self._add(pi)
        raise RunError(f"the linear program did not settle in {_MAX_VERTICES:,} policies.")

    def solve(self) -> Optimum:
        nothing, reward = np.zeros(len(self.signals)), np.eye(1, len(self.signals))[0]
        bounds = np.append(np.inf, self.limits)
        excess = self._mix(bounds, nothing, nothing - 1, 1.0, 0.0).x[-1]
        if excess > _CLOSE:
            raise self._infeasible(excess)
        bounds += excess
        best = self._mix(bounds, reward, nothing, 0.0, 0.0)
        bounds[0] = best.fun
        for attempt, policy in enumerate(self._candidates(best.x[:-1], best.prices, bounds)):
            if (np.tensordot(self.signals, self._occupancy(policy)) <= bounds + _CLOSE).all():  # exactly evaluated
                if attempt == 2:
                    warnings.warn("the best policy passes between its classes only very rarely.", stacklevel=4)
                multipliers = best.prices[1:] * self.units[0] / self.units[1:] + 0.0
                return Optimum(float(self.metric(self.mdp, policy)), policy, torch.from_numpy(multipliers))
        raise InputError(
            f"the best value within these limits is {-best.fun * self.units[0]:.10g}, but no stationary policy "
            "was found that has it: it needs a choice made once and remembered. Use an average value with gamma < 1."
        )

    def _candidates(self, shares: Array, prices: Array, bounds: Array) -> Iterator[Tensor]:
        """Policies with the mixture's occupancy. With a discount the first is right.

        In the long run a mixture may fall apart into closed classes, whose shares the policy then does not keep. So
        try next the best mixture with as much as possible of a policy that takes every action that is as good.
        If no such action joins the classes, a trace of the uniform policy does.
        """
        lagrangian = self.mdp.replace(rewards=-np.tensordot(prices, self.signals, 1))
        greedy = unconstrained_optimum(lagrangian, self.metric).policy
        yield self._realised(shares, greedy)
        tied = self.mdp.allowed & (advantages(lagrangian, greedy, self.metric) >= -_CLOSE * prices.sum())
        joining = tied / tied.sum(-1, True, dtype=greedy.dtype)
        totals = np.tensordot(self.signals, self._occupancy(joining))
        shares = self._mix(bounds + 1e-12, np.zeros_like(prices), totals, -1.0, 1.0).x
        self._add(joining)
        yield self._realised(shares, greedy)
        self._add(self.mdp.allowed / self.mdp.allowed.sum(-1, True, dtype=greedy.dtype))
        yield self._realised(np.append(shares, 1e-11), greedy)

    def _realised(self, shares: Array, elsewhere: Tensor) -> Tensor:
        """π ∝ x. In a state that the mixture only passes through, x is its visits on the way."""
        x, returns = np.tensordot(shares.clip(min=0), self.occupancies, 1), returns_of(self.metric)
        if returns.long_run:
            passing, task = Discounted(1 - 1e-14), self.mdp.continuing()
            used = [(share, pi) for share, pi in zip(shares, self.policies, strict=True) if share > 0]
            visits = sum(share * passing.occupancy(task, pi)[:, None] * pi for share, pi in used)
            x = np.where(x.any(-1, keepdims=True), x, visits)
        x = np.where(x.any(-1, keepdims=True), x, elsewhere.numpy())
        return torch.from_numpy(x / x.sum(-1, keepdims=True))

    def _infeasible(self, excess: float) -> InputError:
        limits = self.limits * self.units[1:]
        if (beyond := self.least > limits).any():
            k = beyond.argmax()
            return InputError(
                f"no policy keeps cost {k} within {limits[k]:.10g}: the least possible is {self.least[k]:.10g}."
            )
        nearest = ", ".join(f"{limit:.10g}" for limit in limits + excess * self.units[1:])
        return InputError(
            f"no policy meets these limits together. Raised evenly, the least that can be met are [{nearest}]."
        )

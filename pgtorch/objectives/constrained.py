"""The best policy within limits on costs.

A metric is linear in the occupancy x(s, a) = occupancy(s) π(a|s), and the occupancies of all policies form a polytope
whose vertices are the deterministic ones. So the best policy within limits is a mixture of a few vertices. A small
linear program finds the best mixture of those known, and its multipliers λ make the reward r − λ·c, whose exact
optimum is the next vertex to try (Dantzig and Wolfe's method). When that is no better, the mixture is the best of all.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, RunError
from pgtorch.model.arrays import as_array
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import unit_of
from pgtorch.model.weights import fixed_weights
from pgtorch.objectives.discounted import Discounted
from pgtorch.objectives.long_run import LongRun
from pgtorch.objectives.protocol import Objective, advantages, occupancy, returns_of, unconstrained_optimum
from pgtorch.objectives.total import TotalChain
from pgtorch.solver.simplex import Simplex

_MAX_VERTICES = 2000
# Shares of what a policy spends, counted without signs: the rounding in a total, and the excess that is let pass.
_ROUNDING, _CLOSE = 1e-13, 1e-9
# Beyond any ratio of floats. The shares' sum comes first, then keeping the limits, and then the reward.
_FIRST, _SECOND, _TINY = Fraction(2**4500), Fraction(2**2200), Fraction(1, 2**1200)


class _Vertex(NamedTuple):
    policy: Tensor
    occupancy: Array
    totals: Array  # of each signal
    sizes: Array  # the same without signs


class _Mixture(NamedTuple):
    shares: Array  # of each vertex
    prices: Array  # of each signal, of which the largest is 1
    excess: Array  # by how much each bound had to be raised


class Search:
    """Signal 0 is minus the reward, and the others are the costs: less is better."""

    def __init__(self, mdp: TabularMDP, metric: Objective, costs: Sequence[Array]) -> None:
        self.mdp, self.metric = mdp, metric
        self.returns = returns_of(metric)
        self.is_total = self.returns.gamma == 1 and not self.returns.long_run and not self.returns.time_limit
        self.signals = np.stack([-mdp.mean_rewards, *costs])
        self.vertices = [self._best_against(prices) for prices in np.eye(len(self.signals))]

    def _lagrangian(self, prices: Array) -> TabularMDP:
        return self.mdp.paying(-np.tensordot(prices, self.signals, 1).ravel()[self.mdp.pair])

    def _best_against(self, prices: Array) -> _Vertex:
        metric: Any = self.metric
        if self.is_total:  # every signal must count a little, or a policy might pay it for ever
            units = unit_of(self.signals, (1, 2))
            prices = np.maximum(prices, 1e-12 * (prices * units).max() / units)
        if self.returns.final_values is not None:  # they are rewards
            metric = replace(metric, final_values=prices[0] * as_array("final_values", self.returns.final_values))
        try:
            return self._vertex(unconstrained_optimum(self._lagrangian(prices), metric).policy)
        except InputError as error:
            raise InputError(f"limits need a finite optimum for the reward less each cost, but {error}") from None

    def _vertex(self, pi: Tensor) -> _Vertex:
        if self.is_total:  # a state in which the policy rests for ever, earning nothing, counts once
            start = pad(torch.as_tensor(fixed_weights(self.mdp, self.returns.weights)), (0, 1))
            visits = TotalChain(self.mdp, pi[None], 1.0).system.visits(start).plain()[0, :-1]
        elif self.returns.long_run:
            visits = LongRun(scale=self.returns.scale).visits(self.mdp, pi)
        else:
            visits = occupancy(self.mdp, pi, self.metric)
        x = (visits[..., None] * pi).numpy()
        in_all = x.reshape(-1, *self.mdp.mask.shape).sum(0)
        totals, sizes = np.tensordot(self.signals, in_all), np.tensordot(np.abs(self.signals), in_all)
        if self.returns.final_values is not None:
            final = float(self.metric(self.mdp, pi)) + totals[0]
            totals[0], sizes[0] = totals[0] - final, sizes[0] + abs(final)
        return _Vertex(pi, x, totals, sizes)

    def _mix(self, bounds: Array, favourite: _Vertex | None = None) -> _Mixture:
        """The mixture within the finite `bounds` that has the most reward, or else the most of a `favourite`."""
        rows = np.flatnonzero(np.isfinite(bounds))
        units = unit_of(np.array([vertex.totals for vertex in self.vertices]), 0)
        program = Simplex([*[_TINY] * len(rows), Fraction(1)])
        program.add([*map(Fraction, -units[rows]), Fraction(0)], -_SECOND)  # raises every bound

        def offer(vertex: _Vertex) -> None:
            over = [Fraction(vertex.totals[k] - _ROUNDING * vertex.sizes[k]) - Fraction(bounds[k]) for k in rows]
            gain = -vertex.totals[0] if favourite is None else float(vertex is favourite)
            program.add([*over, Fraction(1)], _FIRST + Fraction(gain))

        for vertex in self.vertices:
            offer(vertex)
        for _ in range(_MAX_VERTICES):
            (excess, *shares), multipliers = program.solve()
            exact = [Fraction(favourite is None), *[Fraction(0)] * (len(bounds) - 1)]
            for k, multiplier in zip(rows, multipliers, strict=False):
                exact[k] = multiplier
            prices = np.array([float(price / (max(exact) or 1)) for price in exact])
            vertex = self._best_against(prices)
            known = min(self.vertices, key=lambda known: prices @ known.totals)
            if prices @ (known.totals - vertex.totals) <= _ROUNDING * prices @ (known.sizes + vertex.sizes):
                return _Mixture(np.array(shares, float), prices, float(excess) * units)
            self.vertices.append(vertex)
            offer(vertex)
        raise RunError(f"the linear program did not settle in {_MAX_VERTICES:,} policies.")

    def solve(self, limits: Array) -> tuple[Tensor, Tensor]:
        """The best policy within the `limits`, and their multipliers."""
        bounds = np.append(np.inf, limits)
        best = self._mix(bounds)
        if best.excess.any():
            raise self._infeasible(limits, best.excess[1:])
        bounds[0] = best.shares @ [vertex.totals[0] for vertex in self.vertices]
        for attempt, policy in enumerate(self._candidates(best, bounds)):
            found = self._vertex(policy)
            if (found.totals <= bounds + _CLOSE * found.sizes).all():
                if attempt == 2:
                    warnings.warn("the best policy passes between its classes only very rarely.", stacklevel=3)
                return policy, torch.from_numpy(best.prices[1:] / best.prices[0])
        raise InputError(
            f"the best value within these limits is {-bounds[0]:.10g}, but no stationary policy was found that has "
            "it: it needs a choice made once and remembered. Use an average value with gamma < 1."
        )

    def _candidates(self, best: _Mixture, bounds: Array) -> Iterator[Tensor]:
        """Policies with the mixture's occupancy. With a discount or a time limit the first is right.

        In the long run a mixture may fall apart into closed classes, whose shares the policy then does not keep. So
        try next the best mixture with as much as possible of a policy that takes every action that is as good.
        If no such action joins the classes, a trace of the uniform policy does.
        """
        greedy = self._best_against(best.prices)
        allowed = self.mdp.allowed
        yield self._realised(best.shares, greedy.policy)
        if not self.returns.long_run:
            return
        size = best.prices @ (best.shares @ [vertex.sizes for vertex in self.vertices])
        tied = allowed & (advantages(self._lagrangian(best.prices), greedy.policy, self.metric) >= -_CLOSE * size)
        self.vertices.append(joining := self._vertex(tied / tied.sum(-1, True, dtype=torch.float64)))
        shares = self._mix(bounds, joining).shares
        yield self._realised(shares, greedy.policy)
        self.vertices.append(self._vertex(allowed / allowed.sum(-1, True, dtype=torch.float64)))
        yield self._realised(np.append(shares, 1e-11), greedy.policy)

    def _realised(self, shares: Array, elsewhere: Tensor) -> Tensor:
        """π ∝ x. In a state that the mixture only passes through, x is its visits on the way."""
        used = [(share, vertex) for share, vertex in zip(shares, self.vertices, strict=True) if share > 0]
        x = np.sum([share * vertex.occupancy for share, vertex in used], 0)
        if self.returns.long_run:
            passing = Discounted(1 - 1e-14)
            task = self.mdp.continuing()
            visits = sum(share * passing.occupancy(task, own.policy)[:, None] * own.policy for share, own in used)
            x = np.where(x.any(-1, keepdims=True), x, visits)
        x = np.where(x.any(-1, keepdims=True), x, elsewhere.numpy())
        return torch.from_numpy(x / x.sum(-1, keepdims=True))

    def _infeasible(self, limits: Array, excess: Array) -> InputError:
        least = np.min([vertex.totals[1:] for vertex in self.vertices], 0)
        if (beyond := least > limits).any():
            k = beyond.argmax()
            return InputError(
                f"no policy keeps cost {k} within {limits[k]:.10g}: the least possible is {least[k]:.13g}."
            )
        nearest = ", ".join(f"{limit:.12g}" for limit in limits + excess)
        return InputError(
            f"no policy meets these limits together. Raised evenly, the least that can be met are [{nearest}]."
        )

"""The return within a time limit of T steps, from S₀ ~ d:

    J = E[Σ_{t<T} γᵗ R_{t+1} + γᵀ f(S_T)] = Σ_s d(s) v_0(s),    where    v_t = r_t + γ P_t v_{t+1}    and    v_T = f.

Its policy gradient theorem, with ρ_t(s) = γᵗ Pr(S_t = s) and q_t(s, a) = r(s, a) + γ E[v_{t+1}(next state)], is

    ∇J = Σ_{t<T} Σ_s ρ_t(s) Σ_a ∇π_t(a|s) q_t(s, a).

Autograd finds that from the definition. `_fast/passes.py` is the same by one compiled pass each way.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pgtorch._fast.first_order import shortcut
from pgtorch._fast.passes import Horizon
from pgtorch._runtime.autograd import take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.memory import memory_limit
from pgtorch.errors import InputError
from pgtorch.model.arrays import Numbers, shaped
from pgtorch.model.checks import as_policy, checked, in_form_of
from pgtorch.model.entropy import entropy_bonus, entropy_weights
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import Scalar, counts, plain
from pgtorch.model.weights import Weights, fixed_weights
from pgtorch.objectives.chain import normalised, only_allowed, scatter_sum, with_own_bonus
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.solver.routes import Route, route_for


@dataclass(frozen=True)
class TimeLimited:
    time_limit: int
    gamma: Scalar = 1.0
    weights: Weights = "initial"
    entropy: Scalar = 0.0
    final_values: Any = None
    timed: bool = False
    is_timed_given: bool = True

    def returns(self) -> Returns:
        limit = {name: getattr(self, name) for name in ("time_limit", "final_values", "timed", "is_timed_given")}
        return Returns(plain(self.gamma), self.weights, plain(self.entropy), **limit)

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        pi, weights, final = self._problem(mdp, pi)

        def by_definition(pi: Tensor, members: Any = slice(None)) -> Tensor:
            values = self.first_values(mdp, checked(mdp, pi).unflatten(0, (-1, self._tables)), final)
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=values.device)
            return in_form_of(pi, (own * values).sum(-1).reshape(self.returns().batch(pi)))

        if not self._route(mdp, pi, weights, final).by_kernel:
            return by_definition(pi)
        kernel = Horizon(mdp, plain(self.gamma), self.time_limit, self._tables, weights, final).first_order
        return shortcut(mdp, pi, plain(self.entropy), kernel, by_definition, axes=3 if self.timed else 2)

    def first_values(self, mdp: TabularMDP, pi: Tensor, final: Array | Tensor) -> Tensor:
        """v_0 [B, S] for `pi` [B, T or 1, S, A]."""
        return deque(self._backwards(mdp, pi, final), 1)[0][1]

    def _backwards(self, mdp: TabularMDP, pi: Tensor, final: Array | Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """q_t and v_t, from the last step to the first."""
        pi, probability = normalised(mdp, pi, mdp.tensors()[0].to(pi.device))
        bonus = entropy_bonus(mdp, self.entropy, pi) if counts(self.entropy) else pi.new_zeros(1, self._tables, 1)
        tables, bonuses = pi.unbind(1), bonus.unbind(1)
        back_up = self._backup(mdp, probability)
        values = torch.as_tensor(final, device=pi.device).double().expand(len(pi), -1)
        for t in reversed(range(self.time_limit)):
            q = back_up(values)
            values = (tables[t % self._tables] * q).sum(-1) + bonuses[t % self._tables]
            yield q, values

    def _backup(self, mdp: TabularMDP, probability: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from v_{t+1} [B, S] to q_t = E[r + γ v_{t+1}(next state)]."""
        reward = mdp.tensors()[1].to(probability.device)
        initial = mdp.initial.to(probability.device)

        def back_up(values: Tensor) -> Tensor:
            restart = values @ initial[:, None] if mdp.restarts else values.new_zeros(len(values), 1)
            following = take(torch.cat([values, restart], -1), mdp.head)
            q = scatter_sum(probability * (reward + self.gamma * following), mdp.pair, mdp.mask.size)
            return q.view(-1, *mdp.mask.shape)

        return back_up

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """A_t for a timed policy. For a stationary one, its mean over the steps at which each state is visited."""
        return with_own_bonus(mdp, self.entropy, pi, self._terms(mdp, pi)[0])

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        return in_form_of(pi, self._terms(mdp, pi)[1].reshape(pi.shape[:-1]))

    visits = occupancy

    def optimum(self, mdp: TabularMDP) -> Optimum:
        """Backward induction."""
        self._check_size(mdp, 2 * mdp.n_states * mdp.n_actions)
        allowed = mdp.allowed
        back_up = self._backup(mdp, normalised(mdp, allowed.double(), mdp.tensors()[0].cpu())[1])
        values = torch.as_tensor(self._final(mdp)).cpu().double()
        weights = entropy_weights(mdp, self.entropy, allowed.double())
        tables = []
        for _ in range(self.time_limit):
            q = torch.where(allowed, back_up(values[None])[0], -torch.inf)
            values, actions = q.max(-1)
            if self.entropy:
                logits = only_allowed(mdp, only_allowed(mdp, q - values[:, None]) / self.entropy, -torch.inf)
                values = values + weights * logits.logsumexp(-1)
            tables.append(logits.softmax(-1) if self.entropy else one_hot(actions, mdp.n_actions).double())
        start = torch.as_tensor(fixed_weights(mdp, self.weights)).cpu()[0]
        return Optimum.of(start @ values, torch.stack(tables[::-1]))

    @property
    def _tables(self) -> int:
        return self.time_limit if self.timed else 1

    def _final(self, mdp: TabularMDP) -> Array | Tensor:
        if self.final_values is None:
            return np.zeros(mdp.n_states)
        final = shaped("final_values", self.final_values, (mdp.n_states,))
        if not np.isfinite(Numbers.whole(final).arrays()).all():
            raise InputError("final_values must be finite.")
        return final

    def _check_size(self, mdp: TabularMDP, each_step: int) -> None:
        if (needed := 8 * self.time_limit * each_step) > memory_limit():
            raise InputError(
                f"a time limit of {self.time_limit:,} steps on {mdp.n_states:,} states would take about "
                f"{needed / 1e9:,.0f} GB, and this process may use {memory_limit() / 1e9:,.1f} GB."
            )

    def _problem(self, mdp: TabularMDP, pi: Tensor) -> tuple[Tensor, Array | Tensor, Array | Tensor]:
        """The checked policy, weights and final values."""
        pi = as_policy(mdp, pi)
        is_lean = not self.timed and self._route(mdp, pi).by_kernel
        self._check_size(mdp, 3 * mdp.n_states if is_lean else 8 * len(mdp.pair))
        return pi, fixed_weights(mdp, self.weights, self.returns().batch(pi)), self._final(mdp)

    def _route(self, mdp: TabularMDP, *inputs: Any) -> Route:
        return route_for(mdp, self.gamma, *inputs, self.entropy, limited=True)

    def _terms(self, mdp: TabularMDP, pi: Tensor) -> tuple[Tensor, Tensor]:
        """The advantages [B, K, S, A] with no bonus of the step's own, and the occupancy [B, K, S], for K tables."""
        pi, weights, final = self._problem(mdp, pi)
        tables = checked(mdp, pi).unflatten(0, (-1, self._tables))
        tables, probability = normalised(mdp, tables, mdp.tensors()[0].to(tables.device))
        if self._route(mdp, tables, weights, final).by_kernel and not tables.requires_grad:
            horizon = Horizon(mdp, plain(self.gamma), self.time_limit, self._tables, weights, final)
            _, advantages, occupancy = horizon.terms(tables.numpy(), entropy_bonus(mdp, self.entropy, tables).numpy())
            return torch.from_numpy(advantages), torch.from_numpy(occupancy)
        self._check_size(mdp, 8 * len(mdp.pair))
        q = torch.stack([q for q, _ in self._backwards(mdp, tables, final)][::-1], 1)
        start = torch.as_tensor(weights, device=tables.device)
        visits = torch.stack(list(self._forwards(mdp, tables, probability, start)), 1)
        if not self.timed:
            weighted = (visits[..., None] * q).sum(1, True)
            visits = visits.sum(1, True)
            is_met = visits[..., None] > 0
            q = torch.where(is_met, weighted / visits[..., None].where(is_met, 1), q[:, :1])
        q = q - q.gather(-1, tables.argmax(-1, True))  # which keeps the tiny advantage of a nearly certain action
        return only_allowed(mdp, q - (tables * q).sum(-1, True)), visits

    def _forwards(self, mdp: TabularMDP, pi: Tensor, probability: Tensor, weights: Tensor) -> Iterator[Tensor]:
        """ρ_t [B, S], from the first step to the last."""
        visits = weights.expand(len(pi), -1)
        initial = mdp.initial.to(pi.device)
        for t in range(self.time_limit):
            yield visits
            flows = self.gamma * take((visits[..., None] * pi[:, t % self._tables]).flatten(1), mdp.pair) * probability
            arriving = scatter_sum(flows, mdp.head, mdp.n_states + 1)
            visits = arriving[:, :-1] + mdp.restarts * arriving[:, -1:] * initial

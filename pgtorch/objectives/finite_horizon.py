"""The return within a time limit of T steps, from S₀ ~ d:

    J = E[Σ_{t<T} γᵗ R_{t+1} + γᵀ f(S_T)] = Σ_s d(s) v_0(s),    where    v_t = r_t + γ P_t v_{t+1}    and    v_T = f.

Its policy gradient theorem, with ρ_t(s) = γᵗ Pr(S_t = s) and q_t(s, a) = r(s, a) + γ E[v_{t+1}(next state)], is

    ∇J = Σ_{t<T} Σ_s ρ_t(s) Σ_a ∇π_t(a|s) q_t(s, a).

Autograd finds that from the definition. `passes` is the same by one compiled pass each way.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pgtorch._fast.first_order import FirstOrder, is_ordinary, shortcut
from pgtorch._fast.passes import finish, go, passes_of, place
from pgtorch._runtime.autograd import take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.threads import spread
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.model.arrays import Numbers, plain_array, shaped
from pgtorch.model.checks import as_policy, checked, in_form_of, plain_policies
from pgtorch.model.entropy import entropy_bonus, entropy_weights
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.weights import Weights, check_weights, fixed_weights, is_stationary
from pgtorch.objectives.chain import add_up, normalised
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.objectives.replayed import ADVANTAGES, GRADIENT, OCCUPANCY, replayed

MAX_TIME_LIMIT = 10_000_000


@dataclass(frozen=True)
class FiniteHorizon:
    """The objective E[Σ_{t<T} γᵗ R_{t+1} + γᵀ final_values(S_T)] for T = `time_limit`. Call it as `metric(mdp, pi)`.

    Nothing is earned after termination, not even a final value. With `timed`, `pi` has a table for each step,
    [..., T, S, A]. A batch of exactly T policies needs `timed=False`. Either way `optimum` gives the best timed policy.
    """

    time_limit: int
    gamma: float = 1
    weights: Weights = "initial"
    entropy: float = 0
    final_values: Any = None
    timed: bool | None = None

    def __post_init__(self) -> None:
        vars(self).update(time_limit=check_count("time_limit", self.time_limit, 1, MAX_TIME_LIMIT))
        vars(self).update(gamma=check_number("gamma", self.gamma, 0, 1))
        vars(self).update(entropy=check_number("entropy", self.entropy, 0))
        check_weights(self.weights)
        if is_stationary(self.weights):
            raise InputError("stationary weights belong to the long run, which has no time limit.")

    def returns(self) -> Returns:
        limit = {"time_limit": self.time_limit, "final_values": self.final_values, "timed": self.timed}
        return Returns(self.gamma, self.weights, self.entropy, **limit)

    @not_compiled
    @replayed(GRADIENT)
    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        pi, weights, final = self._problem(mdp, pi)

        def by_definition(pi: Tensor, members: Any = slice(None)) -> Tensor:
            values = self.first_values(mdp, checked(mdp, pi).unflatten(0, (-1, self._tables)), final)
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=values.device)
            return in_form_of(pi, (own * values).sum(-1).reshape(self.returns().batch(pi)))

        if not is_ordinary(mdp, pi) or isinstance(weights, Tensor) or isinstance(final, Tensor):
            return by_definition(pi)

        def by_theorem(policies: Array, bonus: Array, found: FirstOrder) -> None:
            tables = plain_policies(mdp, torch.from_numpy(policies)).unflatten(0, (-1, self._tables)).numpy()
            value, gradient, occupancy = self._by_passes(
                mdp, tables, bonus, weights, final, True, len(found.gradient) > 0
            )
            found.value[:] = value
            if len(found.gradient):
                found.gradient[:] = (gradient / tables.sum(-1, keepdims=True)).reshape(policies.shape)
                found.by_bonus[:] = occupancy.reshape(bonus.shape) if bonus.size else 0

        return shortcut(mdp, pi, self.entropy, by_theorem, by_definition, axes=3 if self.timed else 2)

    def first_values(self, mdp: TabularMDP, pi: Tensor, final: Array | Tensor) -> Tensor:
        """v_0 [B, S] for `pi` [B, T or 1, S, A]."""
        probability, reward, initial = (tensor.to(pi.device) for tensor in mdp.tensors())
        pi, probability = normalised(mdp, pi, probability)
        flows = (take(pi.flatten(-2), mdp.pair) * probability).unbind(1)
        bonuses = (entropy_bonus(mdp, self.entropy, pi) if self.entropy else pi.new_zeros(1, self._tables, 1)).unbind(1)
        values = torch.as_tensor(final, device=pi.device).double().expand(len(pi), -1)
        for t in reversed(range(self.time_limit)):
            restart = values @ initial[:, None] / initial.sum() if mdp.restarts else values.new_zeros(len(pi), 1)
            following = torch.cat([values, restart], -1)
            q = reward + self.gamma * take(following, mdp.head)
            values = add_up(flows[t % self._tables] * q, mdp.state, mdp.n_states) + bonuses[t % self._tables]
        return values

    @not_compiled
    @replayed(ADVANTAGES)
    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """A_t for a timed policy. For a stationary one, its mean over the steps at which each state is visited."""
        return in_form_of(pi, self._terms(mdp, pi)[0].reshape(pi.shape))

    @not_compiled
    @replayed(OCCUPANCY)
    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        return in_form_of(pi, self._terms(mdp, pi)[1].reshape(pi.shape[:-1]))

    def optimum(self, mdp: TabularMDP) -> Optimum:
        """Backward induction."""
        self._check_size(mdp, 2 * mdp.n_states * mdp.n_actions)
        probability, reward, initial = (tensor.cpu() for tensor in mdp.tensors())
        probability = normalised(mdp, mdp.allowed.double(), probability)[1]
        values, tables, allowed = torch.as_tensor(self._final(mdp)).cpu().double(), [], mdp.allowed
        weights = entropy_weights(mdp, self.entropy, allowed.double())
        for _ in range(self.time_limit):
            restart = values @ initial / initial.sum() if mdp.restarts else values.new_zeros(())
            following = take(torch.cat([values, restart[None]]), mdp.head)
            q = add_up(probability * (reward + self.gamma * following), mdp.pair, allowed.numel()).view_as(allowed)
            q = torch.where(allowed, q, -torch.inf)
            values, actions = q.max(-1)
            if self.entropy:
                logits = (q - values[:, None]) / self.entropy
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
        self._check_size(mdp, 8 * len(mdp.pair) if self.timed or not is_ordinary(mdp, pi) else 3 * mdp.n_states)
        return pi, fixed_weights(mdp, self.weights, self.returns().batch(pi)), self._final(mdp)

    def _terms(self, mdp: TabularMDP, pi: Tensor) -> tuple[Array, Array]:
        """The advantages and the occupancy."""
        pi, weights, final = self._problem(mdp, pi)
        tables = plain_policies(mdp, pi).unflatten(0, (-1, self._tables))
        bonus = entropy_bonus(mdp, self.entropy, tables / tables.sum(-1, True)).numpy()
        return self._by_passes(
            mdp.snapshot(), tables.numpy(), bonus, plain_array(weights), plain_array(final), False, True
        )[1:]

    def _by_passes(
        self, mdp: TabularMDP, pi: Array, bonus: Array, weights: Array, final: Array, is_gradient: bool, both_ways: bool
    ) -> tuple[Array, Array, Array]:
        """For `pi` [B, K, S, A]: the values, the gradients or else the advantages, and the occupancies."""
        passes, pi = passes_of(mdp, self.gamma, self.time_limit, self._tables, final), pi / pi.sum(-1, keepdims=True)
        value, table, occupancy = np.empty(len(pi)), np.empty(pi.shape), np.empty(pi.shape[:-1])

        def task(first: int, stop: int) -> None:
            for direction in range(first, stop):
                go(passes, direction == 1)

        for member, tables in enumerate(pi):
            start = weights[member % len(weights)]
            place(passes, tables, bonus[member].reshape(self._tables, bonus[member].size // self._tables), start)
            spread(task, 1 + both_ways, 0.5 * self.time_limit * len(mdp.pair))
            value[member] = (start * passes.values[0, :-1]).sum()
            if both_ways:
                finish(passes, tables, is_gradient, table[member], occupancy[member])
        return value, table, occupancy

"""The return within a time limit of T steps, from S₀ ~ d:

    J = E[Σ_{t<T} γᵗ R_{t+1} + γᵀ f(S_T)] = Σ_s d(s) v_0(s),    where    v_t = r_t + γ P_t v_{t+1}    and    v_T = f.

Its policy gradient theorem, with ρ_t(s) = γᵗ Pr(S_t = s) and q_t(s, a) = r(s, a) + γ E[v_{t+1}(next state)], is

    ∇J = Σ_{t<T} Σ_s ρ_t(s) Σ_a ∇π_t(a|s) q_t(s, a).

Autograd finds that from the definition. `_Theorem` is the same by one compiled pass each way.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.threads import spread
from pgtorch.arrays import Numbers, plain_array, shaped
from pgtorch.checks import as_policy, checked, in_form_of, plain_policies
from pgtorch.entropy import NEGLIGIBLE, entropies, log_policy
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.chain import add_up, normalised
from pgtorch.objectives.passes import Links, links_both_ways, pass_backwards, pass_forwards, sum_over_steps
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.objectives.shortcut import is_ordinary, shortcut
from pgtorch.weights import Weights, check_weights, fixed_weights, is_stationary

MAX_TIME_LIMIT = 10_000_000


@dataclass(frozen=True)
class FiniteHorizon:
    """The objective E[Σ_{t<T} γᵗ R_{t+1} + γᵀ final_values(S_T)] for T = `time_limit`. Call it as `metric(mdp, pi)`.

    Nothing is earned after termination, not even a final value. With `timed`, `pi` has a table for each step,
    [..., T, S, A]. Either way `optimum` gives the best timed policy.
    """

    time_limit: int
    gamma: float = 1
    weights: Weights = "initial"
    entropy: float = 0
    final_values: Any = None
    timed: bool = False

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

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        pi, weights, final = self._problem(mdp, pi)

        def by_definition(pi: Tensor, members: Any = slice(None)) -> Tensor:
            values = self._first_values(mdp, checked(mdp, pi).unflatten(0, (-1, self._tables)), final)
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=values.device)
            return in_form_of(pi, (own * values).sum(-1).reshape(self.returns().batch(pi)))

        if not is_ordinary(mdp, pi) or isinstance(weights, Tensor) or isinstance(final, Tensor):
            return by_definition(pi)

        def by_theorem(policies: Array, differentiate: bool) -> tuple[Array, Array]:
            value, gradient = np.empty(len(policies)), np.empty(policies.shape)
            theorems = self._theorems(mdp, torch.from_numpy(policies), weights, final, differentiate)
            for member, theorem in enumerate(theorems):
                value[member] = theorem.value
                if differentiate:
                    gradient[member] = theorem.gradient()
            return value, gradient

        return shortcut(mdp, pi, by_theorem, by_definition, axes=2 + self.timed)

    def _first_values(self, mdp: TabularMDP, pi: Tensor, final: Array | Tensor) -> Tensor:
        """v_0 [B, S] for `pi` [B, T or 1, S, A]."""
        probability, reward, initial = (tensor.to(pi.device) for tensor in mdp.tensors())
        pi, probability = normalised(mdp, pi, probability)
        flows = (take(pi.flatten(-2), mdp.pair) * probability).unbind(1)
        bonuses = (self.entropy * entropies(pi) if self.entropy else pi.new_zeros(1, self._tables, 1)).unbind(1)
        values = torch.as_tensor(final, device=pi.device).double().expand(len(pi), -1)
        for t in reversed(range(self.time_limit)):
            restart = values @ initial[:, None] / initial.sum() if mdp.restarts else values.new_zeros(len(pi), 1)
            following = torch.cat([values, restart], -1)
            q = reward + self.gamma * take(following, mdp.head)
            values = add_up(flows[t % self._tables] * q, mdp.state, mdp.n_states) + bonuses[t % self._tables]
        return values

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """A_t for a timed policy. For a stationary one, its mean over the steps at which each state is visited."""
        pi, weights, final = self._problem(mdp, pi)
        found = [theorem.advantages() for theorem in self._theorems(mdp, pi, weights, final)]
        return in_form_of(pi, np.reshape(found, pi.shape))

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        pi, weights, final = self._problem(mdp, pi)
        found = [theorem.occupancy for theorem in self._theorems(mdp, pi, weights, final)]
        return in_form_of(pi, np.reshape(found, pi.shape[:-1]))

    def optimum(self, mdp: TabularMDP) -> Optimum:
        """Backward induction."""
        self._check_size(mdp, 2 * mdp.n_states * mdp.n_actions)
        mdp, values = mdp.snapshot(), plain_array(self._final(mdp))
        table, policy = mdp.table, np.zeros((self.time_limit, mdp.n_states, mdp.n_actions))
        for pi in policy[::-1]:
            following = np.append(values, values @ table.initial if mdp.restarts else 0.0)
            q = np.where(mdp.mask, mdp.expected(table.reward + self.gamma * following[mdp.head]), -np.inf)
            if self.entropy:
                logits = torch.from_numpy(q / self.entropy)
                pi[:], values = logits.softmax(-1).numpy(), self.entropy * logits.logsumexp(-1).numpy()
            else:
                pi[np.arange(len(q)), q.argmax(-1)], values = 1, q.max(-1)
        return Optimum(float(plain_array(fixed_weights(mdp, self.weights))[0] @ values), torch.from_numpy(policy))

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

    def _theorems(
        self, mdp: TabularMDP, pi: Tensor, weights: Any, final: Any, both_ways: bool = True
    ) -> Iterator["_Theorem"]:
        weights, mdp = plain_array(weights), mdp.snapshot()
        for member, tables in enumerate(plain_policies(mdp, pi).unflatten(0, (-1, self._tables)).numpy()):
            yield _Theorem(self, mdp, tables, weights[member % len(weights)], plain_array(final), both_ways)


class _Theorem:
    """The terms of the gradient for one policy, whose `tables` [K, S, A] are one, or one for each step."""

    def __init__(
        self, metric: FiniteHorizon, mdp: TabularMDP, tables: Array, start: Array, final: Array, both_ways: bool
    ) -> None:
        self.metric, self.mdp, table = metric, mdp, mdp.table
        self.totals = np.einsum("ksa->ks", tables)[..., None]
        self.pi = tables / self.totals
        self.logs = log_policy(torch.from_numpy(self.pi)).numpy() if metric.entropy else 0.0
        self.pay = mdp.mean_rewards - metric.entropy * self.logs
        rewards = np.zeros((len(tables), mdp.n_states + 1))
        rewards[:, :-1] = np.einsum("ksa,ksa->ks", self.pi, np.broadcast_to(self.pay, self.pi.shape))
        flows = metric.gamma * table.probability * self.pi.reshape(len(tables), -1)[:, mdp.pair]
        self.by_tail, by_head = mdp.derived(links_both_ways)
        restart = table.initial if mdp.restarts else table.initial[:0]
        self.values = np.empty((metric.time_limit + 1, mdp.n_states + 1))
        self.visits = np.empty((metric.time_limit if both_ways else 1, mdp.n_states + 1))
        self.values[-1], self.visits[0] = np.append(final, 0.0), np.append(start, 0.0)

        def on(links: Links) -> Array:
            return np.array([np.bincount(links.of_outcome, row) for row in flows])

        def task(first: int, stop: int) -> None:
            if first == 0:
                pass_backwards(self.by_tail, on(self.by_tail), rewards, restart, self.values)
            if stop == 2:
                pass_forwards(by_head, on(by_head), np.zeros(mdp.n_states + 1), restart, self.visits)

        spread(task, 1 + both_ways, 0.5 * metric.time_limit * len(mdp.pair))
        self.value = float((start * self.values[0, :-1]).sum())

    @cached_property
    def occupancy(self) -> Array:
        """[K, S]."""
        return self.visits[:, :-1] if self.metric.timed else self.visits[:, :-1].sum(0, keepdims=True)

    def _q(self) -> Array:
        """[K, S, A], less τ log π."""
        mdp = self.mdp
        if self.metric.timed:
            following = self.values[1:, mdp.head]
        else:
            sums = np.zeros(len(self.by_tail.other))
            sum_over_steps(self.by_tail, self.visits, self.values, sums)
            visits = self.occupancy[:, mdp.state]
            following = self.values[1:2, mdp.head]  # for a state that is never visited
            np.divide(sums[self.by_tail.of_outcome], visits, out=following, where=visits > 0)
        return np.asarray(self.pay + self.metric.gamma * np.array([mdp.expected(row) for row in following]))

    def _centred(self, q: Array) -> Array:
        for _ in range(2):  # twice keeps the tiny advantage of a nearly certain action, which once would round away
            q = q - np.einsum("ksa,ksa->ks", self.pi, q)[..., None]
        return np.asarray(q * self.mdp.mask)

    def advantages(self) -> Array:
        return self._centred(self._q() + self.metric.entropy * self.logs)

    def gradient(self) -> Array:
        """∂J/∂π. At π = 0 the entropy's term is left out, as it is in the definition."""
        q = self._q() + self.metric.entropy * (self.pi <= NEGLIGIBLE) if self.metric.entropy else self._q()
        return np.asarray(self.occupancy[..., None] / self.totals * self._centred(q))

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
from torch.nn.functional import one_hot

from pgtorch._runtime.autograd import take
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.threads import spread
from pgtorch.arrays import Numbers, plain_array, shaped
from pgtorch.checks import as_policy, checked, in_form_of, plain_policies
from pgtorch.entropy import entropy_bonus, entropy_weights
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.chain import add_up, normalised
from pgtorch.objectives.passes import Links, links_both_ways, pass_backwards, pass_forwards, sum_over_steps
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.objectives.shortcut import FirstOrder, is_ordinary, shortcut
from pgtorch.weights import Weights, check_weights, fixed_weights, is_stationary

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

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        pi, weights, final = self._problem(mdp, pi)

        def by_definition(pi: Tensor, members: Any = slice(None)) -> Tensor:
            values = self.first_values(mdp, checked(mdp, pi).unflatten(0, (-1, self._tables)), final)
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=values.device)
            return in_form_of(pi, (own * values).sum(-1).reshape(self.returns().batch(pi)))

        if not is_ordinary(mdp, pi) or isinstance(weights, Tensor) or isinstance(final, Tensor):
            return by_definition(pi)

        def by_theorem(policies: Array, bonus: Array, found: FirstOrder) -> None:
            differentiate = len(found.gradient) > 0
            tables = plain_policies(mdp, torch.from_numpy(policies)).unflatten(0, (-1, self._tables)).numpy()
            for member, own in enumerate(tables):
                theorem = _Theorem(self, mdp, own, bonus[member], weights[member % len(weights)], final, differentiate)
                found.value[member] = theorem.value
                if differentiate:
                    found.gradient[member] = theorem.gradient()
                if differentiate and bonus.size:
                    found.by_bonus[member] = theorem.occupancy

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

    def _theorems(self, mdp: TabularMDP, pi: Tensor, weights: Any, final: Any) -> Iterator["_Theorem"]:
        weights, final, mdp = plain_array(weights), plain_array(final), mdp.snapshot()
        for member, tables in enumerate(plain_policies(mdp, pi).unflatten(0, (-1, self._tables))):
            bonus = entropy_bonus(mdp, self.entropy, tables / tables.sum(-1, True)).numpy()
            yield _Theorem(self, mdp, tables.numpy(), bonus, weights[member % len(weights)], final, True)


class _Theorem:
    """The terms of the gradient for one policy, whose `tables` [K, S, A] are one, or one for each step."""

    def __init__(
        self,
        metric: FiniteHorizon,
        mdp: TabularMDP,
        tables: Array,
        bonus: Array,
        start: Array,
        final: Array,
        both_ways: bool,
    ) -> None:
        self.metric, self.mdp, table = metric, mdp, mdp.table
        self.totals = np.einsum("ksa->ks", tables)[..., None]
        self.pi = tables / self.totals
        rewards = np.zeros((len(tables), mdp.n_states + 1))
        rewards[:, :-1] = np.einsum("ksa,sa->ks", self.pi, mdp.mean_rewards) + (bonus if bonus.size else 0)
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
        """[K, S, A]."""
        mdp = self.mdp
        if self.metric.timed:
            following = self.values[1:, mdp.head]
        else:
            sums = np.zeros(len(self.by_tail.other))
            sum_over_steps(self.by_tail, self.visits, self.values, sums)
            visits = self.occupancy[:, mdp.state]
            following = self.values[1:2, mdp.head]  # for a state that is never visited
            np.divide(sums[self.by_tail.of_outcome], visits, out=following, where=visits > 0)
        return np.asarray(mdp.mean_rewards + self.metric.gamma * np.array([mdp.expected(row) for row in following]))

    def _centred(self, q: Array) -> Array:
        for _ in range(2):  # twice keeps the tiny advantage of a nearly certain action, which once would round away
            q = q - np.einsum("ksa,ksa->ks", self.pi, q)[..., None]
        return np.asarray(q * self.mdp.mask)

    def advantages(self) -> Array:
        return self._centred(self._q())

    def gradient(self) -> Array:
        """∂J/∂π, with the bonus held fixed."""
        return np.asarray(self.occupancy[..., None] / self.totals * self.advantages())

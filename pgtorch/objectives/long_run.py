"""The average reward per step, in the task that restarts whenever an episode ends:

    r̄_π = Σ_s d_π(s) r_π(s),    where    d_πᵀ P_π = d_πᵀ.

Its policy gradient theorem, with the differential action values q_π(s, a) = r(s, a) − r̄_π + E[h_π(next state)], is

    ∇r̄_π = Σ_s d_π(s) Σ_a ∇π(a|s) q_π(s, a).

Here h_π is the differential state value. The theorem includes the change in d_π, and holds where one closed class is
reached. Autograd differentiates the definition, which covers the choice between several classes too. On a route with a
kernel, `_fast` gives the theorem's terms without it.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._fast import metrics as fast
from pgtorch._fast.quantities import VISITS, quantity
from pgtorch._runtime.autograd import gathered, take
from pgtorch._runtime.compiled import Array
from pgtorch.model.checks import checked, restore_batch
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import Scalar, counts, plain
from pgtorch.objectives.chain import NOISE, Comparison, with_own_bonus
from pgtorch.objectives.discounted import Discounted
from pgtorch.objectives.iteration import Criterion, iterate, iterate_softly
from pgtorch.objectives.protocol import Returns
from pgtorch.objectives.undiscounted import UndiscountedChain
from pgtorch.solver.graph import reaches_several_classes
from pgtorch.solver.routes import route_for
from pgtorch.solver.scaled import Scaled


@dataclass(frozen=True)
class LongRun(Criterion):
    """`scale` · r̄_π. With `scale` = 1 / (1 − γ) that is the average value under stationary weights."""

    entropy: Scalar = 0.0
    scale: Scalar = 1.0

    def chain(self, mdp: TabularMDP, pi: Tensor) -> "LongRunChain":
        return LongRunChain(mdp, pi, self.entropy).anchored()

    def definition(self, mdp: TabularMDP, pi: Tensor, _: Any = None) -> Tensor:
        """Σ_s d_π(s) r_π(s)."""
        chain = LongRunChain(mdp, checked(mdp, pi), self.entropy)
        return restore_batch(pi, (chain.distribution() * chain.rewards()).sum(-1))

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        route = route_for(mdp, 1.0, pi, self.entropy, long_run=True)
        if route.by_kernel:
            task = fast.Task(mdp.continuing(), route, 1.0, self.entropy, long_run=True)
            rate = fast.value(task, pi, mdp.table.initial[None], partial(self.definition, mdp))
        else:
            rate = self.definition(mdp, pi)
        return self._scaled(rate)

    def visits(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """`scale` · d_π."""

        def by_definition(pi: Tensor) -> Tensor:
            return restore_batch(pi, LongRunChain(mdp, checked(mdp, pi)).distribution()[:, :-1])

        return self._scaled(quantity(mdp, pi, VISITS, None, by_definition))

    def _scaled(self, result: Tensor) -> Tensor:
        return (result * self.scale).to(result.dtype) if counts(self.scale - 1) else result

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """d_π, but a transient state that chooses between gains counts by all its visits."""
        if not reaches_several_classes(mdp):
            return self.visits(mdp, pi)
        chain = self.chain(mdp, checked(mdp, pi))
        passing = chain.visits(chain.start.expand(len(chain.pi), -1))[:, :-1]
        is_choosing = chain.gain_advantages()[1].any(-1) & ~chain.closed[:, :-1]
        return restore_batch(pi, self.scale * torch.where(is_choosing, passing, chain.distribution()[:, :-1]))

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        policies = checked(mdp, pi)
        route = route_for(mdp, 1.0, policies, self.entropy, long_run=True)
        task = fast.Task(mdp.continuing(), route, 1.0, self.entropy, long_run=True)
        if (found := fast.advantages(task, policies)) is not None:
            return with_own_bonus(mdp, self.entropy, pi, found)
        chain = self.chain(mdp, policies)
        by_gain, is_by_gain = chain.gain_advantages()
        by_bias = with_own_bonus(mdp, self.entropy, pi, chain.advantages())
        return torch.where(is_by_gain.reshape(pi.shape).to(pi.device), restore_batch(pi, by_gain), by_bias)

    def returns(self) -> Returns:
        return Returns(entropy=plain(self.entropy), long_run=True, scale=plain(self.scale))

    def best_policy(self, mdp: TabularMDP) -> Tensor:
        policy = iterate(mdp, LongRun(), mdp.mask)
        return LongRun(plain(self.entropy)).soft_optimum(mdp, mdp.mask, policy) if self.entropy else policy

    def soft_optimum(self, mdp: TabularMDP, allowed: Array, pi: Tensor) -> Tensor:
        # From a deterministic policy, underflow would split the chain into classes at every step.
        pi = iterate_softly(mdp.continuing(), Discounted(0.9999, entropy=self.entropy), allowed, pi)
        return iterate_softly(mdp, self, allowed, pi)


class LongRunChain(UndiscountedChain):
    """Each closed class is grounded at its root: one of `roots`, or else its last node to be eliminated."""

    def __init__(self, mdp: TabularMDP, pi: Tensor, entropy: Scalar = 0.0, roots: Tensor | None = None) -> None:
        self._roots = roots
        super().__init__(mdp.continuing(), pi, 1.0, entropy)

    def find_roots(self) -> Tensor:
        return super().find_roots() if self._roots is None else self._roots

    def ground(self, leaving: Tensor) -> Tensor:
        self.is_root = self.root == self.nodes
        self.leak = self.leak + self.is_root
        return leaving

    def _class_sums(self, terms: Scaled) -> Scaled:
        return terms.collect(self.root, self.graph.size + 1).map(lambda sums: sums.gather(-1, self.root))

    @cached_property
    def _shares(self) -> Scaled:
        """Each closed class's own stationary distribution: the visits between two visits to its root."""
        visits = self.system.visits(self.is_root.double())
        visits = (visits * Scaled.of((self.closed & self.is_state).double(), visits.exponent is not None)).normal()
        return visits / self._class_sums(visits).map(lambda sums: torch.where(self.closed, sums, 1))

    @cached_property
    def _within_class(self) -> Tensor:
        return self._shares.plain()

    def _class_mean(self, values: Tensor) -> Tensor:
        """The stationary mean of `values` in each node's class; 0 at transient nodes."""
        return self._class_sums(Scaled(torch.where(self.closed, values, 0) * self._within_class)).mantissa

    def distribution(self) -> Tensor:
        """d_π: each class's stationary distribution, times the chance of ending in it."""
        several = self.is_root.sum(-1, True) > 1
        if not gathered(several).any():
            return self._within_class
        start = pad(self.start, (0, 1)).expand(len(self.pi), -1)
        # All that enters a class drains through its root's link to the ground, whose weight is 1.
        ends = self.system.visits(start).map(lambda visits: pad(visits, (0, 1)).gather(-1, self.root)).plain()
        return torch.where(several, ends, 1) * self._within_class

    def anchored(self) -> "LongRunChain":
        """The same chain, rooted at each class's most frequent state. Biases measured from there are accurate."""
        share = self._within_class.detach()
        slots = share.new_zeros(len(share), self.graph.size + 1)
        most = slots.scatter_reduce(-1, self.root, share, "amax").gather(-1, self.root)
        roots = slots.long().scatter_reduce(-1, self.root, self.nodes * (share == most), "amax").gather(-1, self.root)
        return LongRunChain(self.mdp, self.given, self.entropy, torch.where(self.closed, roots, self.root))

    def _gain_sources(self, rewards: Tensor) -> Tensor:
        """The rewards whose values are the gain of `rewards`: each class's own, paid once at its root."""
        return torch.where(self.is_root, self._class_mean(rewards), 0)

    def gain(self, rewards: Tensor) -> Tensor:
        """g, the long-run mean of `rewards` from each node."""
        return torch.where(self.closed, self._class_mean(rewards), self.system.values(self._gain_sources(rewards)))

    @cached_property
    def _surplus(self) -> Tensor:
        """r_π − g. Where g is near the usual reward, each outcome first loses that, which keeps small differences."""
        rewards = self.rewards()
        usual = rewards.detach().gather(-1, self.distribution().detach().argmax(-1, True))
        gain = self.gain(rewards)
        unusual = self.paid(self.reward - usual)
        surplus = torch.where((gain - usual).abs() <= gain.abs(), unusual - self.gain(unusual), rewards - gain)
        return torch.where(self.is_state, surplus, 0)  # the hub takes no time

    @cached_property
    def _bias_sources(self) -> Tensor:
        """The rewards whose values are the bias. Past float64's range its constant is off."""
        return self._surplus - self._gain_sources(self.system.values(self._surplus).clamp(-1e300, 1e300))

    def bias(self) -> Tensor:
        """h = r_π − g + P_π h. Where it passes 1e150 its derivatives, which are about its square, are NaN."""
        bias = self.system.values(self._bias_sources)
        huge = self.wide[:, None] & ~(bias.abs() < 1e150).all(-1, True)
        if not gathered(huge).any():
            return bias
        surplus = Scaled.of(self._surplus.detach(), True)
        offset = self._class_sums(self.system.scaled_values(surplus) * self._shares.map(Tensor.detach))
        sources = surplus + (offset * Scaled.of(-self.is_root.double(), True)).normal()
        exact = self.system.scaled_values(sources).plain().detach()
        return torch.where(huge, exact + _zero_with_nan_derivative(self._surplus, huge), bias)

    @cached_property
    def _by_gain(self) -> Comparison | None:
        if gathered((self.is_root & self.is_state).sum(-1)).max() <= 1:
            return None
        gains = self._gain_sources(self.rewards())
        steps = self.steps(gains)
        sizes = self.at_both_ends(self._gain_sources(self.paid(self.reward.abs())))
        steps = torch.where(steps.abs() > NOISE * sizes, steps, steps - steps.detach())
        return self.comparison(gains, steps, steps.abs())

    def compare(self) -> tuple[Comparison | None, Comparison]:
        sizes = self.paid(self.reward.abs())
        return self._by_gain, self.by_td_errors(self._bias_sources, take(sizes + self.gain(sizes), self.mdp.state))

    def gain_advantages(self) -> tuple[Tensor, Tensor]:
        """How each action changes the gain, and where that outweighs the bias, both [B, S, A].

        It does so in a state whose actions differ in gain, but not for those that π takes in a closed class.
        """
        if self._by_gain is None:
            return torch.zeros_like(self.pi), torch.zeros_like(self.pi, dtype=torch.bool)
        advantage, noise, _ = self._by_gain
        is_recurring = self.closed[:, :-1, None] & (self.pi > 0)
        return advantage, (advantage.abs() > noise).any(-1, True) & ~is_recurring


def _zero_with_nan_derivative(tensor: Tensor, where: Tensor) -> Tensor:
    """0 · √0, whose derivative by `tensor` is 0 · ∞."""
    return 0 * torch.where(where, tensor - tensor.detach(), 1).sqrt()

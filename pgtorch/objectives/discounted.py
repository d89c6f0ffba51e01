"""The discounted objective, for γ < 1 and fixed weights d:

    v̄_π = Σ_s d(s) v_π(s),    where    v_π = r_π + γ P_π v_π.

Its policy gradient theorem, with the discounted occupancy ρ_π(s) = Σ_t γᵗ Pr(S_t = s) from S₀ ~ d, is

    ∇v̄_π = Σ_s ρ_π(s) Σ_a ∇π(a|s) q_π(s, a).

Autograd finds that from the definition. On a route with a kernel, `_fast` gives the same without it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgtorch._fast import metrics as fast
from pgtorch._fast import two_solves
from pgtorch._fast.quantities import VISITS, quantity
from pgtorch.model.checks import checked, restore_batch
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import Scalar, plain
from pgtorch.model.weights import Weights, fixed_weights
from pgtorch.objectives.chain import Chain, with_own_bonus
from pgtorch.objectives.iteration import Criterion, iterate, iterate_softly
from pgtorch.objectives.protocol import Returns
from pgtorch.solver.routes import Method, route_for


@dataclass(frozen=True)
class Discounted(Criterion):
    gamma: Scalar
    weights: Weights = "initial"
    entropy: Scalar = 0.0

    def chain(self, mdp: TabularMDP, pi: Tensor) -> Chain:
        return Chain(mdp, pi, self.gamma, self.entropy)

    def definition(self, mdp: TabularMDP, pi: Tensor, weights: Any) -> Tensor:
        """Σ_s d(s) v_π(s)."""
        values = self.chain(mdp, checked(mdp, pi)).values()[:, :-1]
        return restore_batch(pi, (torch.as_tensor(weights, device=values.device) * values).sum(-1))

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        weights = fixed_weights(mdp, self.weights, pi.shape[:-2])
        route = route_for(mdp, self.gamma, pi, weights, self.entropy)
        if not route.by_kernel:
            return self.definition(mdp, pi, weights)
        return fast.value(fast.Task(mdp, route, self.gamma, self.entropy), pi, weights, partial(self.definition, mdp))

    def visits(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """ρ_π."""
        return self._from_the_start(mdp, pi, lambda chain, start: chain.visits(start))

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        """ρ_π as the weight of each state in the gradient. It leaves out states in which all is over."""
        return self._from_the_start(mdp, pi, lambda chain, start: chain.occupancy(start))

    def _from_the_start(self, mdp: TabularMDP, pi: Tensor, count: Callable[[Chain, Tensor], Tensor]) -> Tensor:
        weights = fixed_weights(mdp, self.weights, pi.shape[:-2])

        def by_definition(pi: Tensor) -> Tensor:
            chain = self.chain(mdp, checked(mdp, pi))
            start = torch.as_tensor(weights, device=chain.pi.device).expand(len(chain.pi), -1)
            return restore_batch(pi, count(chain, start)[:, :-1])

        return quantity(mdp, pi, VISITS, self.gamma, by_definition, weights)

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        policies = checked(mdp, pi)
        task = fast.Task(mdp, route_for(mdp, self.gamma, policies, self.entropy), self.gamma, self.entropy)
        if (found := fast.advantages(task, policies)) is None:
            chain = self.chain(mdp, policies)
            chain.check_defined(torch.as_tensor(fixed_weights(mdp, self.weights, pi.shape[:-2])))
            found = chain.advantages()
        return with_own_bonus(mdp, self.entropy, pi, found)

    def returns(self) -> Returns:
        return Returns(plain(self.gamma), self.weights, plain(self.entropy))

    def best_policy(self, mdp: TabularMDP) -> Tensor:
        gamma, entropy = plain(self.gamma), plain(self.entropy)
        route = route_for(mdp, gamma)
        if route.by_kernel and route.method is not Method.ELIMINATION:
            return torch.from_numpy(two_solves.best_policy(mdp, route.method, gamma, entropy))
        policy = iterate(mdp, Discounted(gamma, self.weights), mdp.mask)
        return iterate_softly(mdp, Discounted(gamma, self.weights, entropy), mdp.mask, policy) if entropy else policy

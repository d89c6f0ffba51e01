"""The discounted objective, for γ < 1 and fixed weights d:

    v̄_π = Σ_s d(s) v_π(s),    where    v_π = r_π + γ P_π v_π.

Its policy gradient theorem, with the discounted occupancy ρ_π(s) = Σ_t γᵗ Pr(S_t = s) from S₀ ~ d, is

    ∇v̄_π = Σ_s ρ_π(s) Σ_a ∇π(a|s) q_π(s, a).

Autograd finds that from the definition. `fused` is the same in one compiled call, and `textbook` by two solves.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgtorch._fast import two_solves
from pgtorch._fast.first_order import is_ordinary, shortcut
from pgtorch._fast.quantities import VISITS, quantity
from pgtorch._fast.theorem import fused, problem_of
from pgtorch.model.checks import checked, plain_policies, restore_batch
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.weights import Weights, fixed_weights
from pgtorch.objectives.chain import Chain
from pgtorch.objectives.iteration import iterate, iterate_softly
from pgtorch.objectives.protocol import Returns
from pgtorch.solver.routes import Method, method_for


@dataclass(frozen=True)
class Discounted:
    gamma: float
    weights: Weights = "initial"
    entropy: float = 0.0

    def chain(self, mdp: TabularMDP, pi: Tensor) -> Chain:
        return Chain(mdp, pi, self.gamma, self.entropy)

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        weights = fixed_weights(mdp, self.weights, pi.shape[:-2])

        def by_definition(pi: Tensor, members: Any = slice(None)) -> Tensor:
            values = self.chain(mdp, checked(mdp, pi)).values()[:, :-1]
            own = torch.as_tensor(weights if len(weights) == 1 else weights[members], device=values.device)
            return restore_batch(pi, (own * values).sum(-1))

        if not is_ordinary(mdp, pi) or isinstance(weights, Tensor):
            return by_definition(pi)
        if self._is_eliminated(mdp):
            return fused(mdp, pi, self.entropy, problem_of(mdp, self.gamma), weights, by_definition)
        return shortcut(mdp, pi, self.entropy, partial(two_solves.first_order, mdp, self.gamma, weights), by_definition)

    def _is_eliminated(self, mdp: TabularMDP) -> bool:
        return method_for(mdp, self.gamma) is Method.ELIMINATION

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        weights = fixed_weights(mdp, self.weights, pi.shape[:-2])

        def by_definition(pi: Tensor) -> Tensor:
            chain = self.chain(mdp, checked(mdp, pi))
            start = torch.as_tensor(weights, device=chain.pi.device).expand(len(chain.pi), -1)
            return restore_batch(pi, chain.occupancy(start)[:, :-1])

        return quantity(mdp, pi, VISITS, self.gamma, by_definition, weights)

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        policies = plain_policies(mdp, pi)
        if self._is_eliminated(mdp):
            return restore_batch(pi, self.chain(mdp, policies).advantages())
        found = two_solves.advantages(mdp.snapshot(), self.gamma, self.entropy, policies.contiguous().numpy())
        return restore_batch(pi, torch.from_numpy(found))

    def returns(self) -> Returns:
        return Returns(self.gamma, self.weights, self.entropy)

    def best_policy(self, mdp: TabularMDP) -> Tensor:
        if not self._is_eliminated(mdp):
            return torch.from_numpy(two_solves.best_policy(mdp, self.gamma, self.entropy))
        policy = iterate(mdp, Discounted(self.gamma, self.weights), mdp.mask)
        return iterate_softly(mdp, self, mdp.mask, policy) if self.entropy else policy

"""The discounted objective, for γ < 1 and fixed weights d:

    v̄_π = Σ_s d(s) v_π(s),    where    v_π = r_π + γ P_π v_π.

Its policy gradient theorem, with the discounted occupancy ρ_π(s) = Σ_t γᵗ Pr(S_t = s) from S₀ ~ d, is

    ∇v̄_π = Σ_s ρ_π(s) Σ_a ∇π(a|s) q_π(s, a).

Autograd finds that from the definition. `fused` is the same in one compiled call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pgtorch.checks import checked, plain_policies, restore_batch
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.chain import Chain
from pgtorch.objectives.fused import fused, problem_of
from pgtorch.objectives.iteration import iterate, iterate_softly
from pgtorch.objectives.protocol import Optimum, Returns
from pgtorch.objectives.shortcut import is_ordinary
from pgtorch.weights import Weights, fixed_weights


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

        if is_ordinary(mdp, pi) and not isinstance(weights, Tensor):
            return fused(mdp, pi, problem_of(mdp, self.gamma, self.entropy), weights, by_definition)
        return by_definition(pi)

    def occupancy(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        chain = self.chain(mdp, checked(mdp, pi))
        start = torch.as_tensor(fixed_weights(mdp, self.weights, pi.shape[:-2]), device=chain.pi.device)
        return restore_batch(pi, chain.occupancy(start.expand(len(chain.pi), -1))[:, :-1])

    def advantages(self, mdp: TabularMDP, pi: Tensor) -> Tensor:
        return restore_batch(pi, self.chain(mdp, plain_policies(mdp, pi)).advantages())

    def returns(self) -> Returns:
        return Returns(self.gamma, self.weights, self.entropy)

    def optimum(self, mdp: TabularMDP) -> Optimum:
        policy = iterate(mdp, Discounted(self.gamma, self.weights), mdp.mask)
        if self.entropy:
            policy = iterate_softly(mdp, self, mdp.mask, policy)
        return Optimum(float(self(mdp, policy)), policy)

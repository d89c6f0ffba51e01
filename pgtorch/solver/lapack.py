"""LU with pivoting, for γ ≤ 0.999: one call, where state reduction in PyTorch makes fifty for each state."""

import torch
from torch import Tensor

from pgtorch.mdp import TabularMDP
from pgtorch.solver.dense import check_size
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System


class LapackSystem(System):
    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        check_size(mdp.n_states)
        n, tail, head = self.graph.size, self.graph.tail, self.graph.head
        places = torch.as_tensor(tail * (n + 1) + head, device=choice.device)
        weights = choice * chance * torch.as_tensor(tail != head, device=choice.device)
        links = Scaled(weights).collect(places, n * (n + 1)).mantissa.unflatten(-1, (n, n + 1))
        # Lᵀ is dominant by columns, so no rows are exchanged, and tiny entries of the inverse keep their digits.
        self.inverse = torch.linalg.inv((torch.diag_embed(links.sum(-1)) - links[..., :n]).mT).mT

    def values(self, rewards: Tensor) -> Tensor:
        return torch.matmul(self.inverse, rewards[..., None])[..., 0]

    def visits(self, sources: Tensor) -> Scaled:
        return Scaled((sources[..., None, :] @ self.inverse)[..., 0, :])

"""LU with pivoting, for γ ≤ 0.999: one call, where state reduction in PyTorch makes fifty for each state."""

import numpy as np
import torch
from torch import Tensor

from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.dense import check_size
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System


class LapackSystem(System):
    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        check_size(mdp.n_states)
        n, tail, head = self.graph.size, self.graph.tail, self.graph.head
        # Lᵀ is dominant by columns, so no rows are exchanged, and tiny entries of the inverse keep their digits.
        places = np.r_[tail * n + tail, head % n * n + tail]
        signs = np.stack([1.0 * (tail != head), -1.0 * ((tail != head) & (head < n))])
        entries = (choice[:, None] * (chance[:, None] * torch.as_tensor(signs, device=choice.device))).flatten(1)
        transposed = Scaled(entries).collect(torch.as_tensor(places, device=choice.device), n * n).mantissa
        self.inverse: Tensor = torch.linalg.inv(transposed.unflatten(-1, (n, n)))  # of Lᵀ

    def values(self, rewards: Tensor) -> Tensor:
        return (self.inverse * rewards[..., None]).sum(-2)

    def visits(self, sources: Tensor) -> Scaled:
        return Scaled((self.inverse * sources[..., None, :]).sum(-1))

"""State reduction in plain PyTorch, for CUDA tensors and `torch.func`. Autograd differentiates it as it stands."""

import torch
from torch import Tensor

from pgtorch._runtime.autograd import gathered
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.system import System

MAX_STATES = 2000
_MAX_WIDE_STATES = 1000  # with a separate exponent, autograd keeps 5 S³ bytes


def check_size(n_states: int, wide: bool = False) -> None:
    if n_states > (limit := _MAX_WIDE_STATES if wide else MAX_STATES):
        raise InputError(
            f"this chain has {n_states:,} states, and the dense solver takes up to {limit:,}"
            f"{' where visits leave the range of float64' if wide else ''}. Use CPU tensors with "
            "`backward` or `torch.autograd.grad`, and a batch in place of `vmap`."
        )


class DenseSystem(System):
    """State reduction in the order of the nodes."""

    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        graph = self.graph
        self.wide = wide is not None and bool(gathered(wide).any())
        check_size(mdp.n_states, self.wide)
        n = graph.size
        weights = Scaled.of(choice, self.wide) * Scaled.of(chance, self.wide)
        places = torch.as_tensor(graph.tail * (n + 1) + graph.head, device=choice.device)
        links = weights.collect(places, n * (n + 1)).map(lambda flat: flat.unflatten(-1, (n, n + 1)))
        self.steps = []
        for _ in range(n):  # eliminate the first node; the last column is the ground
            row = links[:, 0, 1:].map(torch.clone).normal()
            column = links[:, 1:, 0].map(torch.clone).normal()
            pivot = row.sum()
            row = row / pivot
            links = links[:, 1:, 1:] + column[:, :, None] * row[:, None, :]
            self.steps.append((pivot, row[:, :-1], column))

    def values(self, rewards: Tensor) -> Tensor:
        if not self.wide:
            return self._substitute(Scaled(rewards), transposed=False).plain()
        # A reward of 0 has no exponent to carry its derivative, so multiply by L⁻¹ outside the scaled arithmetic.
        identity = torch.eye(rewards.shape[-1], dtype=rewards.dtype, device=rewards.device)
        inverse = self.visits(identity[:, None].expand(-1, len(rewards), -1)).plain()
        inverse = torch.where(rewards == 0, inverse.clamp(max=1e300), inverse)
        return (inverse * rewards).sum(-1).T

    def scaled_values(self, rewards: Scaled) -> Scaled:
        return self._substitute(rewards, transposed=False)

    def visits(self, sources: Tensor) -> Scaled:
        return self._substitute(Scaled.of(sources, self.wide), transposed=True)

    def _substitute(self, vector: Scaled, transposed: bool) -> Scaled:
        firsts = []
        for pivot, row, column in self.steps:
            firsts.append(vector[..., :1].normal() if transposed else vector[..., :1].normal() / pivot)
            vector = vector[..., 1:] + (row if transposed else column) * firsts[-1]
        for first, (pivot, row, column) in zip(reversed(firsts), reversed(self.steps), strict=True):
            first = first.join((column if transposed else row) * vector).sum()
            vector = (first / pivot if transposed else first).join(vector)
        return vector

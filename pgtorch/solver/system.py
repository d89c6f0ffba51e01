"""The protocol of a system: the values, visits and differences of one matrix L, for each member of a batch."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import take
from pgtorch._runtime.compiled import Array
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.graph import graph_of
from pgtorch.solver.scaled import Scaled


class System(ABC):
    """L for links with the weights `choice * chance` [B, links]. Vectors are [B, nodes].

    The two factors come apart because their product may underflow. Members marked `wide` need numbers with a
    separate exponent, which can only happen at γ = 1.
    """

    #: Whether its tensors must be on the CPU.
    cpu_only = False

    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        self.graph = mdp.derived(graph_of)

    @staticmethod
    def rank(mdp: TabularMDP) -> Array:
        """Each node's turn in the elimination. A closed class is best tied to the ground at its last."""
        return np.arange(mdp.n_states + 1)

    @abstractmethod
    def values(self, rewards: Tensor) -> Tensor:
        """x with L x = `rewards`."""

    @abstractmethod
    def visits(self, sources: Tensor) -> Scaled:
        """y with Lᵀ y = `sources`."""

    def differences(self, rewards: Tensor) -> Tensor:
        """x_head − x_tail for each link. Subtracting is accurate enough only where L is well conditioned."""
        values = pad(self.values(rewards), (0, 1))
        return take(values, self.graph.head) - take(values, self.graph.tail)

    def scaled_values(self, rewards: Scaled) -> Scaled:
        """The values of the wide members, with no derivative."""
        return Scaled.of(self.values(rewards.plain()), True)

"""Which system solves a problem. Users never choose."""

from torch import Tensor

from pgtorch._runtime.autograd import transformed
from pgtorch.mdp import TabularMDP
from pgtorch.solver.dense import MAX_STATES, DenseSystem
from pgtorch.solver.sparse import SparseSystem
from pgtorch.solver.system import System


def system_for(mdp: TabularMDP, *tensors: Tensor) -> type[System]:
    """The compiled system, unless a transform or a device needs plain PyTorch. The first tensor is the policy."""
    if any(map(transformed, tensors)) or (not tensors[0].is_cpu and mdp.n_states <= MAX_STATES):
        return DenseSystem
    return SparseSystem


def is_eliminated(mdp: TabularMDP, gamma: float) -> bool:
    return True

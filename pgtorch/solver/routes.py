"""Which method solves a problem. Users never choose.

State reduction is right wherever L may be ill conditioned, or its factor stays sparse. Otherwise LAPACK takes a dense
model, and an iteration one whose factor would fill in.
"""

from enum import Enum

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order
from torch import Tensor

from pgtorch._runtime.autograd import transformed
from pgtorch.model.mdp import TabularMDP, of_links
from pgtorch.solver import WELL_CONDITIONED
from pgtorch.solver.dense import MAX_STATES, DenseSystem
from pgtorch.solver.iterative import IterativeSystem
from pgtorch.solver.lapack import LapackSystem
from pgtorch.solver.sparse import SparseSystem
from pgtorch.solver.system import System

_SMALL = 100  # states, up to which nothing beats the compiled elimination
_PRODUCTS = 200  # of the matrix with a vector, in two typical iterative solves


class Method(Enum):
    ELIMINATION, LAPACK, ITERATION = range(3)


def method_for(mdp: TabularMDP, gamma: float) -> Method:
    """For plain tensors on the CPU."""
    if mdp.n_states <= _SMALL or gamma > WELL_CONDITIONED or mdp.restarts:
        return Method.ELIMINATION
    if 4 * len(mdp.pair) >= mdp.mask.size * mdp.n_states:
        return Method.LAPACK
    return Method.ITERATION if mdp.derived(widest_front) ** 3 / 20 > _PRODUCTS * len(mdp.pair) else Method.ELIMINATION


def system_for(mdp: TabularMDP, gamma: float, *tensors: Tensor) -> type[System]:
    """The first tensor is the policy. A transform or a device needs plain PyTorch."""
    if any(map(transformed, tensors)) or (not tensors[0].is_cpu and mdp.n_states <= MAX_STATES):
        return LapackSystem if gamma <= WELL_CONDITIONED else DenseSystem
    return IterativeSystem if method_for(mdp, gamma) is Method.ITERATION else SparseSystem


@of_links
def widest_front(mdp: TabularMDP) -> int:
    """Roughly the most states that an elimination must hold at once: the widest level of a breadth-first search.

    It is at most the number of links that close a cycle, as a tree does not fill in. Nor does a state that many share.
    """
    n, heads = mdp.n_states, mdp.head.astype(np.int32)
    starts = np.append(mdp.table.starts[:: mdp.n_actions], len(heads))
    links = scipy.sparse.csr_array((np.ones(len(heads), bool), heads, starts.astype(np.int32)), shape=(n + 1, n + 1))
    links.sum_duplicates()
    crowd = 10 * np.sqrt(n)
    ordinary = np.maximum(np.diff(links.indptr), np.bincount(links.indices, minlength=n + 1)) < crowd
    ordinary[n] = False
    if ordinary.sum() < n / 2:
        return n
    links = links[ordinary][:, ordinary] if not ordinary[:-1].all() else links[:n, :n]
    cycles = (links.nnz if links.nnz > 4 * n else scipy.sparse.triu(links + links.T, 1).nnz) - n
    order, before = breadth_first_order(links, int(np.diff(links.indptr).argmax()))
    turn = np.empty(len(before), np.int64)
    turn[order] = np.arange(len(order))
    waiting = np.arange(1, len(order)) - turn[before[order[1:]]]  # the length of the search's queue
    return int(min(waiting.max(initial=0), cycles))


def is_long_run_cheap(mdp: TabularMDP) -> bool:
    """Whether r̄ and d_π, which need an elimination, are worth showing beside a discounted objective."""
    return mdp.n_states <= MAX_STATES or method_for(mdp, 0.0) is Method.ELIMINATION

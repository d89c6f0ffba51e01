"""The elimination order and the factor's pattern. They belong to the MDP, so they are found once.

A *front* is a small dense matrix. Its first nodes are its *pivots*, which it eliminates; the *rest* are later
nodes that they touch, with the ground last. Each front hands what remains of the rest to its parent.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from pgtorch._runtime.compiled import Array, kernel
from pgtorch._runtime.memory import memory_limit
from pgtorch._runtime.products import LARGE_PRODUCT
from pgtorch.errors import InputError
from pgtorch.model.caches import of_links
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.graph import adjacency, graph_of

# `nodes`, `panel`, `block` and `square` are offsets: into the node lists, into each half of the factor
# (pivots × size), and into two kinds of scratch space (rest × rest, size × size).
_FRONT = np.dtype(
    (np.record, [(name, np.int64) for name in ("pivots", "width", "parent", "nodes", "panel", "block", "square")])
)
_FORK_FROM = 2_000_000  # nanoseconds of elimination, from which a second thread pays


class Tree(NamedTuple):
    """What the kernels need to know of a graph."""

    fronts: Array  # children before parents; the last holds the ground alone
    nodes: Array  # the nodes of each front
    above: Array  # for each of those, its position in the parent
    slots: Array  # for each link, its place in the factor
    half: int  # the factor is the pivots' rows, and then as many numbers for their columns


class Analysis(NamedTuple):
    tree: Tree
    rank: Array  # each node's turn in the elimination
    block_space: int
    square_space: int
    work: float  # roughly the nanoseconds of one elimination
    is_tiled: bool
    fork: tuple[int, int, int] | None  # the bounds of the first two runs of fronts, which share no memory


@of_links
def analyse(mdp: TabularMDP) -> Analysis:
    """Order the MDP's graph and lay out its factor. Use it as `mdp.derived(analyse)`."""
    size, tail, head, _ = mdp.derived(graph_of)
    inner = head < size
    links = adjacency(size, np.r_[tail[inner], head[inner]], np.r_[head[inner], tail[inner]])
    if _dense_bytes(size) > memory_limit():
        # Minimum degree takes hours on a large graph with no good order. A cheap order tells that case apart.
        cheap = _crowded_last(links, lambda part: reverse_cuthill_mckee(part, symmetric_mode=True))
        check_memory(mdp, _dense_bytes(int(_symbolic(links, cheap)[2].max())))
    order, parent, count = _symbolic(links, _crowded_last(links, _minimum_degree))
    top = _tops(parent, count)
    order = order[np.argsort(top, kind="stable")]
    rank = np.argsort(np.append(order, size))
    fronts, front_of = _fronts(top, parent, count)
    n_nodes = int(fronts["nodes"][-1]) + 1
    half = int(fronts["panel"][-1])
    block_space, square_space = _lay_out_scratch(fronts)
    work = 10 * len(tail) + 4 * half + 0.05 * np.dot(fronts["pivots"], fronts["width"] ** 2.0)
    first, last = _best_subtree(fronts) if work > _FORK_FROM else (0, 0)
    fork = (0, first, last) if first else None
    if fork:  # the subtree gets scratch of its own
        fronts["block"][first : last + 1] += block_space
        block_space = int((fronts["block"] + (fronts["width"] - fronts["pivots"]) ** 2).max())
    check_memory(mdp, 8 * (3 * half + block_space + square_space))
    ranked, above = _front_nodes(links.indptr, links.indices, order, rank, fronts, front_of, n_nodes)
    slots = _slots(rank[tail], rank[head], fronts, front_of, ranked, half)
    tree = Tree(fronts, np.append(order, size).astype(np.uint32)[ranked], above, slots, half)
    is_tiled = int(fronts["width"].max()) ** 3 >= 4 * LARGE_PRODUCT  # a front of size m has no product above m³ / 4
    return Analysis(tree, rank[:size], block_space, square_space, float(work), is_tiled, fork)


def _dense_bytes(size: int) -> int:
    """The factor of one full front, its differences and their scratch space."""
    return 32 * size * size


def check_memory(mdp: TabularMDP, needed: int, policies: int = 1) -> None:
    """Refuse factors of `needed` bytes each that would not fit."""
    if needed * policies > memory_limit():
        cause = f"each of the {policies:,} policies in the batch needs a factor of its own. Use smaller batches."
        if policies == 1:
            cause = (
                f"its {mdp.n_states:,} states are so interconnected that the factor fills in. "
                "Use fewer states or more local transitions, or sample with `reinforce`."
            )
        raise InputError(
            f"solving this MDP exactly would take about {needed * policies / 1e9:,.0f} GB, and this process may use "
            f"{memory_limit() / 1e9:,.1f} GB: {cause}"
        )


def _crowded_last(links: scipy.sparse.csr_array, ordering: Callable[[scipy.sparse.csr_array], Array]) -> Array:
    """Order most nodes by `ordering`, then those with very many links, which would slow it, then the hub."""
    crowded = np.diff(links.indptr) > 10 * np.sqrt(links.shape[0])
    crowded[-1] = True
    rest = np.flatnonzero(~crowded)
    first = rest[ordering(links[rest][:, rest])] if len(rest) else rest
    return np.concatenate([first, np.flatnonzero(crowded)])


def _minimum_degree(links: scipy.sparse.csr_array) -> Array:
    """SciPy offers this order only with a factorisation, so ask for one that drops every entry."""
    dominant = (links + 1e15 * scipy.sparse.eye_array(links.shape[0], format="csr")).T
    options = {"drop_tol": 1.0, "fill_factor": 1, "diag_pivot_thresh": 0, "panel_size": 1, "relax": 1}
    factor = spilu(dominant, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True}, **options)
    return np.argsort(factor.perm_c)


def _symbolic(links: scipy.sparse.csr_array, order: Array) -> tuple[Array, Array, Array]:
    """An equivalent order that keeps subtrees together, each turn's parent, and how many later nodes it touches."""
    order = order[np.argsort(_postorder(_parents(links.indptr, links.indices, order)))]
    parent = _parents(links.indptr, links.indices, order)
    return order, parent, _counts(links.indptr, links.indices, order, parent)


@kernel
def _ranks(order: Array) -> Array:
    rank = np.empty(len(order), np.int64)
    for turn in range(len(order)):
        rank[order[turn]] = turn
    return rank


@kernel
def _parents(starts: Array, neighbours: Array, order: Array) -> Array:
    """The elimination tree: the first later node that each touches once the earlier ones are gone."""
    n = len(order)
    rank = _ranks(order)
    parent, shortcut = np.full(n, n), np.full(n, n)
    for i in range(n):
        for entry in range(starts[order[i]], starts[order[i] + 1]):
            k = rank[neighbours[entry]]
            while k < i:
                if shortcut[k] == n:
                    parent[k] = i
                shortcut[k], k = i, shortcut[k]
    return parent


@kernel
def _postorder(parent: Array) -> Array:
    """Each node's turn when every subtree is a run of turns that ends with its root."""
    n = len(parent)
    size, turn = np.full(n + 1, 1), np.full(n, 0)
    for i in range(n):
        size[parent[i]] += size[i]
    free = np.full(n + 1, n)  # the end of the turns left for a node's children
    for i in range(n - 1, -1, -1):
        turn[i] = free[i] = free[parent[i]] - 1
        free[parent[i]] -= size[i]
    return turn


@kernel
def _counts(starts: Array, neighbours: Array, order: Array, parent: Array) -> Array:
    """How many later nodes each pivot touches, in time that does not grow with the answer.

    Node i is touched along the tree's paths from its earlier neighbours up to i. Mark +1 at each neighbour, −1
    where consecutive paths join, and −1 at i: the marks in a subtree then sum to the count of its root.
    """
    n = len(order)
    rank = _ranks(order)
    count = np.full(n + 1, 0)
    previous = np.full(n, -1)
    merged = np.arange(n + 1)
    for k in range(n):
        for entry in range(starts[order[k]], starts[order[k] + 1]):
            i = rank[neighbours[entry]]
            if i > k:
                join = previous[i] if previous[i] >= 0 else i
                while merged[join] != join:
                    merged[join] = merged[merged[join]]
                    join = merged[join]
                count[k] += 1
                count[join] -= 1
                previous[i] = k
        merged[k] = parent[k]
        count[parent[k]] += count[k]
    return count[:n]


@kernel
def _cost(pivots: int, rest: int) -> float:
    """Roughly the nanoseconds of a front: its upkeep, handing up the rest, its panels, and its products."""
    size = pivots + rest
    return 20 + 1.0 * rest * rest + 8.0 * pivots * size + 0.05 * pivots * (size * rest + pivots * pivots / 3)


@kernel
def _tops(parent: Array, count: Array) -> Array:
    """For each node, the last pivot of its front. A child joins its parent's front where that is cheaper."""
    n = len(parent)
    top = np.arange(n)
    pivots = np.full(n, 1)
    for k in range(n):
        up = parent[k]
        if up < n:
            apart = _cost(pivots[k], count[k] + 1) + _cost(pivots[up], count[up] + 1)
            if _cost(pivots[k] + pivots[up], count[up] + 1) <= apart:
                top[k], pivots[up] = up, pivots[up] + pivots[k]
    for k in range(n - 1, -1, -1):
        top[k] = top[top[k]]
    return top


def _fronts(top: Array, parent: Array, count: Array) -> tuple[Array, Array]:
    """The fronts, in the order of their last pivots, and the front of each turn once pivots are sorted by them."""
    lasts, front_of, pivots = np.unique(top, return_inverse=True, return_counts=True)
    fronts = np.zeros(len(lasts) + 1, _FRONT)
    front_of = np.append(front_of, len(lasts))
    fronts["pivots"][:-1], fronts["width"] = pivots, np.append(pivots + count[lasts], 0) + 1
    fronts["parent"] = np.append(front_of[parent[lasts]], len(lasts))
    fronts["nodes"][1:] = fronts["width"][:-1].cumsum()
    fronts["panel"][1:] = (pivots * fronts["width"][:-1]).cumsum()
    return fronts, np.sort(front_of)


@kernel
def _lay_out_scratch(fronts: Array) -> tuple[int, int]:
    """A front's scratch lives from its first child's turn to its own. Two stacks, by depth, make that LIFO."""
    n = len(fronts)
    side = np.full(n, 0)
    first_child = np.arange(n)
    for f in range(n - 2, -1, -1):
        side[f] = 1 - side[fronts[f].parent]
        first_child[fronts[f].parent] = f
    top, peak = np.full(4, 0), np.full(4, 0)  # blocks on two sides, then squares on two sides
    for f in range(n - 1):
        for g in (f, fronts[f].parent):
            if first_child[g] == f:
                front, s = fronts[g], side[g]
                front.block, front.square = top[s], top[2 + s]
                top[s] += (front.width - front.pivots) ** 2
                top[2 + s] += front.width**2
                peak[s], peak[2 + s] = max(peak[s], top[s]), max(peak[2 + s], top[2 + s])
        top[side[f]], top[2 + side[f]] = fronts[f].block, fronts[f].square
    for f in range(n):
        fronts[f].block += side[f] * peak[0]
        fronts[f].square += side[f] * peak[2]
    return peak[0] + peak[1], peak[2] + peak[3]


@kernel
def _best_subtree(fronts: Array) -> tuple[int, int]:
    """The first and last front of the subtree that saves most beside the fronts before it; zeros if little."""
    n = len(fronts)
    first, before = np.arange(n), np.zeros(n)  # each subtree's first front, and the cost of those before each front
    best = 0
    most = _FORK_FROM / 4
    for f in range(n - 1):
        front = fronts[f]
        before[f + 1] = before[f] + _cost(front.pivots, front.width - front.pivots)
        first[front.parent] = min(first[front.parent], first[f])
        saved = min(before[first[f]], before[f] - before[first[f]])
        if saved > most:
            best, most = f, saved
    return first[best], best


@kernel
def _front_nodes(
    starts: Array, neighbours: Array, order: Array, rank: Array, fronts: Array, front_of: Array, n_nodes: int
) -> tuple[Array, Array]:
    """The turns of each front's nodes, ascending, and their positions in the parent."""
    n = len(order)
    nodes, above = np.empty(n_nodes, np.uint32), np.empty(n_nodes, np.uint32)
    filled, latest = np.full(len(fronts), 0), np.full(len(fronts), -1)
    for i in range(n):
        f = front_of[i]
        nodes[fronts[f].nodes + filled[f]], latest[f] = i, i
        filled[f] += 1
        for entry in range(starts[order[i]], starts[order[i] + 1]):
            f = front_of[min(rank[neighbours[entry]], i)]
            while latest[f] != i:
                up = fronts[f].parent
                place = fronts[f].nodes + filled[f]
                nodes[place], above[place], latest[f] = i, filled[up] - (latest[up] == i), i
                filled[f] += 1
                f = up
    for f in range(len(fronts)):
        place = fronts[f].nodes + filled[f]
        nodes[place], above[place] = n, fronts[fronts[f].parent].width - 1
    return nodes, above


@kernel
def _slots(tails: Array, heads: Array, fronts: Array, front_of: Array, nodes: Array, half: int) -> Array:
    """A link lies in the row of its tail or the column of its head, whichever is eliminated first."""
    slots = np.empty(len(tails), np.uint64)
    for link in range(len(tails)):
        early = min(tails[link], heads[link])
        late = max(tails[link], heads[link])
        front = fronts[front_of[early]]
        low = 0
        high = front.width - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if nodes[front.nodes + middle] < late else (low, middle)
        row = front.panel + (early - np.int64(nodes[front.nodes])) * front.width
        slots[link] = row + low + (half if tails[link] > early else 0)
    return slots

"""The compiled passes of a finite horizon: values backwards in time, and visits forwards."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.mdp import TabularMDP, of_links
from pgtorch.solver.arithmetic import dot


class Links(NamedTuple):
    """The distinct moves from a node to a node, grouped by one end. Node S is where terminating outcomes lead."""

    starts: Array  # node i has the links starts[i]:starts[i + 1]
    other: Array  # the node at each link's other end
    of_outcome: Array  # each outcome's link


@of_links
def links_both_ways(mdp: TabularMDP) -> tuple[Links, Links]:
    """By tail, and by head."""

    def grouped(own: Array, other: Array) -> Links:
        size = mdp.n_states + 1
        keys, of_outcome = np.unique(own * size + other, return_inverse=True)
        starts = np.searchsorted(keys, np.arange(size + 1) * size)
        return Links(starts.astype(np.uint32), (keys % size).astype(np.uint32), of_outcome)

    return grouped(mdp.state, mdp.head), grouped(mdp.head, mdp.state)


@lean_kernel
def add_product(links: Links, weights: Array, source: Array, base: Array, target: Array) -> None:
    """target = base + M source, where M has `weights` on the links."""
    starts, other, weight, known = at(links.starts, 0), at(links.other, 0), at(weights, 0), at(source, 0)
    link = np.uint32(0)
    for node in range(len(target)):
        total, stop = at(base, node)[0], starts[node + 1]
        while link < stop:
            total += weight[link] * known[other[link]]
            link += np.uint32(1)
        at(target, node)[0] = total


@lean_kernel
def pass_backwards(links: Links, weights: Array, rewards: Array, restart: Array, values: Array) -> None:
    """Fill `values` [T + 1, S + 1] from its last row. `weights` and `rewards` have a row for each step, or one."""
    n = len(restart)
    for t in range(len(values) - 1, -1, -1):
        if t < len(values) - 1:
            add_product(links, weights[t % len(weights)], values[t + 1], rewards[t % len(rewards)], values[t])
        if n:
            values[t, n] = dot(at(restart, 0), at(values[t], 0), n)


@lean_kernel
def pass_forwards(links: Links, weights: Array, nothing: Array, restart: Array, visits: Array) -> None:
    """Fill `visits` [T, S + 1] from its first row."""
    for t in range(1, len(visits)):
        add_product(links, weights[(t - 1) % len(weights)], visits[t - 1], nothing, visits[t])
        for s in range(len(restart)):
            visits[t, s] += visits[t, -1] * restart[s]


@lean_kernel
def sum_over_steps(links: Links, visits: Array, values: Array, result: Array) -> None:
    """Σ_t visits[t, tail] · values[t + 1, head] for each link, eight steps at a time, while they are in the cache."""
    starts, head, size, whole = at(links.starts, 0), at(links.other, 0), visits.shape[1], len(visits) // 8 * 8
    for t in range(0, whole, 8):
        for tail in range(size):
            here = at(visits, t * size + tail)
            for link in range(starts[tail], starts[tail + 1]):
                there, total = at(values, (t + 1) * size + head[link]), 0.0
                for later in range(8):
                    total += here[later * size] * there[later * size]
                at(result, link)[0] += total
    for t in range(whole, len(visits)):
        for tail in range(size):
            for link in range(starts[tail], starts[tail + 1]):
                result[link] += visits[t, tail] * values[t + 1, head[link]]

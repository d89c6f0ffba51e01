"""Multifrontal state reduction, and the sweeps over its factor.

Eliminating node i leaves its *pivot* p_i, the sum of its links to later nodes and the ground; its *row* q_ij,
those links over p_i; and its *column* w_ji, the links to it from later nodes. Each w_jk then gains w_ji q_ik.
Self-links are never read, so nothing is subtracted. A front keeps rows and columns as two panels of
pivots × size, with p_i on the diagonal of the rows. Vectors have one entry more than the nodes, for the ground.
"""

from typing import Any, TypeAlias

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel, step_kernel
from pgtorch._runtime.intrinsics import at, zero
from pgtorch.solver.arithmetic import add, div, dot, mul, multiply_add, sub, total
from pgtorch.solver.ordering import Tree

Span: TypeAlias = tuple[int, int]
Pointers: TypeAlias = tuple[Pointer, Pointer, Pointer]

# Rows of differences share matrix products: a band for what lies after it, and a block for the rest.
_BAND, _BLOCK = 128, 16


@step_kernel
def eliminate(tree: Tree, factor: Array, scratch: Array, first: int | np.int64, stop: int) -> None:
    """Turn the links' weights, added up in their slots, into the factor: for the fronts from `first` to `stop`.

    `scratch` is zero before the first front of all, and after the last but the ground's.
    """
    for f in range(first, stop):
        front = tree.fronts[f]
        k, m = front.pivots, front.width
        rows, columns = at(factor, front.panel), at(factor, tree.half + front.panel)
        _eliminate_pivots(rows, columns, k, m)
        parent = tree.fronts[front.parent]
        above = at(tree.above, front.nodes + k)
        r = m - k
        panels = at(factor, parent.panel), at(factor, tree.half + parent.panel), at(scratch, parent.block)
        rest = at(scratch, front.block), at(columns, k), at(rows, k)
        if k == 1 and tree.fronts[f - 1].parent != f:  # most fronts: one pivot and no child, so they need no scratch
            _hand_up(rest, True, r, above, panels, parent.pivots, parent.width)
            continue
        multiply_add(rest[0], rest[1], rest[2], (r - 1, r, k), (r, m), True)
        _hand_up(rest, False, r, above, panels, parent.pivots, parent.width)
        for entry in range(r * r):
            rest[0][entry] = zero(rows)


@inner_kernel
def _eliminate_pivots(rows: Pointer, columns: Pointer, k: int, m: int) -> None:
    for i in range(k):
        row = at(rows, i * m)
        done = i + 1
        pivot = row[i] = total(at(row, done), m - done)
        for j in range(done, m):
            row[j] = div(row[j], pivot)
        # Bring the next 2^b pivots up to date with the last 2^b, for the largest 2^b that divides `done`.
        # That is recursive halving without recursion, and leaves most of the work to large products.
        span = done & -done
        if done < k:
            shape = (min(span, k - done), m - done, span)
            ahead = done * m + done
            behind = (done - span) * m + done
            multiply_add(at(rows, ahead), at(columns, behind), at(rows, behind), shape, (m, m), True)
            multiply_add(at(columns, ahead), at(rows, behind), at(columns, behind), shape, (m, m), True)


@inner_kernel
def _link(rest: Pointers, is_leaf: bool, r: int, a: int, b: int) -> Any:
    """The weight from a to b among the rest: in its block or, for a leaf, the product of its column and its row."""
    block, column, row = rest
    return mul(column[a], row[b]) if is_leaf else block[a * r + b]


@inner_kernel
def _hand_up(rest: Pointers, is_leaf: bool, r: int, above: Pointer, parent: Pointers, k: int, m: int) -> None:
    """Add the links among the rest to the parent: its panels where they touch its pivots, else its own rest."""
    rows, columns, parent_rest = parent
    split = 0
    while above[split] < k:
        row, column = at(rows, above[split] * m), at(columns, above[split] * m)
        for b in range(split + 1, r):
            row[above[b]] = add(row[above[b]], _link(rest, is_leaf, r, split, b))
            column[above[b]] = add(column[above[b]], _link(rest, is_leaf, r, b, split))
        split += 1
    for a in range(split, r - 1, 2):  # an odd row is paired with the ground's, which holds zeros
        row, below = at(parent_rest, (above[a] - k) * (m - k) - k), at(parent_rest, (above[a + 1] - k) * (m - k) - k)
        for b in range(split, r):
            j = above[b]
            row[j] = add(row[j], _link(rest, is_leaf, r, a, b))
            below[j] = add(below[j], _link(rest, is_leaf, r, a + 1, b))


@step_kernel
def forward(tree: Tree, factor: Array, vector: Array, transposed: bool | np.bool_) -> None:
    """Carry b (or c, if transposed) to later nodes. For values this leaves b_i / p_i: the reward until one."""
    for f in range(len(tree.fronts) - 1):
        front = tree.fronts[f]
        nodes = at(tree.nodes, front.nodes)
        m = front.width
        for i in range(front.pivots):
            row = at(factor, front.panel + i * m)
            if not transposed:
                vector[nodes[i]] = div(vector[nodes[i]], row[i])
            links = at(row, 0 if transposed else tree.half)
            carried = vector[nodes[i]]
            for j in range(i + 1, m - 1):
                vector[nodes[j]] = add(vector[nodes[j]], mul(links[j], carried))


@step_kernel
def backward(tree: Tree, factor: Array, vector: Array, transposed: bool | np.bool_) -> None:
    """After `forward`, finish the values (or the visits, if transposed), last node first."""
    for f in range(len(tree.fronts) - 2, -1, -1):
        front = tree.fronts[f]
        nodes = at(tree.nodes, front.nodes)
        m = front.width
        for i in range(front.pivots - 1, -1, -1):
            row = at(factor, front.panel + i * m)
            links = at(row, tree.half if transposed else 0)
            result = vector[nodes[i]]
            for j in range(m - 2, i, -1):
                result = add(result, mul(links[j], vector[nodes[j]]))
            vector[nodes[i]] = div(result, row[i]) if transposed else result


@step_kernel
def differences(tree: Tree, factor: Array, carried: Array, result: Array, scratch: Array) -> None:
    """After `forward`, find E_ij = x_j − x_i on the factor's pattern, without ever forming x.

    As x_i = b_i + Σ_l q_il x_l and Σ_l q_il = 1, E_ij = Σ_l q_il E_lj − b_i. `result` is shaped like the rows.
    """
    scratch[tree.fronts[-1].square] = 0
    for f in range(len(tree.fronts) - 2, -1, -1):
        front, parent = tree.fronts[f], tree.fronts[tree.fronts[f].parent]
        k = front.pivots
        m = front.width
        nodes = at(tree.nodes, front.nodes)
        above = at(tree.above, front.nodes)
        q, e = at(factor, front.panel), at(scratch, front.square)
        for a in range(k, m):
            source = at(scratch, parent.square + above[a] * parent.width)
            for b in range(k, m):
                e[a * m + b] = source[above[b]]
        for i in range(k):
            start = sub(zero(e), carried[nodes[i]])
            for j in range(i, m):
                e[i * m + j] = start
        for top in range(k, 0, -_BAND):
            bottom = max(top - _BAND, 0)
            _add_later(q, e, (bottom, top), (top, m), (top, m), m)
            for high in range(top, bottom, -_BLOCK):
                low = max(high - _BLOCK, bottom)
                _add_later(q, e, (low, high), (high, top), (high, m), m)
                _add_later(q, e, (low, high), (top, m), (high, top), m)
                _difference_rows(q, e, low, high, m)
        rows = at(result, front.panel)
        for entry in range(k * m):
            rows[entry] = e[entry]


@step_kernel
def _add_later(q: Pointer, e: Pointer, rows: Span, terms: Span, columns: Span, m: int) -> None:
    """E_ij += Σ_l q_il E_lj, for i among `rows`, l among `terms` and j among `columns`."""
    shape = rows[1] - rows[0], columns[1] - columns[0], terms[1] - terms[0]
    shares, later = at(q, rows[0] * m + terms[0]), at(e, terms[0] * m + columns[0])
    multiply_add(at(e, rows[0] * m + columns[0]), shares, later, shape, (m, m), False)


@inner_kernel
def _difference_rows(q: Pointer, e: Pointer, low: int, high: int, m: int) -> None:
    """Finish rows `low` to `high` of E and their mirror images. They have all terms from later rows and columns."""
    later = m - high
    for i in range(high - 1, low - 1, -1):
        row, shares = at(e, i * m), at(q, i * m + i + 1)
        multiply_add(at(row, high), shares, at(e, (i + 1) * m + high), (1, later, high - i - 1), (m, m), False)
        for j in range(i + 1, high):
            row[j] = sub(row[j], dot(shares, at(e, j * m + i + 1), m - i - 1))
        for j in range(i + 1, m):
            e[j * m + i] = sub(zero(e), row[j])
        row[i] = zero(e)


@inner_kernel
def link_difference(tree: Tree, rows: Array, link: int) -> Any:
    """x_head − x_tail, from the result of `differences`."""
    slot = np.int64(tree.slots[link])
    start = at(rows, 0)
    return start[slot] if slot < tree.half else sub(zero(start), start[slot - tree.half])


@step_kernel
def absorb_flows(tree: Tree, factor: Array, flows: Array, vector: Array, scratch: Array) -> None:
    """The transpose of `differences`: add to `vector` what flows along the links bring to each node.

    `flows` is shaped like the factor. Flow that returns to where it began lands on a diagonal and is dropped,
    rather than added and subtracted. `scratch` is zero before.
    """
    for f in range(len(tree.fronts) - 1):
        front, parent = tree.fronts[f], tree.fronts[tree.fronts[f].parent]
        k = front.pivots
        m = front.width
        nodes = at(tree.nodes, front.nodes)
        above = at(tree.above, front.nodes)
        g = at(scratch, front.square)
        for i in range(k):
            net = at(flows, front.panel + i * m)
            after = i + 1
            for j in range(after, m):
                net[j] = sub(add(net[j], g[i * m + j]), add(net[tree.half + j], g[j * m + i]))
            vector[nodes[i]] = sub(vector[nodes[i]], total(at(net, after), m - after))
            shares = at(factor, front.panel + i * m + after)
            shape = (m - after, m - after, 1)
            multiply_add(at(g, after * m + after), shares, at(net, after), shape, (m, m), True)
        for a in range(k, m):
            target = at(scratch, parent.square + above[a] * parent.width)
            for b in range(k, m):
                target[above[b]] = add(target[above[b]], g[a * m + b])
        for entry in range(m * m):
            g[entry] = zero(g)

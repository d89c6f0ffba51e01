"""The kernels of operations that are not elementwise. Most take arrays [outer, n, inner], and work along the middle.

Each returns whether it declined. One that is given an index out of range does, and PyTorch then raises its own error.
"""

import numpy as np

from pgtorch._runtime.compiled import Array, inner_kernel
from pgtorch._runtime.intrinsics import at, gemm
from pgtorch.solver.arithmetic import dot, total


@inner_kernel
def sum_rows(x: Array, result: Array) -> bool:
    """For floats, where `inner` is 1. It adds them in any order, so that it is vectorised."""
    for i in range(len(x)):
        result[i, 0] = total(at(x[i], 0), x.shape[1])
    return False


@inner_kernel
def sum(x: Array, result: Array) -> bool:
    outer, n, inner = x.shape
    for i in range(outer):
        if inner == 1:
            so_far = x.dtype.type(0)
            for k in range(n):
                so_far += x[i, k, 0]
            result[i, 0] = so_far
        else:
            for j in range(inner):
                result[i, j] = 0
            for k in range(n):
                for j in range(inner):
                    result[i, j] += x[i, k, j]
    return False


@inner_kernel
def max(x: Array, result: Array, where: Array) -> bool:
    """The first of the largest, or a NaN."""
    outer, n, inner = x.shape
    for i in range(outer):
        for j in range(inner):
            top, best = x[i, 0, j], 0
            for k in range(1, n):
                value = x[i, k, j]
                if value > top or (value != value and top == top):
                    top, best = value, k
            result[i, j], where[i, j] = top, best
    return False


@inner_kernel
def cumsum(x: Array, result: Array) -> bool:
    outer, n, inner = x.shape
    for i in range(outer):
        for j in range(inner):
            so_far = x.dtype.type(0)
            for k in range(n):
                so_far += x[i, k, j]
                result[i, k, j] = so_far
    return False


@inner_kernel
def _place(index: int, n: int, wraps: bool) -> np.uint64:
    """If it `wraps`, a negative index counts from the end. Unsigned, one that is out of range is at least `n`."""
    return np.uint64(index + n * (wraps & (index < 0)))


@inner_kernel
def gather(wraps: bool, source: Array, index: Array, result: Array) -> bool:
    outer, m, inner = index.shape
    n = source.shape[1]
    for i in range(outer):
        for j in range(inner):
            for k in range(m):
                place = _place(index[i, k, j], n, wraps)
                if place >= np.uint64(n):
                    return True
                result[i, k, j] = source[i, place, j]
    return False


@inner_kernel
def scatter(wraps: bool, adds: bool, base: Array, index: Array, values: Array, result: Array) -> bool:
    outer, m, inner = index.shape
    n = base.shape[1]
    for entry in range(base.size):
        result.flat[entry] = base.flat[entry]
    for i in range(outer):
        for j in range(inner):
            for k in range(m):
                place = _place(index[i, k, j], n, wraps)
                if place >= np.uint64(n):
                    return True
                result[i, place, j] = values[i, k, j] + result[i, place, j] if adds else values[i, k, j]
    return False


@inner_kernel
def matrix_times_vector(matrix: Array, vector: Array, result: Array) -> bool:
    for i in range(len(matrix)):
        result[i] = dot(matrix[i], vector, len(vector))
    return False


@inner_kernel
def vector_times_matrix(matrix: Array, vector: Array, result: Array) -> bool:
    for j in range(len(result)):
        result[j] = 0
    for i in range(len(matrix)):
        factor = vector[i]
        for j in range(len(result)):
            result[j] += factor * matrix[i, j]
    return False


@inner_kernel
def matrix_products(transposed: bool, a: Array, b: Array, result: Array) -> bool:
    """A B, or Aᵀ B, for each pair in a batch."""
    count, rows, columns = result.shape
    inner = b.shape[1]
    for entry in range(result.size):
        result.flat[entry] = 0
    for k in range(count):
        left, right, product = at(a[k], 0), at(b[k], 0), at(result[k], 0)
        if not gemm(transposed, (rows, columns, inner), left, right, product, (a.shape[2], columns, columns)):
            return True
    return False


@inner_kernel
def solve(rows: Array, matrix: Array, target: Array, x: Array) -> bool:
    """Gaussian elimination with row exchanges, in the scratch `rows`. It declines a singular matrix."""
    n = len(x)
    for i in range(n):
        x[i] = target[i]
        for j in range(n):
            rows[i, j] = matrix[i, j]
    for k in range(n):
        best = k
        for i in range(k, n):
            best = i if abs(rows[i, k]) > abs(rows[best, k]) else best
        if rows[best, k] == 0:
            return True
        x[k], x[best] = x[best], x[k]
        for j in range(k, n):
            rows[k, j], rows[best, j] = rows[best, j], rows[k, j]
        for i in range(k + 1, n):
            factor = rows[i, k] / rows[k, k]
            x[i] -= factor * x[k]
            for j in range(k + 1, n):
                rows[i, j] -= factor * rows[k, j]
    for k in range(n - 1, -1, -1):
        x[k] = (x[k] - dot(rows[k][k + 1 :], x[k + 1 :], n - k - 1)) / rows[k, k]
    return False


@inner_kernel
def next_row(table: Array, cursor: Array, result: Array) -> bool:
    """For random seeds, which are drawn ahead of the replay."""
    for k in range(len(result)):
        result[k] = table[cursor[0], k]
    cursor[0] += 1
    return False

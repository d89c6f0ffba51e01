"""The kernels' matrix product, on shapes either side of a vector's width and of BLAS's threshold."""

import itertools

import numpy as np
import pytest

from pgtorch._runtime.compiled import lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.solver.arithmetic import multiply_add, pack, unpack


@lean_kernel
def add_product(c, a, b, shape, transposed):
    multiply_add(at(c, 0), at(a, 0), at(b, 0), shape, (c.shape[1], a.shape[1]), transposed)


@pytest.mark.parametrize("wide", [False, True])
def test_a_product_is_added_once_and_touches_nothing_else(wide):
    random = np.random.default_rng(0)
    for shape, transposed in itertools.product(itertools.product([0, 1, 3, 4, 5, 8, 11], repeat=3), [False, True]):
        (rows, columns, inner), (a, b) = shape, random.integers(-5, 6, (2, 12, 12)).astype(float)
        expected = random.integers(-5, 6, (12, 13)).astype(float)
        c, left, right = map(pack if wide else np.copy, (expected, a, b))
        expected[:rows, :columns] += (a.T if transposed else a)[:rows, :inner] @ b[:inner, :columns]
        add_product(c, left, right, shape, transposed)
        assert np.array_equal(unpack(c) if wide else c, expected), shape

"""BLAS's matrix product for kernels. A large one is cut into tiles by its shape alone, and those share the threads."""

import ctypes

import llvmlite.binding
from numba.extending import get_cython_function_address

from pgtorch._runtime.threads import from_kernel, spread

_PER_WORK = 20  # multiplications in a nanosecond
#: Multiplications from which a product is tiled. A job that may have one is spread with `calls_back`.
LARGE_PRODUCT = 20_000_000
_TILE_ROWS, _MOST_TILES = 512, 16

_Dgemm = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)
_ADDRESS = get_cython_function_address("scipy.linalg.cython_blas", "dgemm")
_dgemm = _Dgemm(_ADDRESS)


@from_kernel
def _by_tiles(a_mode: int, b_mode: int, m: int, n: int, k: int, alpha: int, a: int, lda: int, *rest: int) -> None:
    """Every argument is an address, as for `dgemm`. A tile is some of the rows of A, which is not transposed, and C."""
    b, ldb, beta, c, ldc = rest
    rows, columns, inner = (ctypes.c_int.from_address(size).value for size in (m, n, k))
    product = rows * columns * inner
    tiles = min(1 << (rows // _TILE_ROWS or 1).bit_length(), _MOST_TILES)

    def task(first: int, stop: int) -> None:
        for tile in range(first, stop):
            top = rows * tile // tiles
            height = ctypes.byref(ctypes.c_int(rows * (tile + 1) // tiles - top))
            _dgemm(a_mode, b_mode, height, n, k, alpha, a + 8 * top, lda, b, ldb, beta, c + 8 * top, ldc)

    spread(task, tiles, product / tiles / _PER_WORK)


_tiled_dgemm = _Dgemm(_by_tiles)
# Found by name when a kernel is loaded, so that cached kernels hold no address.
llvmlite.binding.add_symbol("pgtorch_dgemm", _ADDRESS)
llvmlite.binding.add_symbol("pgtorch_tiled_dgemm", ctypes.cast(_tiled_dgemm, ctypes.c_void_p).value)

"""The kernels' arithmetic, on float64 and on *wide* numbers, which cannot overflow or underflow.

A wide number m · 2^(512·e) is stored as the complex128 m + e·i, with 2^-256 ≤ |m| < 2^256 or m = 0. Numba
compiles each kernel for whichever kind its arrays hold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel, options, step_kernel
from pgtorch._runtime.intrinsics import at, gemm, zero
from pgtorch._runtime.lanes import WIDTH, fma, load, store

_BITS = 512
_STEP = 2.0**_BITS
_HIGH = 2.0 ** (_BITS // 2)
_LOW = 2.0 ** -(_BITS // 2)
_BLAS_FROM = 1000  # multiplications in a matrix product. With only a few rows, its copying never pays.


def pack(mantissa: Array, exponent: Array | float = 0.0) -> Array:
    """mantissa · 2^exponent as wide numbers."""
    mantissa, own = np.frexp(mantissa)
    bits = np.where(mantissa == 0, 0, own + np.asarray(exponent, np.int64))
    steps = (bits + _BITS // 2 - 1) // _BITS
    packed = np.empty(mantissa.shape, complex)
    packed.real = np.ldexp(mantissa, bits - _BITS * steps)
    packed.imag = steps
    return packed


def unpack(wide: Array, exponent: Array | float = 0.0) -> Array:
    """wide · 2^exponent as float64."""
    with np.errstate(over="ignore"):
        values: Array = np.ldexp(wide.real, np.clip(_BITS * wide.imag + exponent, -4000, 4000).astype(np.int32))
    return values


def binary_exponent(wide: Array) -> Array:
    """The power of two that a wide number other than 0 lies just under."""
    exponent: Array = np.frexp(wide.real)[1] + _BITS * wide.imag
    return exponent


@inner_kernel
def _normal(mantissa: float, steps: float) -> complex:
    if abs(mantissa) >= _HIGH:
        return complex(mantissa / _STEP, steps + 1)
    if abs(mantissa) < _LOW:
        return complex(mantissa * _STEP, steps - 1) if mantissa != 0 else 0j
    return complex(mantissa, steps)


def _wide_add(a: Any, b: Any) -> Any:
    if a.imag == b.imag:
        return _normal(a.real + b.real, a.imag)
    if a.real == 0 or (b.real != 0 and b.imag > a.imag):
        a, b = b, a
    return _normal(a.real + b.real / _STEP, a.imag) if a.imag - b.imag == 1 else a


def _operation(plain: Callable[..., Any], wide: Callable[..., Any], *liberties: str) -> Callable[..., Any]:
    """One name for both. The first argument decides: a number of that kind, or a pointer to one."""

    def operation(*arguments: Any) -> Any:
        """As it runs without Numba."""
        first = arguments[0].numbers if hasattr(arguments[0], "numbers") else arguments[0]
        return (wide if np.iscomplexobj(first) else plain)(*arguments)

    def offer(kind: Any, function: Callable[..., Any], **own: Any) -> None:
        define = overload(operation, strict=False, jit_options=options() | own)
        define(lambda *given: function if given[0] in (kind, types.CPointer(kind)) else None)

    offer(types.float64, plain, fastmath={"contract", *liberties}, forceinline=True)
    offer(types.complex128, wide)
    return operation


add = _operation(lambda a, b: a + b, _wide_add)
# In any order, which lets a sum be vectorised. That pays only where its terms lie side by side.
_add_freely = _operation(lambda a, b: a + b, _wide_add, "reassoc")
sub = _operation(lambda a, b: a - b, lambda a, b: add(a, complex(-b.real, b.imag)))
mul = _operation(lambda a, b: a * b, lambda a, b: _normal(a.real * b.real, a.imag + b.imag))
div = _operation(lambda a, b: a / b, lambda a, b: _normal(a.real / b.real, a.imag - b.imag))


@inner_kernel
def total(row: Pointer, n: int) -> Any:
    result = zero(row)
    for j in range(n):
        result = _add_freely(result, row[j])
    return result


@inner_kernel
def dot(a: Pointer, b: Pointer, n: int) -> Any:
    result = zero(a)
    for j in range(n):
        result = _add_freely(result, mul(a[j], b[j]))
    return result


@inner_kernel
def _lane_sums(c: Pointer, a: Pointer, b: Pointer, inner: int, steps: tuple[int, int]) -> Any:
    sums = load(c)
    for k in range(inner):
        sums = fma(a[k * steps[0]], load(at(b, k * steps[1])), sums)
    return sums


def _plain_row(c: Pointer, a: Pointer, b: Pointer, columns: int, inner: int, steps: tuple[int, int]) -> None:
    last = columns - WIDTH
    if last < 0:
        for j in range(columns):
            result = c[j]
            for k in range(inner):
                result += a[k * steps[0]] * b[k * steps[1] + j]
            c[j] = result
        return
    ending = _lane_sums(at(c, last), a, at(b, last), inner, steps)  # it overlaps others, so it is read before them
    for j in range(0, last, WIDTH):
        store(at(c, j), _lane_sums(at(c, j), a, at(b, j), inner, steps))
    store(at(c, last), ending)


def _wide_row(c: Pointer, a: Pointer, b: Pointer, columns: int, inner: int, steps: tuple[int, int]) -> None:
    for k in range(inner):
        factor = a[k * steps[0]]
        row = at(b, k * steps[1])
        if factor != 0:
            for j in range(columns):
                c[j] = add(c[j], mul(factor, row[j]))


#: c += a B for one row c, where `steps` are the strides of a and of B.
_add_to_row = _operation(_plain_row, _wide_row)


@step_kernel
def multiply_add(
    c: Pointer, a: Pointer, b: Pointer, shape: tuple[int, int, int], strides: tuple[int, int], transposed: bool
) -> None:
    """C += A B, or Aᵀ B. `shape` is (rows, columns, inner); `strides` are those of C, and of both A and B."""
    (rows, columns, inner), (ldc, ld) = shape, strides
    if rows > WIDTH and rows * columns * inner >= _BLAS_FROM and gemm(transposed, shape, a, b, c, (ld, ld, ldc)):
        return
    down, along = (1, ld) if transposed else (ld, 1)
    for i in range(rows):
        _add_to_row(at(c, i * ldc), at(a, i * down), b, columns, inner, (along, ld))

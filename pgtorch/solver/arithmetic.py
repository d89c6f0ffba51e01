"""The kernels' arithmetic, on float64 and on *wide* numbers, which cannot overflow or underflow.

A wide number m · 2^(512·e) is stored as the complex128 m + e·i, with 2^-256 ≤ |m| < 2^256 or m = 0. Numba
compiles each kernel for whichever kind its arrays hold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel
from pgtorch._runtime.intrinsics import at, gemm, zero

_BITS = 512
_STEP, _HIGH, _LOW = 2.0**_BITS, 2.0 ** (_BITS // 2), 2.0 ** -(_BITS // 2)
_BLAS_FROM = 200  # multiplications in a matrix product


def pack(mantissa: Array, exponent: Array | float = 0.0) -> Array:
    """mantissa · 2^exponent as wide numbers."""
    mantissa, own = np.frexp(mantissa)
    bits = np.where(mantissa == 0, 0, own + np.asarray(exponent, np.int64))
    steps = (bits + _BITS // 2 - 1) // _BITS
    packed = np.empty(mantissa.shape, complex)
    packed.real, packed.imag = np.ldexp(mantissa, bits - _BITS * steps), steps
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


def _operation(plain: Callable[..., Any], wide: Callable[..., Any], *liberties: str) -> Callable[[Any, Any], Any]:
    def operation(a: Any, b: Any) -> Any:
        raise TypeError("this exists only inside kernels")

    options = {"fastmath": {"contract", *liberties}, "forceinline": True, "error_model": "numpy"}
    overload(operation, strict=False, jit_options=options)(lambda a, b: plain if a == types.float64 else None)
    overload(operation, strict=False, jit_options={"error_model": "numpy"})(
        lambda a, b: wide if a == types.complex128 else None
    )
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
def multiply_add(
    c: Pointer, a: Pointer, b: Pointer, shape: tuple[int, int, int], strides: tuple[int, int], transposed: bool
) -> None:
    """C += A B, or Aᵀ B. `shape` is (rows, columns, inner); `strides` are those of C, and of both A and B."""
    (rows, columns, inner), (ldc, ld) = shape, strides
    if rows * columns * inner >= _BLAS_FROM and gemm(transposed, shape, a, b, c, (ld, ld, ldc)):
        return
    for k in range(inner):
        for i in range(rows):
            factor = a[k * ld + i] if transposed else a[i * ld + k]
            if factor != 0:
                target, source = at(c, i * ldc), at(b, k * ld)
                for j in range(columns):
                    target[j] = add(target[j], mul(factor, source[j]))

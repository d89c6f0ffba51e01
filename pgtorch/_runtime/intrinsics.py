"""What kernels need and Numba's language lacks, written in LLVM's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgtorch._runtime import interpreted
from pgtorch._runtime.compiled import IS_INTERPRETED, Pointer
from pgtorch._runtime.products import LARGE_PRODUCT

_PRODUCTS = "pgtorch_tiled_dgemm", "pgtorch_dgemm"


def _at(_: Any, base: Any, offset: Any) -> Any:
    """at(array or pointer, offset) is a pointer to that element. Slices cost more than a small front's sums."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, steps = arguments
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [context.cast(builder, steps, signature.args[1], types.intp)])

    return types.CPointer(base.dtype)(base, offset), generate


at: Callable[[Any, Any], Pointer] = interpreted.at if IS_INTERPRETED else intrinsic(_at)


def _zero(_: Any, pointer: Any) -> Any:
    """zero(pointer) is 0, of the kind that it points to."""
    return pointer.dtype(pointer), lambda context, *_: context.get_constant_null(pointer.dtype)


zero: Callable[[Pointer], Any] = interpreted.zero if IS_INTERPRETED else intrinsic(_zero)


def _wide_product(_: Any, a: Any, b: Any) -> Any:
    """The high and the low 64 bits of an unsigned product."""
    halves = types.UniTuple(types.uint64, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.mul(*(builder.zext(argument, ir.IntType(128)) for argument in arguments))
        parts = builder.lshr(product, product.type(64)), product
        return context.make_tuple(builder, halves, [builder.trunc(part, ir.IntType(64)) for part in parts])

    return halves(types.uint64, types.uint64), generate


wide_product: Callable[[Any, Any], tuple[np.uint64, np.uint64]] = (
    interpreted.wide_product if IS_INTERPRETED else intrinsic(_wide_product)
)


def _gemm(_: Any, transposed: Any, shape: Any, a: Any, b: Any, c: Any, strides: Any) -> Any:
    """Have BLAS do C += A B, or Aᵀ B, by rows, and say whether it could: it takes float64 alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if c.dtype != types.float64:
            return cgutils.false_bit

        def reference(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def integers(values: Any) -> list[Any]:
            return [reference(builder.trunc(v, cgutils.int32_t)) for v in cgutils.unpack_tuple(builder, values)]

        (rows, columns, inner), (lda, ldb, ldc) = integers(arguments[1]), integers(arguments[5])
        no = cgutils.int8_t(ord("N"))
        yes = cgutils.int8_t(ord("T"))
        one = context.get_constant(types.float64, 1)
        # BLAS is column-major, so it is asked for Cᵀ += Bᵀ Aᵀ.
        modes = [reference(no), reference(builder.select(arguments[0], yes, no))]
        left, right, result = arguments[2:5]
        call = [*modes, columns, rows, inner, reference(one), right, ldb, left, lda, reference(one), result, ldc]
        prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in call])
        tiled, whole = (cgutils.get_or_insert_function(builder.module, prototype, name) for name in _PRODUCTS)
        size = functools.reduce(builder.mul, cgutils.unpack_tuple(builder, arguments[1]))
        builder.call(builder.select(builder.icmp_signed(">=", size, size.type(LARGE_PRODUCT)), tiled, whole), call)
        return cgutils.true_bit

    triple = types.UniTuple(types.int64, 3)
    return types.boolean(types.boolean, triple, a, b, c, triple), generate


gemm: Callable[..., bool] = interpreted.gemm if IS_INTERPRETED else intrinsic(_gemm)

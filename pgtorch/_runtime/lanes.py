"""A kind of number that holds four float64s, so that one kernel's source serves one run or four side by side.

Each lane rounds exactly as a plain number does, provided that the kernel fuses products only through `fma`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_cast, models, overload, register_model

from pgtorch._runtime import interpreted
from pgtorch._runtime.compiled import IS_INTERPRETED, Array, Pointer, options

WIDTH = 4
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _Lanes(types.Type):  # type: ignore[misc]
    """A plain number that meets one stands for itself in every lane."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return (
            context.can_convert(types.int32, types.float64) if isinstance(other, types.Float | types.Integer) else None
        )

    def unify(self, context: Any, other: Any) -> Any:
        return self if self.can_convert_from(context, other) else None


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@lower_cast(types.Number, _Lanes)  # type: ignore[untyped-decorator]
def _repeat(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    number = context.cast(builder, value, kind, types.float64)
    vector = _VECTOR(ir.Undefined)
    for lane in range(WIDTH):
        vector = builder.insert_element(vector, number, cgutils.int32_t(lane))
    return vector


def _instruction(emit: Callable[..., Any]) -> Any:
    """A function of numbers of either kind, from emit(builder, *values), which LLVM writes alike for both."""

    def typed(*kinds: Any) -> Any:
        kind = _LANES if _LANES in kinds else types.float64
        return kind(*[kind] * len(kinds)), lambda context, builder, signature, values: emit(builder, *values)

    arities = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(arities[emit.__code__.co_argcount - 2])


def _call(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    suffix = f"v{WIDTH}f64" if kind == _VECTOR else "f64"
    prototype = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}.{suffix}"), values)


def _to_exponent(builder: Any, number: Any) -> Any:
    whole = ir.VectorType(ir.IntType(64), WIDTH) if number.type == _VECTOR else ir.IntType(64)
    return builder.bitcast(builder.shl(builder.bitcast(number, whole), whole(52)), number.type)


#: a · b + c, rounded once if the processor can.
fma: Callable[[Any, Any, Any], Any] = _instruction(lambda builder, a, b, c: _call(builder, "fmuladd", a, b, c))
#: a if it is greater, and otherwise b, which may be NaN.
larger: Callable[[Any, Any], Any] = _instruction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
#: The number whose exponent field is the lowest bits of this one: a power of two.
as_exponent: Callable[[Any], Any] = _instruction(_to_exponent)


def _define(name: str, *operators: Any) -> None:
    instruction = _instruction(lambda builder, a, b: getattr(builder, name)(a, b))
    for operation in operators:
        define = overload(operation, jit_options=options(_nrt=False) | {"forceinline": True})
        define(lambda a, b: (lambda a, b: instruction(a, b)) if _LANES in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


def _load(_: Any, pointer: Any) -> Any:
    """load(pointer) is the numbers that lie side by side from there, as lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)

    return _LANES(pointer), generate


def _store(_: Any, pointer: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)

    return types.none(pointer, _LANES), generate


load: Callable[[Pointer], Any] = intrinsic(_load)
store: Callable[[Pointer, Any], None] = intrinsic(_store)
if IS_INTERPRETED:
    fma, larger, as_exponent = interpreted.fma, interpreted.larger, interpreted.as_exponent
    load, store = interpreted.load, interpreted.store


def interleave(members: Array) -> Array:
    """A copy of [WIDTH, ...] as [..., WIDTH], at an address where `as_lanes` can read it."""
    space = np.empty(members.size + WIDTH)
    first = -(space.ctypes.data // 8) % WIDTH
    result = space[first : first + members.size].reshape(*members.shape[1:], WIDTH)
    result[...] = np.moveaxis(members, 0, -1)
    return result


def _as_lanes(_: Any, array: Any) -> Any:
    """Inside a kernel, an interleaved array with its last axis as one number."""
    kind = types.Array(_LANES, array.ndim - 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = context.make_array(array)(context, builder, arguments[0])
        result = context.make_array(kind)(context, builder)
        shape, strides = (cgutils.unpack_tuple(builder, part)[:-1] for part in (given.shape, given.strides))
        data = builder.bitcast(given.data, _VECTOR.as_pointer())
        context.populate_array(result, data=data, shape=shape, strides=strides, itemsize=8 * WIDTH, meminfo=None)
        return result._getvalue()

    return kind(array), generate


as_lanes: Callable[[Array], Array] = intrinsic(_as_lanes)

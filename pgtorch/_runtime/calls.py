"""A kernel with its arguments, as two addresses, so that one loop can make calls of any signature.

The arguments are stored in memory as Numba holds them. A C function for each signature loads them and calls the kernel.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pgtorch._runtime.cache import KernelCache
from pgtorch._runtime.compiled import IS_INTERPRETED, Array, lean_kernel, options
from pgtorch._runtime.private import private

_WORDS_PER_ARRAY = 5  # besides its shape and strides


class Call(NamedTuple):
    function: int  # the address of a C function, which takes the next and returns whether it declined
    arguments: int
    kept: Any  # all that those addresses point to


def _store(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[1], builder.inttoptr(given[0], given[1].type.as_pointer()))

    return types.none(types.int64, value), generate


_store_at = intrinsic(_store)


def _loader(kind: Any) -> Any:
    def load(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            return builder.load(builder.inttoptr(given[0], context.get_value_type(kind).as_pointer()))

        return kind(types.int64), generate

    return intrinsic(load)


def _call(_: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        prototype = ir.FunctionType(ir.IntType(64), [ir.IntType(64)])
        return builder.call(builder.inttoptr(given[0], prototype.as_pointer()), [given[1]])

    return types.int64(types.int64, types.int64), generate


_in_python: weakref.WeakValueDictionary[int, Callable[[], bool]] = weakref.WeakValueDictionary()


def _call_in_python(function: int, _: int) -> int:
    return _in_python[function]()


#: Inside a kernel, make the call that has these two addresses.
make_call: Callable[[int, int], int] = _call_in_python if IS_INTERPRETED else intrinsic(_call)


@lean_kernel
def _pack(address: int, arguments: tuple[Any, ...]) -> None:
    _store_at(address, arguments)


def _words(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_words, value))
    return _WORDS_PER_ARRAY + 2 * value.ndim if isinstance(value, np.ndarray) else 1


def _outline(value: Any) -> Any:
    """All that Numba's type of `value` depends on. It takes far less time to find than that type."""
    if isinstance(value, tuple):
        return type(value), *map(_outline, value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
    return (int, value >> 63) if type(value) is int else type(value)


#: By outline: Numba's type, and `_pack` for just that type. Numba 0.60 confuses long tuples if it is left to choose.
_types: dict[Any, tuple[Any, Callable[..., None]]] = {}


@functools.lru_cache(maxsize=1024)
def _entry(kernel: Any, kind: Any) -> Any:
    """The C function that calls `kernel` with arguments of this `kind`. That of a user's kernel is not kept on disk."""
    load = _loader(kind)
    source = kernel.py_func

    def entry(address: int) -> Any:
        return kernel(*load(address))

    entry.__name__, entry.__module__ = source.__name__, source.__module__
    entry.__qualname__ = f"call_{source.__name__}_{KernelCache.digest(kind)}"
    if kernel.targetoptions.get("_nrt", True) or not private("c_function"):
        return numba.cfunc(types.int64(types.int64))(entry)
    function = private("c_function")(entry, ((types.int64,), types.int64), {}, options(_nrt=False))
    function._cache = KernelCache(entry)
    function.compile()
    return function


def bind(kernel: Callable[..., bool], *arguments: Any) -> Call:
    """The call kernel(*arguments), where those are numbers, arrays and tuples of them."""
    if IS_INTERPRETED:
        call = functools.partial(kernel, *arguments)
        _in_python[id(call)] = call
        return Call(id(call), 0, call)
    if (outline := _outline(arguments)) not in _types:
        kind = numba.typeof(arguments)
        _types[outline] = kind, _pack.compile((types.int64, kind))  # type: ignore[attr-defined]
    kind, pack = _types[outline]
    memory: Array = np.zeros(_words(arguments), np.int64)
    address = memory.ctypes.data
    entry = _entry(kernel, kind)
    pack(address, arguments)
    return Call(entry.address, address, (entry, memory, arguments))

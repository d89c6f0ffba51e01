"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload

from pgtorch._runtime.cache import KernelCache

Array: TypeAlias = np.ndarray[Any, Any]
Pointer: TypeAlias = Any  # the address of an element, inside a kernel: p[i] has no bounds check
Function = TypeVar("Function", bound=Callable[..., Any])


def _compiler(**options: object) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
        compiled._cache = KernelCache(function)
        return cast(Function, compiled)

    return decorate


#: Compiled code that may allocate arrays.
kernel = _compiler()
#: Compiled code that allocates nothing, so it counts no references. It may fuse a product with a sum.
lean_kernel = _compiler(_nrt=False, fastmath={"contract"})
#: The same, but written into each kernel that calls it, so that no tuple of arrays is copied.
inline_kernel = _compiler(_nrt=False, forceinline=True, fastmath={"contract"})
#: A step of a lean kernel, which only other kernels call.
inner_kernel = _compiler(_nrt=False, no_cpython_wrapper=True, forceinline=True, fastmath={"contract"})
#: A step that takes plain numbers or `lanes`. It fuses nothing by itself, so that both round alike.
lane_kernel = _compiler(_nrt=False, forceinline=True, fastmath=False)


def specialised(function: Function, *arguments: Any) -> Function:
    """A kernel for arguments of just these types. It does not look at their types again, which takes microseconds."""
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, arguments))))


def by_type(kernels: dict[type, Callable[..., Any]]) -> Callable[..., Any]:
    """Inside a kernel, a call of the one of `kernels` that belongs to its first argument, a named tuple."""

    def method(*arguments: Any) -> Any:
        raise TypeError("this exists only inside kernels")

    def choose(*types: Any) -> Any:
        chosen = kernels[types[0].instance_class]
        return lambda *arguments: chosen(*arguments)

    method.__module__ = next(iter(kernels.values())).__module__  # for the cache, which follows it there
    vars(method)["py_func"] = method
    overload(method, strict=False, jit_options={"_nrt": False, "forceinline": True})(choose)
    return method

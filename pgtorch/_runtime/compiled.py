"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload

from pgtorch._runtime.cache import KernelCache
from pgtorch._runtime.loops import Compiler

Array: TypeAlias = np.ndarray[Any, Any]
Pointer: TypeAlias = Any  # the address of an element, inside a kernel: p[i] has no bounds check
Function = TypeVar("Function", bound=Callable[..., Any])
#: What the kernels and their overloads have in common.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "pipeline_class": Compiler}


def _compiler(**options: object) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **OPTIONS, **options)(function)
        if not (options.get("no_cpython_wrapper") and options.get("forceinline")):  # those are kept in their callers
            compiled._cache = KernelCache(function)
        return cast(Function, compiled)

    return decorate


_LEAN = {"_nrt": False, "fastmath": {"contract"}}
#: Compiled code that may allocate arrays.
kernel = _compiler()
#: Compiled code that allocates nothing, so it counts no references. It may fuse a product with a sum.
lean_kernel = _compiler(**_LEAN)
#: The same, but written into each kernel that calls it, so that no tuple of arrays is copied.
inline_kernel = _compiler(**_LEAN, forceinline=True)
#: A long and a short step, which only kernels call. A way in from Python takes longer to compile than they do.
step_kernel = _compiler(**_LEAN, no_cpython_wrapper=True)
inner_kernel = _compiler(**_LEAN, no_cpython_wrapper=True, forceinline=True)
#: Code that takes plain numbers or `lanes`, and its steps. They fuse nothing by themselves, so that both round alike.
lane_kernel = _compiler(_nrt=False, fastmath=False, forceinline=True)
lane_step = _compiler(_nrt=False, fastmath=False, forceinline=True, no_cpython_wrapper=True)


def by_type(kernels: dict[type, Callable[..., Any]]) -> Callable[..., Any]:
    """Inside a kernel, a call of the one of `kernels` that belongs to its first argument, a named tuple."""

    def method(*arguments: Any) -> Any:
        raise TypeError("this exists only inside kernels")

    def offer(kind: type, chosen: Any) -> None:
        options = {**OPTIONS, "_nrt": False, "forceinline": True, "fastmath": chosen.targetoptions["fastmath"]}
        define = overload(method, strict=False, jit_options=options)
        define(lambda *types: chosen.py_func if types[0].instance_class is kind else None)
        method.__module__ = chosen.__module__  # where the cache looks for what it is made of

    for kind, chosen in kernels.items():
        offer(kind, chosen)
    vars(method)["py_func"] = method
    return method

"""How kernels are compiled."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload

from pgtorch._runtime.cache import KernelCache
from pgtorch._runtime.private import private
from pgtorch._runtime.unrolling import compiler_options

Array: TypeAlias = np.ndarray[Any, Any]
Pointer: TypeAlias = Any  # the address of an element, inside a kernel: p[i] has no bounds check
Function = TypeVar("Function", bound=Callable[..., Any])

#: With PGTORCH_FAST=0, nothing in `_fast` runs, and every result comes from its definition.
IS_FAST = os.environ.get("PGTORCH_FAST") != "0"
#: With NUMBA_DISABLE_JIT=1, kernels run as plain Python, where a debugger can follow them.
IS_INTERPRETED = bool(numba.config.DISABLE_JIT)


def options(**undocumented: bool) -> dict[str, Any]:
    """The options of a kernel. The `undocumented` ones only save time, and are left out if Numba has lost them."""
    return {"error_model": "numpy"} | (undocumented if private("options") else {})


def _compiler(fastmath: Any = False, forceinline: bool = False, **undocumented: bool) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        if IS_INTERPRETED:
            return np.errstate(all="ignore")(function)
        own = options(no_cfunc_wrapper=True, **undocumented) | compiler_options()
        compiled = numba.njit(nogil=True, fastmath=fastmath, forceinline=forceinline, **own)(function)
        if not (forceinline and own.get("no_cpython_wrapper")):  # those are kept in their callers
            compiled._cache = KernelCache(function)
        return cast(Function, compiled)

    return decorate


#: Compiled code that may allocate arrays.
kernel = _compiler()
#: Compiled code that allocates nothing, so it counts no references. It may fuse a product with a sum.
lean_kernel = _compiler({"contract"}, _nrt=False)
#: A long and a short step, which only kernels call. A way in from Python takes longer to compile than they do.
step_kernel = _compiler({"contract"}, _nrt=False, no_cpython_wrapper=True)
inner_kernel = _compiler({"contract"}, True, _nrt=False, no_cpython_wrapper=True)
#: A short step that fuses nothing by itself, so that it rounds alike on plain numbers and on `lanes`.
lane_step = _compiler(False, True, _nrt=False, no_cpython_wrapper=True)


def by_type(kernels: dict[type, Callable[..., Any]]) -> Callable[..., Any]:
    """A call of the one of `kernels` that belongs to its first argument, a named tuple."""

    def method(*arguments: Any) -> Any:
        return kernels[type(arguments[0])](*arguments)

    def offer(kind: type, chosen: Any) -> None:
        own = options(_nrt=False) | compiler_options()
        own |= {"forceinline": True, "fastmath": chosen.targetoptions["fastmath"]}
        define = overload(method, strict=False, jit_options=own)
        define(lambda *types: chosen.py_func if types[0].instance_class is kind else None)
        method.__module__ = chosen.__module__  # where the cache looks for what it is made of

    if not IS_INTERPRETED:
        for kind, chosen in kernels.items():
            offer(kind, chosen)
    vars(method)["py_func"] = method
    return method

"""How kernels are compiled, cached and given raw pointers."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic

Array: TypeAlias = np.ndarray[Any, Any]
Pointer: TypeAlias = Any  # the address of an element, inside a kernel: p[i] has no bounds check
Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _cache_folder(package: Path) -> str:
    """A cache of its own for each version of a package's kernels.

    Numba checks only a function's own file for changes, so a shared cache would keep running the old code of
    a kernel that was inlined from another file.
    """
    sources = [path.read_bytes() for path in [Path(__file__), *sorted(package.glob("*.py"))]]
    digest = hashlib.sha256(b"".join(source for source in sources if b"kernel" in source)).hexdigest()
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(numba.config.CACHE_DIR or user_cache, "pgtorch", digest[:16])


def _compiler(**options: object) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
        setting = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = _cache_folder(Path(inspect.getfile(function)).parent)
        try:
            compiled.enable_caching()
        except RuntimeError:
            pass  # no folder is writable, so each process compiles for itself
        finally:
            numba.config.CACHE_DIR = setting
        return cast(Function, compiled)

    return decorate


#: Compiled code that may allocate arrays.
kernel = _compiler()
#: Compiled code that allocates nothing, so it counts no references. It may fuse a product with a sum.
lean_kernel = _compiler(_nrt=False, fastmath={"contract"})
#: A step of a lean kernel, which only other kernels call.
inner_kernel = _compiler(_nrt=False, no_cpython_wrapper=True, forceinline=True, fastmath={"contract"})


def _at(_: Any, base: Any, offset: Any) -> Any:
    """at(array or pointer, offset) is a pointer to that element. Slices cost more than a small front's sums."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, steps = arguments
        if isinstance(base, numba.types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [context.cast(builder, steps, signature.args[1], numba.types.intp)])

    return numba.types.CPointer(base.dtype)(base, offset), generate


at: Callable[[Any, Any], Pointer] = intrinsic(_at)

"""Keeping `torch.compile` out of pgtorch's kernels, which it cannot follow."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_COMPILER = "torch._dynamo"  # importing it takes a second, and until then nothing can be compiled


def not_compiled(function: Function) -> Function:
    """Under `torch.compile`, the graph breaks here and the function runs as it is."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if _COMPILER not in sys.modules:
            return function(*arguments, **options)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*arguments, **options)

    return cast(Function, call)


def uncompiled() -> Any:
    """A context in which compiled functions run eagerly, so that their operations can be recorded."""
    if _COMPILER in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()

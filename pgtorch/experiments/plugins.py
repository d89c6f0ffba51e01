"""Users' own parts, named as module:name."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from pgtorch.errors import InputError


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    try:
        loaded = getattr(importlib.import_module(module.removesuffix(".py").replace("/", ".")), name)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"cannot load {reference}: {error}.") from error
    if not callable(loaded):
        raise InputError(f"{reference} must be a function or a class, not {type(loaded).__name__}.")
    return loaded


def accepted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those of the `offered` settings that are set, and that `function` has parameters for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters and value is not None}


def instance(kind: Any, kwargs: dict[str, Any], positional: int, **keywords: Any) -> Any:
    """One run's own part, which must take `positional` arguments and these `keywords`.

    A class is made with `kwargs`. A function gets them on each call, as does an object, which is copied.
    """
    if isinstance(kind, type):
        kind, kwargs = kind(**kwargs), {}
    else:
        kind = copy.deepcopy(kind)
    inspect.signature(kind).bind(*[None] * positional, **kwargs, **keywords)
    return _WithArguments(kind, **kwargs) if kwargs else kind


class _WithArguments(functools.partial[Any]):
    """A partial that keeps the attributes of what it wraps, such as `state_dict`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

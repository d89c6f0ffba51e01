"""The Python state of a run's parts, for whatever must know when that changes."""

import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pgtorch._runtime.callers import is_within
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.hooks import tensor_hooks

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_LIBRARIES = ("pgtorch", "torch", "numba", "builtins", "collections", "functools", "weakref")
_MOST_VALUES = 20_000  # so that a part which can reach a whole program's data is not looked through to the end


def is_built_in(value: Any) -> bool:
    """Whether a function, a class or an object's class is pgtorch's, PyTorch's or Python's own."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    module = owner.__module__ or ""
    return is_within(module, _LIBRARIES) and not is_within(module, ("torch._dynamo",))


class _Lookups:
    """The present values of some variables."""

    def __init__(self, getters: list[Callable[[], Any]]) -> None:
        self.getters = getters

    def __iter__(self) -> Iterator[Any]:
        return (get() for get in self.getters)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _variables(function: types.FunctionType) -> dict[str, Callable[[], Any]]:
    """The globals and the variables of enclosing functions that `function` uses."""
    code, scope = function.__code__, function.__globals__
    variables: dict[str, Callable[[], Any]] = {}
    for name in code.co_names:
        if name in scope:
            variables[name] = functools.partial(scope.get, name)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        variables[name] = functools.partial(_content, cell)
    return variables


def _tensor_facts(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, tensor_hooks(tensor)


class Watch:
    """Everything that can be reached from `parts` as it is now, but for the insides of the `opaque` kinds."""

    def __init__(self, parts: Mapping[str, Any], opaque: tuple[type, ...]) -> None:
        #: By name, such as `update.lr`. An array is here as its bytes, and a tensor as a view of its present numbers.
        self.values: dict[str, Any] = {}
        #: The names of the functions and objects that are a user's own.
        self.own: list[str] = []
        self._opaque = opaque
        self._seen = set[int]()
        self._holders: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[Array] = []
        for name, part in parts.items():
            self._visit(name, part)
        self._held = list(itertools.chain.from_iterable(self._holders))  # which keeps their ids from being used again
        self._facts = self._look()

    def _look(self) -> tuple[list[Any], ...]:
        held = list(map(id, itertools.chain.from_iterable(self._holders)))
        return held, list(map(_tensor_facts, self._tensors)), [array.tobytes() for array in self._arrays]

    def holds(self) -> bool:
        """Whether nothing has changed since, but for the numbers in tensors. This takes microseconds."""
        return self._look() == self._facts

    def contents(self) -> dict[str, Any]:
        """`values`, with a copy of the numbers in each tensor."""
        return {name: repr(own.tolist()) if isinstance(own, Tensor) else own for name, own in self.values.items()}

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.values[name] = value.detach()
            self._tensors.append(value)
            self._visit(f"a hook on {name}", tuple(tensor_hooks(value)))
        elif isinstance(value, np.ndarray):
            self.values[name] = value.tobytes()
            self._arrays.append(value)
        elif isinstance(value, np.random.Generator):
            self.values[name] = repr(value.bit_generator.state)
        elif isinstance(value, _PLAIN):
            self.values[name] = repr(value)
        elif (id(value) not in self._seen or isinstance(value, tuple)) and len(self.values) < _MOST_VALUES:
            self._seen.add(id(value))
            self.values[name] = type(value)
            self.own += [] if is_built_in(value) else [name]
            for suffix, inner in self._insides(value):
                self._visit(name + suffix, inner)

    def _insides(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, self._opaque):
            return
        if isinstance(value, dict):
            self._holders.append(value.values())
            for k, (key, inner) in enumerate(list(value.items())):
                yield f"[{key!r}]" if isinstance(key, _PLAIN) else f"[key {k}]", inner
        elif isinstance(value, list | tuple | set | deque):
            self._holders.append(value)
            yield from ((f"[{k}]", inner) for k, inner in enumerate(list(value)))
        elif isinstance(value, functools.partial):
            yield from {"": value.func, ".args": value.args, ".keywords": value.keywords}.items()
        elif isinstance(value, types.MethodType):
            yield from {"": value.__func__, ".self": value.__self__}.items()
        elif isinstance(value, types.FunctionType) and not is_built_in(value):
            variables = _variables(value)
            self._holders.append(_Lookups(list(variables.values())))
            yield from ((f"'s variable {name}", get()) for name, get in variables.items())
            yield "'s defaults", (value.__defaults__, value.__kwdefaults__, vars(value))
        elif isinstance(value, type):
            for owner in value.__mro__[:-1]:
                if not is_built_in(owner):
                    self._holders.append(vars(owner).values())
                    yield from ((f".{name}", inner) for name, inner in vars(owner).items() if _is_own(name))
        elif hasattr(value, "__dict__") and not _is_closed(value):
            self._holders.append(vars(value).values())
            for name, inner in list(vars(value).items()):
                if not isinstance(getattr(type(value), name, None), functools.cached_property):
                    yield f".{name}", inner
            yield "'s class", type(value)

    def changes(
        self, later: "Watch", is_new: Callable[[Tensor], bool]
    ) -> tuple[list[str], list[tuple[Tensor, Tensor]]]:
        """The names of what is different `later`, and apart from those each tensor that a new one has replaced."""
        names, replaced = [], []
        for name in self.values | later.values:
            old = self.values.get(name)
            new = later.values.get(name)
            if not isinstance(old, Tensor) or not isinstance(new, Tensor):
                names += [name] if isinstance(old, Tensor) or isinstance(new, Tensor) or old != new else []
            elif is_new(new) and (old.shape, old.dtype) == (new.shape, new.dtype):
                replaced.append((old, new))
            elif not old.is_set_to(new):
                names.append(name)
        return names, replaced


def _is_own(name: str) -> bool:
    return name == "__call__" or not name.startswith("__")


def _is_closed(value: Any) -> bool:
    """Modules, compiled code and the insides of compilers are not looked into."""
    return isinstance(value, types.ModuleType) or is_within(type(value).__module__, ("numba", "torch._dynamo"))

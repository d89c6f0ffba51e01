"""The Python state of a run's parts, for whatever must know when that changes.

An object that is written in Python is read through its attributes, and one that is written in C by pickling it.
"""

import copy
import functools
import gc
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.callers import is_within, names_in
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.hooks import TENSOR_HOOKS

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_CACHE = type(functools.cache(len))
#: The kinds in C whose whole state is the objects that they refer to.
_HOLDERS = (
    *(list, tuple, set, frozenset, deque, types.MappingProxyType, types.SimpleNamespace, types.CellType),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MemberDescriptorType),
    *(property, staticmethod, classmethod, functools.partial, _CACHE, type(threading.Lock()), type(threading.RLock())),
)
_BUILT_IN = ("pgtorch", "torch", "numba", "builtins", "collections", "functools", "weakref")
_LIBRARIES = ("pgtorch", "torch", "numba", "numpy", "scipy", "gymnasium", "matplotlib")  # their globals are no state
_COMPILERS = ("numba", "torch._dynamo")
_OUTSIDE = ("time", "datetime", "posix", "nt", "io", "_io", "_random", "random")  # of the clock, files and chance
_MOST_VALUES = 100_000  # so that a part which can reach a whole program's data is not looked through to the end
_TENSOR_FACTS = Tensor.data_ptr, Tensor.stride, operator.attrgetter("shape", "requires_grad", *TENSOR_HOOKS)
_IS_IMMUTABLE = 1 << 8  # the flag of a class that cannot be given attributes


def is_built_in(value: Any) -> bool:
    """Whether a function, a class or an object's class is pgtorch's, PyTorch's or Python's own."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    module = owner.__module__ or ""
    return is_within(module, _BUILT_IN) and not is_within(module, ("torch._dynamo",))


def memory_of(tensor: Tensor) -> Array:
    """The bytes that `tensor` is a view of, whatever its dtype."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()


def _is_library(module: str) -> bool:
    return is_within(module, _LIBRARIES) or module.partition(".")[0] in sys.stdlib_module_names


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _is_in_c(kind: type) -> bool:
    return any(
        base.__flags__ & _IS_IMMUTABLE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _set_since(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> set[Any]:
    return {key for key, value in now.items() if key not in before or before[key] is not value}


class Watch:
    """Everything that can be reached from `parts` as it is now, but for the insides of the `opaque` kinds.

    Unless `with_caches`, it leaves out what `functools` has cached for a user's code.
    """

    def __init__(self, parts: Mapping[str, Any], opaque: tuple[type, ...], with_caches: bool = True) -> None:
        #: By name, such as `update.lr`. An array is here as its bytes, and a tensor as a view of its present numbers.
        self.values: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        #: PyTorch's generators, and the objects of the opaque kinds, in the order in which they were met.
        self.generators: list[torch.Generator] = []
        self.opaque: list[Any] = []
        #: The names of a user's own functions and objects, of all functions, and of what could not be read.
        self.own: list[str] = []
        self.functions: list[str] = []
        self.unreadable: list[str] = []
        self._opaque = opaque if with_caches else (*opaque, _CACHE)
        self._with_caches = with_caches
        self._seen: dict[int, Any] = {}
        self._objects: dict[str, Any] = {}
        self._holders: list[Any] = []
        self._variables: list[tuple[Mapping[str, Any], str]] = []
        self._readers: list[Callable[[], object]] = []
        self._saved: list[tuple[Any, Any]] = []
        self._modules: dict[types.ModuleType, set[str]] = {}  # each with the names that were looked up in it
        self._names = set[str]()
        pending = deque(parts.items())
        while pending and len(self.values) < _MOST_VALUES:
            name, value = pending.popleft()
            pending.extend((name + suffix, inner) for suffix, inner in self._visit(name, value))
            if not pending:  # only now are all the names known that the code may look up in a module
                pending.extend(self._in_modules())
        self.unreadable += [f"{name}, among over {_MOST_VALUES:,} values," for name, _ in list(pending)[:1]]
        self._held = self._referents()
        self._facts = self._look()

    def _referents(self) -> list[Any]:
        return gc.get_referents(*self._holders) + [scope.get(name) for scope, name in self._variables]

    def _look(self) -> list[Any]:
        tensors = self.tensors.values()
        return [list(map(fact, tensors)) for fact in _TENSOR_FACTS] + [read() for read in self._readers]

    def holds(self) -> bool:
        """Whether nothing has changed since, but for the numbers in tensors and in PyTorch's generators."""
        held = self._referents()
        return len(held) == len(self._held) and all(map(operator.is_, held, self._held)) and self._look() == self._facts

    @contextmanager
    def outside_calls(self, is_watched: bool) -> Iterator[list[str]]:
        """Lists the calls by which the parts' own code reaches state that is outside Python, such as the clock."""
        calls, scopes = list[str](), {id(scope) for scope, _ in self._variables}

        def note(frame: types.FrameType, event: str, function: Any) -> None:
            if event == "c_call" and (function.__module__ or _class_of(function.__self__).__module__) in _OUTSIDE:
                while _is_library(module := frame.f_globals.get("__name__", "")) and frame.f_back:
                    if is_within(module, ("pgtorch", "torch", "numba")):
                        return
                    frame = frame.f_back
                if id(frame.f_globals) in scopes:
                    line = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
                    calls.append(f"{line} calls `{function.__name__}`")

        is_free = is_watched and bool(scopes) and sys.getprofile() is None  # a profiler could not be put back
        if is_free:
            sys.setprofile(note)
        try:
            yield calls
        finally:
            if is_free:
                sys.setprofile(None)

    def restore(self) -> None:
        """Put back what the attributes, dictionaries, lists and PyTorch's generators held."""
        for holder, content in self._saved:
            if isinstance(holder, torch.Generator):
                holder.set_state(content)
            elif isinstance(holder, list):
                holder[:] = content
            else:
                holder.clear()
                holder.update(content)

    def imitate(self, other: "Watch") -> None:
        """Give these parts a copy of each attribute or item that has been set since only in `other` parts like them."""
        mine = self._objects | self.tensors
        twins = {id(theirs): mine[name] for name, theirs in (other._objects | other.tensors).items()}
        for (holder, own_before), (model, before) in zip(self._saved, other._saved, strict=True):
            if isinstance(holder, dict):
                keys = _set_since(before, model) - _set_since(own_before, holder)
                holder.update(copy.deepcopy({key: value for key, value in model.items() if key in keys}, twins))

    def has_drawn(self) -> bool:
        """Whether one of PyTorch's generators has moved since."""
        return any(not x.get_state().equal(state) for x, state in self._saved if isinstance(x, torch.Generator))

    def contents(self) -> dict[str, Any]:
        """`values`, with a copy of the numbers in each tensor."""
        return self.values | {name: memory_of(self.values[name]).tobytes() for name in self.tensors}

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Note a value, and give what is inside it, each with what it adds to the name."""
        if isinstance(value, _PLAIN):
            self.values[name] = repr(value)
        elif isinstance(value, Tensor):
            self.values[name], self.tensors[name] = value.detach(), value
            yield from ((f".{kind}", hooks) for kind in TENSOR_HOOKS if (hooks := getattr(value, kind)) is not None)
            yield from self._attributes(value)
        elif isinstance(value, np.ndarray):
            self._read(name, value.tobytes)
            yield from [("'s objects", value.tolist())] if value.dtype.hasobject else []
        elif id(value) not in self._seen or isinstance(value, tuple):
            self._seen[id(value)] = self._objects[name] = value
            self.values[name] = _class_of(value)
            self.own += [] if is_built_in(value) and not isinstance(value, types.BuiltinFunctionType) else [name]
            self.functions += [name] if callable(value) and not isinstance(value, type | torch.nn.Module) else []
            if isinstance(value, self._opaque):
                self.opaque.append(value)
            else:
                yield from self._insides(name, value)

    def _read(self, name: str, read: Callable[[], object]) -> None:
        try:
            self.values[name] = read()
            self._readers.append(read)
        except Exception:  # pickling raises whatever the object does
            self.unreadable.append(name)

    def _insides(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, types.ModuleType):
            self._modules |= {} if is_within(value.__name__, _LIBRARIES) else {value: set()}
            self._holders += [] if _is_library(value.__name__) else [vars(value)]
        elif isinstance(value, type):
            yield from self._in_class(value)
        elif is_within(type(value).__module__, _COMPILERS):
            yield from [("'s modules", list(value.children()))] if isinstance(value, torch.nn.Module) else []
        else:
            yield from self._attributes(value)
            yield from [] if is_built_in(type(value)) else [("'s class", type(value))]
            self._holders.append(value)
            if isinstance(value, dict):
                self._saved.append((value, dict(value)))
                for k, (key, inner) in enumerate(list(value.items())):
                    yield f"[{key!r}]" if isinstance(key, _PLAIN) else f"[key {k}]", inner
            elif isinstance(value, types.FunctionType):
                self.values[name] = value.__code__
                yield from self._in_function(value)
            elif isinstance(value, list | tuple | deque):
                self._saved += [(value, list(value))] if isinstance(value, list) else []
                yield from ((f"[{k}]", inner) for k, inner in enumerate(list(value)))
            elif isinstance(value, _HOLDERS):
                yield from ((f"'s part {k}", inner) for k, inner in enumerate(gc.get_referents(value)))
            elif isinstance(value, weakref.ref):
                yield "()", value()
            elif isinstance(value, torch.Generator):
                self.generators.append(value)
                self._saved.append((value, value.get_state()))
            elif _is_in_c(type(value)):
                self._read(name, functools.partial(pickle.dumps, value))

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._holders.append(attributes)
            self._saved.append((attributes, dict(attributes)))
            for name, inner in list(attributes.items()):
                is_cache = isinstance(getattr(type(value), name, None), functools.cached_property)
                yield from [] if is_cache and (is_built_in(value) or not self._with_caches) else [(f".{name}", inner)]
        if hasattr(type(value), "__slots__") and isinstance(state := object.__getstate__(value), tuple):
            yield from ((f".{name}", inner) for name, inner in state[1].items())

    def _in_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for owner in kind.__mro__:
            if not is_built_in(owner) and not owner.__flags__ & _IS_IMMUTABLE:
                self._holders += gc.get_referents(vars(owner))  # the dictionary behind that view
                for name, inner in list(vars(owner).items()):
                    if isinstance(inner, types.FunctionType) or not name.startswith(("__", "_abc_")):
                        yield f".{name}" if owner is kind else f"'s base {owner.__name__}.{name}", inner

    def _in_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, scope = function.__code__, function.__globals__
        if not _is_library(scope.get("__name__", "")):
            names = set(names_in(code))
            self._names |= names
            self._variables += [(scope, name) for name in names]
            yield from ((f"'s variable {name}", scope[name]) for name in sorted(names & scope.keys()))
            yield from ((f"'s import {name}", sys.modules[name]) for name in sorted(names & sys.modules.keys()))
            yield "'s defaults", (function.__defaults__, function.__kwdefaults__)
        if not is_within(scope.get("__name__", ""), _COMPILERS):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._holders.append(cell)
                yield from ((f"'s variable {name}", inner) for inner in gc.get_referents(cell))

    def _in_modules(self) -> Iterator[tuple[str, Any]]:
        """The variables that a user's code names, in the modules that it can reach."""
        for module, known in self._modules.items():
            for name in sorted((self._names - known) & vars(module).keys()):
                known.add(name)
                self._variables.append((vars(module), name))
                yield from [] if name.startswith("__") else [(f"{module.__name__}.{name}", vars(module)[name])]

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

"""Reading the members of any Python object, and writing them back into that very object."""

import enum
import functools
import gc
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from pgtorch._runtime.callers import is_within, names_in
from pgtorch._runtime.compiled import Array
from pgtorch.envs.readers.unknown import Unknown
from pgtorch.model.mdp import TabularMDP

Members: TypeAlias = dict[Any, Any]

_PLAIN = (int, float, complex, str, bytes, type(None), range, slice, enum.Enum, np.generic, np.dtype, np.ufunc)
_STATELESS = (types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType)
_LINKS = (types.MethodType, types.BuiltinMethodType, functools.partial, property, staticmethod, classmethod, frozenset)
_PICKLED = ("pandas", "matplotlib", "pygame", "numba")  # whose objects, like those of Python's library, are read whole
_LIBRARIES = ("pgtorch", "gymnasium", "numpy", "scipy", "torch", *_PICKLED)  # whose code keeps no state of a world
_IS_IN_C = 1 << 8  # the flag of a class that cannot be given attributes
_SMALL = 8  # entries of an array, up to which each is a member


class _Missing(enum.Enum):
    MISSING = "a variable that does not exist"


MISSING = _Missing.MISSING


class Special(NamedTuple):
    """The key of a member that is no entry of a container."""

    name: object


ATTRIBUTES, _CLASS, _DEFAULTS = map(Special, ("__dict__", "__class__", "__defaults__"))
BLIND, BYTES = Special("blind"), Special("bytes")


class Form(NamedTuple):
    """write(object, members) changes it to have them. If it is None, the object is made anew or cannot be changed."""

    read: Callable[[Any], Members]
    write: Callable[[Any, Members], object] | None = None
    is_scope: bool = False  # its members are variables
    is_sealed: bool = False  # it may change, and cannot be put back


#: The installed packages that an environment's classes come from. The code of all others is taken to keep no state.
own_packages: ContextVar[frozenset[str]] = ContextVar("own_packages", default=frozenset())


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    is_anothers = _is_installed(package) and package not in own_packages.get()
    return package in _LIBRARIES or _is_pythons(package) or is_anothers


def _is_pythons(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


@functools.cache
def _is_installed(package: str) -> bool:
    return "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))


def _entries(members: Members) -> Members:
    return {key: value for key, value in members.items() if type(key) is not Special}


def _read_dict(table: Members) -> Members:
    members = dict(table)
    if any(map(form_of, kinds := {*map(type, members)} - {tuple})):  # a key may have state of its own
        members |= {Special(key): key for key in members if type(key) in kinds and form_of(type(key))}
    return members


def _write_dict(table: Members, members: Members) -> None:
    table.clear()
    for key, value in members.items():
        if type(key) is not Special and value is not MISSING:
            table[key] = value


def _write_collection(collection: Any, members: Members) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(_entries(members).values())


def numbers_of(array: Any) -> Array:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def _read_array(array: Any) -> Members:
    numbers = numbers_of(array)
    if numbers.size <= _SMALL or numbers.dtype.hasobject:
        return dict(enumerate(numbers.ravel().tolist()))
    return {BYTES: numbers.tobytes()}


def _write_array(array: Any, members: Members) -> None:
    if not (numbers := numbers_of(array)).flags.writeable:
        return
    if BYTES in members or not numbers.dtype.hasobject:
        numbers.flat[:] = np.frombuffer(members[BYTES], numbers.dtype) if BYTES in members else [*members.values()]
        return
    for key, value in members.items():
        numbers.flat[key] = value


def _write_variables(scope: Any, members: Members) -> None:
    """Of a class or a module."""
    for name, value in _entries(members).items():
        if vars(scope).get(name, MISSING) is not value:
            delattr(scope, name) if value is MISSING else setattr(scope, name, value)
    for name in _entries(form_of(type(scope)).read(scope)).keys() - members.keys():  # type: ignore[union-attr]
        delattr(scope, name)


def _read_class(kind: type) -> Members:
    if _is_library(kind.__module__) or kind.__flags__ & _IS_IN_C:
        return {}
    own = {name: value for name, value in vars(kind).items() if not name.startswith(("__", "_abc_"))}
    own |= {name: value for name, value in vars(kind).items() if isinstance(value, types.FunctionType)}
    return own | {Special(base): base for base in kind.__bases__}


def _read_module(module: types.ModuleType) -> Members:
    """Its data. A function that names its code leads to that."""
    variables = {} if _is_library(module.__name__) else vars(module)
    code = types.ModuleType, types.FunctionType, type
    return {name: own for name, own in variables.items() if not name.startswith("__") and not isinstance(own, code)}


def _read_function(function: types.FunctionType) -> Members:
    members: Members = {Special("code"): function.__code__, ATTRIBUTES: vars(function)}
    members |= {Special(cell): own for cell, own in zip(function.__code__.co_freevars, function.__closure__ or ())}  # noqa: B905
    if _is_library(function.__globals__.get("__name__")):
        return members
    names = names_in(function.__code__)
    members |= {name: function.__globals__.get(name, MISSING) for name in names}
    reached = [*members.values(), *map(sys.modules.get, names)]
    for module in reached:
        if isinstance(module, types.ModuleType) and Special(module) not in members and not _is_library(module.__name__):
            inner = {Special((module, name)): vars(module)[name] for name in names if name in vars(module)}
            members |= {Special(module): module} | {key: own for key, own in inner.items() if callable(own)}
            reached += inner.values()
    return members | {_DEFAULTS: function.__defaults__, Special("__kwdefaults__"): function.__kwdefaults__}


def _write_function(function: types.FunctionType, members: Members) -> None:
    function.__defaults__ = members.get(_DEFAULTS, function.__defaults__)
    for name, value in _entries(members).items():
        function.__globals__.pop(name, None) if value is MISSING else function.__globals__.update({name: value})


def _write_cell(cell: types.CellType, members: Members) -> None:
    for value in members.values():
        cell.cell_contents = value


def _referents(value: Any) -> Members:
    if isinstance(value, weakref.ref):
        return {0: value()}
    return {Special("name"): getattr(value, "__name__", None)} | dict(enumerate(gc.get_referents(value)))


def _read_sealed(value: Any) -> Members:
    """What cannot be pickled either, such as a window, has the key `BLIND`."""
    if hasattr(value, "__wrapped__"):  # what a cache remembers changes no result
        return {0: value.__wrapped__}
    try:
        return {Special("pickle"): pickle.dumps(value)}
    except Exception:  # pickling raises whatever the object does
        return {BLIND: getattr(getattr(value, "gi_frame", None), "f_lasti", None)} | _referents(value)


SEQUENCE = Form(lambda sequence: dict(enumerate(sequence)), _write_collection)
TUPLE, ARRAY, DICT = Form(SEQUENCE.read), Form(_read_array, _write_array), Form(_read_dict, _write_dict)
_FORMS: dict[Any, Form] = {
    dict: DICT,
    (list, deque): SEQUENCE,
    set: Form(lambda elements: {element: element for element in elements}, _write_collection),
    tuple: TUPLE,
    (np.ndarray, torch.Tensor): ARRAY,
    type: Form(_read_class, _write_variables, is_scope=True),
    types.ModuleType: Form(_read_module, _write_variables, is_scope=True),
    types.FunctionType: Form(_read_function, _write_function, is_scope=True),
    types.CellType: Form(lambda cell: dict(enumerate(gc.get_referents(cell))), _write_cell, is_scope=True),
    (*_LINKS, types.MappingProxyType, weakref.ref): Form(_referents),
    types.SimpleNamespace: Form(lambda _: {}, lambda *_: None),
}
_SEALED = Form(_read_sealed, is_sealed=True)


def _with_attributes(kind: type, inner: Form | None) -> Form:
    """For a class that is written in Python, and that may extend an `inner` one that is not."""
    slots = [own for base in kind.__mro__ if "__slots__" in vars(base) for own in vars(base).values()]
    slots = [own for own in slots if isinstance(own, types.MemberDescriptorType)]

    def read(value: Any) -> Members:
        members = (inner.read(value) if inner else {}) | {_CLASS: kind}
        if kind.__dictoffset__:
            members[ATTRIBUTES] = object.__getattribute__(value, "__dict__")
        for slot in slots:
            try:
                members[Special(slot.__name__)] = slot.__get__(value)
            except AttributeError:
                members[Special(slot.__name__)] = MISSING
        return members

    def write(value: Any, members: Members) -> None:
        if inner and inner.write:
            inner.write(value, _entries(members))
        for slot in slots:
            slot.__set__(value, own := members[Special(slot.__name__)])
            if own is MISSING:
                slot.__delete__(value)

    return Form(read, write, inner is None, inner is _SEALED)


def _form_of(kind: type) -> Form | None:
    """None for a kind that has no insides to keep."""
    if issubclass(kind, (*_PLAIN, *_STATELESS, Unknown, TabularMDP)) or "stands_in" in dir(kind):
        return None
    form = next((form for kinds, form in _FORMS.items() if issubclass(kind, kinds)), None)
    if kind is types.SimpleNamespace:
        return _with_attributes(kind, None)
    if form and (form.is_scope or form in (TUPLE, ARRAY) or kind.__flags__ & _IS_IN_C):
        return form
    is_in_c = any(map(_has_state_in_c, kind.__mro__))
    is_whole = _is_pythons(kind.__module__) or is_within(kind.__module__, _LIBRARIES if is_in_c else _PICKLED)
    if not form and is_whole and not issubclass(kind, Mapping | Sequence):
        return _SEALED
    return _with_attributes(kind, form or (_SEALED if is_in_c else None))


form_of: Callable[[type], Form | None] = functools.lru_cache(maxsize=4096)(_form_of)


def _has_state_in_c(kind: type) -> bool:
    is_in_c = kind.__flags__ & _IS_IN_C or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return bool(is_in_c) and kind.__basicsize__ > object.__basicsize__

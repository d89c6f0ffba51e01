"""All the state that an environment can reach, to go back to it without a copy, and to see what it hides.

A snapshot lists the members of each object, and writes them back into the same objects. The snapshots of two arrivals
at one observation are *joined*: whatever differs between them is hidden state, and becomes `Unknown`.
"""

import enum
import gc
import math
from collections.abc import Callable, Container, Iterator
from typing import Any, Self

import numpy as np

from pgtorch.envs.readers.insides import (
    ARRAY,
    ATTRIBUTES,
    BLIND,
    BYTES,
    DICT,
    MISSING,
    SEQUENCE,
    TUPLE,
    Form,
    Members,
    Special,
    form_of,
    numbers_of,
)
from pgtorch.envs.readers.unknown import Unknown, is_unknown
from pgtorch.sampling.chance import Chance

_MOST_HIDDEN = 8  # entries of a container, and ways to choose among their options, past which all of it is unknown
_MOST_LISTED = 32  # values of a variable that are tried in turn, where an unknown will not do


class Node:
    """An object with the members that it had. Those that have members of their own are nodes, unless constant."""

    __slots__ = ("form", "is_scope", "is_shared", "members", "name", "unknown", "value")

    def __init__(self, value: Any, form: Form, name: str, is_scope: bool) -> None:
        self.value, self.form, self.name, self.is_scope = value, form, name, is_scope
        self.members: Members = form.read(value)
        self.is_shared = False
        self.unknown: Unknown | None = None  # which then takes its place

    def name_of(self, key: object) -> str:
        """By the variable that holds it."""
        name = key.name if type(key) is Special else key
        return name if self.is_scope and type(name) is str and not name.startswith("__") else self.name


class Options(list[Any]):
    """The values that a member has had. Code may tell None and its like by `is`, which an `Unknown` cannot notice."""


_NOT_AS_IT_IS = Node, Options, Unknown


class Hidden(str):
    """The origin of an unknown that is hidden state."""

    def __new__(cls, name: str) -> Self:
        return super().__new__(cls, f"its observations hide part of its state: {name} differs between visits to one")


class Snapshot:
    def __init__(self, root: Any, constants: Container[int] = ()) -> None:
        self.nodes: dict[int, Node] = {}
        pending = [self._node(root, "", False)]
        self.root = pending[0]
        for node in pending:
            for key, value in node.members.items():
                if id(value) in constants or not form_of(type(value)):
                    continue
                if (inner := self.nodes.get(id(value))) is None:
                    pending.append(inner := self._node(value, node.name_of(key), key is ATTRIBUTES))
                else:
                    inner.is_shared = True
                node.members[key] = inner

    def _node(self, value: Any, name: str, is_scope: bool) -> Node:
        form: Any = form_of(type(value))
        self.nodes[id(value)] = node = Node(value, form, name, is_scope or form.is_scope)
        return node

    def restore(self, chance: Chance | None = None, by_path: bool = False) -> None:
        """Write every member back. If a path has led `by_path` to the same state, write into the objects there."""
        pending, seen = [(self.root, self.root.value)], {id(self.root.value)}

        def value_of(member: Any, present: Any, name: str) -> Any:
            if type(member) is Options and chance:
                member = member[chance.consider(len(member), Hidden(f"`{name}`"))]
            if type(member) is not Node:
                return member.anew() if is_unknown(member) else member
            if member.unknown is not None:
                return member.unknown
            target = present if by_path and type(present) is type(member.value) else member.value
            if member.form is TUPLE or (member.form is ARRAY and any(map(is_unknown, member.members.values()))):
                return _rebuilt(member, list(members_of(member, target).values()))
            if id(target) not in seen:
                seen.add(id(target))
                pending.append((member, target))
            return target

        def members_of(node: Node, target: Any) -> Members:
            present = node.form.read(target) if by_path else {}
            members = dict(node.members)
            for key, member in members.items():
                if issubclass(type(member), _NOT_AS_IT_IS):
                    members[key] = value_of(member, present.get(key), node.name_of(key))
            return members

        for node, target in pending:
            members = members_of(node, target)
            if node.form.write:
                node.form.write(target, members)
            elif hidden := [member for member in members.values() if is_unknown(member)]:
                hidden[0].refuse()  # it cannot be put in there

    def join(self, other: "Snapshot", chance: Chance, listed: Container[str]) -> str:
        """Take in what differs in another, as options if its origin is `listed`. Returns any newly hidden origin."""
        return _Join(other, chance, listed).run(self.root)


def _rebuilt(node: Node, entries: list[Any]) -> Any:
    if node.form is ARRAY:
        return np.fromiter(entries, object).reshape(node.value.shape)
    is_same = all(new is old for new, old in zip(entries, node.value, strict=True))
    return node.value if is_same else tuple.__new__(type(node.value), entries)


def _is_singleton(value: Any) -> bool:
    return value is None or type(value) is bool or issubclass(type(value), enum.Enum)


def _is_key(value: Any) -> bool:
    return _is_singleton(value) or issubclass(type(value), int | np.integer | str)


def _opened(value: Any) -> Any:
    """A constant as a node too, so that it can be compared by its members."""
    form = None if type(value) in (Node, Options) else form_of(type(value))
    return Node(value, form, "", form.is_scope) if form else value


def differences(first: Any, second: Any, name: str = "") -> Iterator[tuple[str, bool]]:
    """The name of each member that differs, and whether `second` hides it. A list may equal a tuple or an array."""
    pending, seen = [(first, second, name)], set()
    for x, y, name in pending:
        if x is y or (id(x), id(y)) in seen:
            continue
        seen.add((id(x), id(y)))
        x, y = _opened(x), _opened(y)
        is_hidden = type(y) is Options or is_unknown(y.unknown if type(y) is Node else y)
        if is_hidden or type(x) is Options or is_unknown(x.unknown if type(x) is Node else x):
            yield name, is_hidden
        elif type(x) is Node and type(y) is Node and (x.is_scope or x.members.keys() == y.members.keys()):
            for key in x.members | y.members:
                inner = x.name_of(key) or name
                pending.append((x.members.get(key, MISSING), y.members.get(key, MISSING), inner))
        elif type(x) is Node or type(y) is Node or not _are_equal(x, y):
            yield name, False


def _are_equal(x: Any, y: Any) -> bool:
    if isinstance(x, float | np.floating) and isinstance(y, float | np.floating):  # 0.1 + 0.2 is 0.3
        return math.isclose(x, y, rel_tol=1e-13, abs_tol=1e-15 * (x != 0 or y != 0)) or (x != x and y != y)
    return bool(x == y)


class _Join:
    def __init__(self, other: Snapshot, chance: Chance, listed: Container[str]) -> None:
        self.other, self.chance, self.listed = other, chance, listed
        self.partners: dict[int, Node] = {}
        self.pending: list[tuple[Node, Node]] = []
        self.origin = ""

    def run(self, root: Node) -> str:
        self._joined(root, self.other.root, "")
        for x, y in self.pending:
            self._join_members(x, y)
        return self.origin

    def _unknown(self, like: Any, name: str) -> Unknown:
        self.origin = like._origin if is_unknown(like) else Hidden(f"`{name}`")
        if type(like) is Node:  # as it is now, since it will change
            like = like.value.copy() if like.form in (SEQUENCE, DICT) else like.value
        return like if is_unknown(like) else Unknown(self.chance, self.origin, like)

    def _join_members(self, x: Node, y: Node) -> None:
        if x.form is ARRAY and x.members.get(BYTES) != y.members.get(BYTES):
            x.members, y.members = _by_entry(x), _by_entry(y)
        if not x.is_scope and x.form is not DICT and x.members.keys() != y.members.keys():
            x.unknown = self._unknown(y, x.name)
            return
        has_changed = False
        for key in x.members if x.members.keys() == y.members.keys() else x.members | y.members:
            mine, theirs = x.members.get(key, MISSING), y.members.get(key, MISSING)
            if mine is not theirs and (joined := self._joined(mine, theirs, x.name_of(key))) is not mine:
                x.members[key], has_changed = joined, True
        if has_changed and not x.is_scope and not _can_hide_by_entry(x):
            x.unknown = self._unknown(y, x.name)

    def _joined(self, x: Any, y: Any, name: str) -> Any:
        """What stands for both."""
        if type(x) is type(y) and type(x) in (int, str, bytes) and x == y:
            return x
        is_listed = self.listed and Hidden(f"`{name}`") in self.listed
        is_option = _is_key if is_listed and (type(x) is not Options or len(x) < _MOST_LISTED) else _is_singleton
        if type(x) is Options:
            for k, option in enumerate(x):
                if is_option(option) and type(option) is type(y) and option == y:
                    return x
                if not (is_option(option) or is_option(y)):
                    x[k] = self._unknown(y, name) if is_listed and _is_key(option) else self._joined(option, y, name)
                    return x
        elif type(x) is Node and x.unknown is not None and not _is_singleton(y):
            return x
        elif type(x) is Node and type(y) is Node and self._are_partners(x, y):
            if id(x) not in self.partners:
                self.partners[id(x)] = y
                self.pending.append((x, y))
            return x
        elif (is_unknown(x) and not _is_singleton(y)) or not any(differences(x, y)):
            return x
        elif not is_option(x) and not is_option(y):
            return self._unknown(y, name)
        self.origin = Hidden(f"`{name}`")
        return Options([*(x if type(x) is Options else [x]), y])

    def _are_partners(self, x: Node, y: Node) -> bool:
        """Whether they play one role, so that what differs in them can be hidden wherever `x` is seen."""
        if x.value is y.value:
            return True
        is_reused = id(x.value) in self.other.nodes or (x.is_shared and not x.is_scope)
        return type(x.value) is type(y.value) and not is_reused and self.partners.get(id(x), y) is y


def _by_entry(array: Node) -> Members:
    if BYTES not in array.members:
        return array.members
    return dict(enumerate(np.frombuffer(array.members[BYTES], numbers_of(array.value).dtype).tolist()))


def _can_hide_by_entry(node: Node) -> bool:
    hidden = [own for own in node.members.values() if type(own) is Options or is_unknown(own)]
    ways = math.prod(len(own) for own in hidden if type(own) is Options)
    has_entries = node.form in (SEQUENCE, TUPLE, DICT) or type(node.value) is np.ndarray
    return has_entries and max(len(hidden), ways) <= _MOST_HIDDEN


class Baseline(Snapshot):
    """A snapshot of everything, which tells what has changed since. Later ones can leave out its `constants`."""

    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.constants = self.nodes.keys() - {id(root)}
        self.is_blind = any(BLIND in node.members for node in self.nodes.values())
        self._as_read = {key: {k: _plain(v) for k, v in node.members.items()} for key, node in self.nodes.items()}
        self._parents: dict[int, list[int]] = {key: [] for key in self.nodes}
        for key, node in self.nodes.items():
            for inner in _inner(node):
                self._parents[id(inner.value)].append(key)
        self._watch()

    def _watch(self) -> None:
        """Most objects are watched through the garbage collector, which lists their members in no time."""
        nodes = [self.nodes[key] for key in self.constants]
        self._arrays = [numbers_of(node.value) for node in nodes if node.form is ARRAY]
        self._sealed = [node for node in nodes if node.form.is_sealed]
        self._holders = [node.value for node in nodes if node.form.write and node.form is not ARRAY]
        scopes = [_scope_of(node.value) for node in nodes if node.form.is_scope and str in map(type, node.members)]
        self._holders += {id(scope): scope for scope in scopes}.values()
        self._held = gc.get_referents(*self._holders)
        self._numbers = list(map(np.ndarray.tobytes, self._arrays))
        pickles = [own for node in self._sealed for own in node.members.values() if type(own) is bytes]
        #: Roughly the cost of `has_changed`, in members.
        self.size = len(self._held) + sum(10 + array.nbytes // 100 for array in self._arrays)
        self.size += sum(1000 + 10 * len(own) for own in pickles)

    def _looks_the_same(self) -> bool:
        try:  # lists compare their entries only where those are not the very same objects
            is_same = gc.get_referents(*self._holders) == self._held
        except Exception:
            return False
        return is_same and list(map(np.ndarray.tobytes, self._arrays)) == self._numbers

    def _differs(self, node: Node) -> bool:
        now, then = node.form.read(node.value), self._as_read[id(node.value)]
        return now.keys() != then.keys() or not all(map(_is_same, now.values(), map(then.get, now)))

    def has_changed(self) -> bool:
        """Whether any constant has. It then is one no more, nor is what holds it, or the rest of its container."""
        if self._looks_the_same() and not any(map(self._differs, self._sealed)):
            return False
        changed = [key for key in self.constants if self._differs(self.nodes[key])]
        varying = self._closure(changed, lambda key: self._parents[key])
        containers = [key for key in varying if self.nodes[key].form in (SEQUENCE, DICT, TUPLE, ARRAY)]
        self.constants -= varying | self._closure([k for k in containers if not self.nodes[k].is_scope], self._data_in)
        self._watch()
        return bool(changed)

    def _data_in(self, key: int) -> list[int]:
        return [id(inner.value) for inner in _inner(self.nodes[key]) if not callable(inner.value)]

    def _closure(self, keys: list[int], neighbours: Callable[[int], list[int]]) -> set[int]:
        found, pending = set(keys), list(keys)
        for key in pending:
            pending += (new := set(neighbours(key)) & self.constants - found)
            found |= new
        return found

    def undo(self) -> None:
        """Put back what has changed, and touch nothing else."""
        for key, node in self.nodes.items():
            if node.form.write and self._differs(node):
                node.form.write(node.value, self._as_read[key])

    def substitute(self, other: Callable[[Any], Any]) -> None:
        """Put other(member) in the place of each member that can be changed, until `undo`."""

        def new(member: Any) -> Any:
            if type(member) is Node and member.form is TUPLE:
                return _rebuilt(member, list(map(new, member.members.values())))
            return other(_plain(member))

        for key, node in self.nodes.items():
            if node.form.write and node.form is not ARRAY:
                members = {name: new(member) for name, member in node.members.items()}
                if not all(map(_is_same, members.values(), self._as_read[key].values())):
                    node.form.write(node.value, members)


def _inner(node: Node) -> list[Node]:
    return [member for member in node.members.values() if type(member) is Node]


def _plain(member: Any) -> Any:
    return member.value if type(member) is Node else member


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and type(x) in (bytes, int, float, complex, str) and repr(x) == repr(y))


def _scope_of(value: Any) -> Any:
    """The dict that holds the variables of a class, a function or a module."""
    return gc.get_referents(vars(value))[0] if isinstance(value, type) else getattr(value, "__globals__", vars(value))

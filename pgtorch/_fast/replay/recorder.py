"""Listing the operations of one update while PyTorch carries it out, so that it can be undone and replayed."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pgtorch._fast.replay import elementwise, kernels
from pgtorch._fast.replay.composite import RULES
from pgtorch._fast.replay.elementwise import FORMULAS, KINDS, whole_storage
from pgtorch._runtime.callers import innermost_line
from pgtorch._runtime.calls import Call, bind
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import uncompiled
from pgtorch._runtime.private import private
from pgtorch._runtime.recording import (
    CannotReplay,
    Function,
    Kernel,
    is_recording,
    numpy_view,
    random_seeds,
    recorder,
    unrecorded,
)
from pgtorch._runtime.threads import serial_torch

_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_BY_SHAPE_ALONE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__)
_NEEDED = "dispatch_mode", "schema", "tensor_hooks", "module_hooks", "optimizer_hooks"
_LIBRARIES = "torch", "pgtorch", "numpy", "contextlib"
_SEEDS_AHEAD = 8192
_NUMBERS = {"Tensor", "number", "Optional[Tensor]", "Optional[number]"}


@dataclass
class Operation:
    """One step of an update. If its inputs change from update to update, it needs `calls`, or has a `problem`."""

    identity: Any  # equal in two recordings of the same step
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    calls: Callable[[], Iterable[Call]] = tuple
    problem: str = ""
    fallback: Callable[[], object] = object  # does the same in PyTorch, when a call declines
    line: str = field(default_factory=lambda: _line())
    work: float = 0
    is_random: bool = False
    result: Tensor | None = None  # what PyTorch gave, if it is elementwise
    #: Whether a replay keeps it if its results are used, if its inputs are, or always.
    kept: Literal["for results", "with inputs", "always"] = "for results"


class Draw(NamedTuple):
    """Seeds that an update draws: each replay takes the next row of `table`."""

    generator: torch.Generator
    table: Array
    cursor: Array


def place_of(tensor: Tensor) -> int:
    """Views of the same numbers have the same place."""
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values.detach()
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _tensors(value)


def _line() -> str:
    """The innermost line of the user's own code, if any is running inside the update."""
    return innermost_line(Recording.record.__code__, _LIBRARIES) or "a built-in part, or a derivative,"


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Around the recorder's own work, whose failure is no fault of the update."""
    try:
        yield
    except Exception as error:
        raise CannotReplay(f"{_line()} uses `{name}` on tensors that cannot be recorded ({error})") from error


@contextmanager
def _unseen(tensors: Sequence[Tensor]) -> Iterator[None]:
    """`unrecorded`, and without the cost of passing through the modes. A subclass of `Tensor` needs what they use."""
    are_plain = all(type(tensor) is Tensor for tensor in tensors)
    functions, operators = ((are_plain and private(name)) or nullcontext for name in ("no_functions", "no_dispatch"))
    with unrecorded(), functions(), operators():
        yield


def _layout(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_optimiser(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.optim.")


class _Schema(NamedTuple):
    name: str  # of the form that returns a new tensor
    numbers: list[tuple[int, str, Any]]  # the position, name and default of each tensor or number that it takes
    written: list[tuple[int, str]]
    decomposes: bool


@functools.cache
def _schema(operator: Any) -> _Schema:
    arguments = list(enumerate(operator._schema.arguments))
    numbers = [(k, a.name, a.default_value) for k, a in arguments if str(a.type) in _NUMBERS and not a.is_out]
    written = [(k, a.name) for k, a in arguments if a.alias_info and a.alias_info.is_write]
    decomposes = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return _Schema(operator.overloadpacket.__name__.removesuffix("_"), numbers, written, decomposes)


@dataclass
class Recording:
    operations: list[Operation] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    #: By place: the tensors that the update made, and each that it changed with a copy from before.
    made: dict[int, Tensor] = field(default_factory=dict)
    changed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    generators: dict[torch.Generator, Tensor] = field(default_factory=dict)

    def record(self, update: Callable[[], Any]) -> Any:
        """Carry out `update`, and return its result."""
        if any(private(name) is None for name in _NEEDED):
            raise CannotReplay(f"PyTorch {torch.__version__} has moved a part that recording needs")
        token = recorder.set(self)
        self._mode = _Operators(self)
        functions = _Functions(self)
        try:
            with uncompiled(), serial_torch(), functions, self._mode:  # waking threads costs more than small sums
                return update()
        except Exception as error:
            if functions.numbers and any(_is_optimiser(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise CannotReplay("the optimiser, with these options, needs its step count in Python") from error
            raise
        finally:
            recorder.reset(token)

    def undo(self) -> None:
        for numbers, before in self.changed.values():
            numbers.copy_(before)
        for generator, state in self.generators.items():
            generator.set_state(state)

    def add(self, operation: Operation) -> None:
        tensors = [*operation.reads, *operation.writes]
        if odd := [t for t in tensors if t.dtype not in KINDS or not t.is_cpu or type(t) is not Tensor]:
            operation.problem = f"{_line()} uses a tensor of {odd[0].dtype} on the device {odd[0].device}"
        operation.identity = operation.identity, [(t.shape, t.dtype, t.storage_offset()) for t in tensors]
        operation.work += sum(tensor.numel() for tensor in tensors) / 4
        self.made |= {place_of(tensor): tensor for tensor in operation.writes if place_of(tensor) not in self.changed}
        self.operations.append(operation)

    def read(self, tensors: Sequence[Tensor]) -> None:
        self.add(Operation("read", tensors, [], problem=f"{_line()} reads the value of a tensor that changes"))

    def dispatch(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Carry out one ATen operation, and list it. Its result and its errors are always PyTorch's own."""
        schema = _schema(operator)
        if schema.decomposes:
            with self._mode:
                if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or schema.name == "_unsafe_view"
        if is_view and schema.name != "lift_fresh":
            return operator(*arguments, **options)
        written = [arguments[k] if k < len(arguments) else options[name] for k, name in schema.written]
        by_rule = NotImplemented
        if schema.name in RULES:
            outs = [name for _, name in schema.written]
            with self._mode, suppress(Exception):
                by_rule = RULES[schema.name](*arguments, **{k: v for k, v in options.items() if k not in outs})
        with unrecorded():
            with _refusing(schema.name):
                for tensor in _tensors(written):
                    if place_of(tensor) not in self.changed:
                        self.changed[place_of(tensor)] = whole_storage(tensor), whole_storage(tensor).clone()
            result = operator(*arguments, **options)
            with _refusing(schema.name):
                results, own = list(_tensors(written or result)), list(_tensors(by_rule))
                if own and [(x.shape, x.dtype) for x in own] == [(x.shape, x.dtype) for x in results]:
                    taken = set(map(place_of, _tensors(arguments)))
                    return by_rule if self._adopt(own, results, not written, taken) else result
                self._list(operator, arguments, options, results)
        return result

    def _adopt(self, own: list[Tensor], results: list[Tensor], are_new: bool, inputs: set[int]) -> bool:
        """Let a rule's `own` results take the values and the place of PyTorch's. If they cannot, list copies."""
        pairs = list(zip(own, results, strict=True))
        fits = are_new and all(_layout(x) == _layout(y) and place_of(x) not in inputs for x, y in pairs)
        for source, result in pairs:
            if fits:
                source.copy_(result)
            else:
                self._list(torch.ops.aten.copy_.default, (result, source), {}, [result])
        return fits

    def _list(self, operator: Any, arguments: Any, options: dict[str, Any], results: list[Tensor]) -> None:
        schema = _schema(operator)
        if schema.name == "lift_fresh":  # numbers from Python or NumPy
            return self.add(Operation(results[0].numpy().tobytes() if results[0].dtype in KINDS else None, [], results))
        if schema.name in _UNFILLED:
            self.made[place_of(results[0])] = results[0]
            return None
        given = [*arguments, *options.values()]
        inputs = [] if schema.name in _BY_SHAPE_ALONE else list(_tensors(given))
        if not results:
            return self.read(inputs)
        plain = [value for value in given if isinstance(value, int | float | str)]
        operation = Operation((operator, repr(plain)), inputs, results)
        numbers = [arguments[k] if k < len(arguments) else options.get(name, x) for k, name, x in schema.numbers]
        is_elementwise = schema.name in FORMULAS and not any(isinstance(value, str) for value in plain)
        if is_elementwise and elementwise.has_formula(schema.name, results[0], numbers, "out" in options):
            numbers = [x.detach() if isinstance(x, Tensor) else x for x in numbers]
            operation.calls = functools.partial(elementwise.calls, schema.name, results[0], numbers)
            operation.result = results[0].clone()
        elif schema.name in FORMULAS or schema.name in RULES:
            kinds = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in inputs)
            operation.problem = f"{_line()} uses `{schema.name}` in a form that the replay does not have, on {kinds}"
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            operation.is_random = True
            operation.problem = f"{_line()} draws random numbers other than by `sample`"
        else:
            operation.problem = f"{_line()} uses the operation `{schema.name}`, which the replay does not have"
        return self.add(operation)

    def primitive(
        self, function: Function, kernel_of: Callable[[], Kernel], given: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        inputs = [tensor.detach().contiguous() for tensor in given]
        with _unseen(inputs):
            outputs = tuple(result.clone(memory_format=torch.contiguous_format) for result in function(*inputs))
            reads, writes = list(_tensors(inputs)), list(_tensors(outputs))

            def fallback() -> None:
                for output, result in zip(writes, function(*reads), strict=True):
                    output.copy_(result)

            operation = Operation(None, reads, writes, fallback=fallback)
            try:
                kernel = kernel_of()
                operation.calls = lambda: [bind(kernel.function, *kernel.constants, *map(numpy_view, reads + writes))]
                operation.identity = kernel.function, repr([x for x in kernel.constants if isinstance(x, int | float)])
                operation.work = kernel.work
            except CannotReplay as reason:
                operation.problem = str(reason)
            self.add(operation)
        return outputs

    def guard(
        self, check: Callable[..., object], kernel_of: Callable[[], Kernel], inputs: Sequence[Tensor], always: bool
    ) -> None:
        def function(*inputs: Tensor) -> tuple[()]:
            check(*inputs)
            return ()

        self.primitive(function, kernel_of, inputs)
        self.operations[-1].kept = "always" if always else "with inputs"

    def seeds(self, generator: torch.Generator, count: int) -> Tensor:
        with unrecorded():
            self.generators.setdefault(generator, generator.get_state())
            seeds = random_seeds(generator, count)
            draw = Draw(
                generator, np.empty((1 + _SEEDS_AHEAD // max(count, 1), count), np.int64), np.zeros(1, np.int64)
            )
            call = functools.partial(bind, kernels.next_row, draw.table, draw.cursor, seeds.numpy())
            self.draws.append(draw)
            self.add(Operation("seeds", [], [seeds.detach()], lambda: [call()], is_random=True, kept="always"))
        return seeds


class _Operators(private("dispatch_mode") or object):  # type: ignore[misc]
    """Sees every ATen operation, those of the backward pass too."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, for a second

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if not is_recording() or operator.namespace == "profiler" or operator is torch.ops.aten.detach.default:
            return operator(*arguments, **options or {})
        return self.recording.dispatch(operator, arguments, options or {})


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operation: a tensor's numbers on their way to Python."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.numbers: dict[int, Tensor] = {}  # by `id`: the tensors that stand for Python floats

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if not is_recording():
            return function(*arguments, **options)
        if function in _READERS:
            with unrecorded():
                self.recording.read([arguments[0].detach()])
                return function(*arguments, **options)
        # PyTorch's optimisers read their step count, and use what follows from it as a factor. Both can stay tensors.
        if function is Tensor.item and _is_optimiser(sys._getframe(1)):
            return self._as_number(arguments[0].to(torch.float64, copy=True).view(()))
        if self.numbers and any(id(x) in self.numbers for x in arguments):
            tensors = [x for x in arguments if isinstance(x, Tensor) and id(x) not in self.numbers]
            if not tensors:
                return self._as_number(function(*arguments, **options))
            kind = torch.result_type(tensors[0], 1.0)  # a Python float takes the dtype of the tensor that it meets
            arguments = [x.to(kind) if id(x) in self.numbers else x for x in arguments]
        for name in ("alpha", "value"):
            if isinstance(factor := options.get(name), Tensor) and _can_scale(function.__name__, arguments, factor):
                first, scaled, *rest = arguments
                scaled = torch.as_tensor(scaled, dtype=first.dtype) * factor.to(first.dtype)
                return function(first, scaled, *rest, **options | {name: 1})
        return function(*arguments, **options)

    def _as_number(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tensor):
            self.numbers[id(tensor)] = tensor
        return tensor


def _can_scale(name: str, arguments: Sequence[Any], factor: Tensor) -> bool:
    """Whether this is a sum in the dtype of its first argument, a float tensor, in which `factor` scales the second."""
    if not name.startswith(("add", "sub")) or len(arguments) < 2 or factor.ndim or factor.requires_grad:
        return False
    first = arguments[0]
    is_real = isinstance(first, Tensor) and first.is_floating_point()
    return is_real and all(torch.result_type(first, x) == first.dtype for x in arguments)

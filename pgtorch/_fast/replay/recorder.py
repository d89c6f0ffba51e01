"""Listing the operations of one update while PyTorch carries it out, so that it can be undone and replayed."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pgtorch._fast.replay import elementwise, kernels
from pgtorch._fast.replay.composite import RULES
from pgtorch._fast.replay.elementwise import FORMULAS, whole_storage
from pgtorch._runtime.callers import innermost_line
from pgtorch._runtime.calls import Call, bind
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.dynamo import uncompiled
from pgtorch._runtime.private import private
from pgtorch._runtime.recording import (
    CannotReplay,
    Function,
    Kernel,
    as_array,
    is_recording,
    random_seeds,
    recorder,
    unrecorded,
)

_KINDS = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool)
_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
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
    return innermost_line(Recorder.record.__code__, _LIBRARIES) or "a built-in part, or a derivative,"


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
class Recorder:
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
        try:
            with uncompiled(), _Functions(self), self._mode:
                return update()
        finally:
            recorder.reset(token)

    def undo(self) -> None:
        for numbers, before in self.changed.values():
            numbers.copy_(before)
        for generator, state in self.generators.items():
            generator.set_state(state)

    def add(self, operation: Operation) -> None:
        tensors = [*operation.reads, *operation.writes]
        if odd := [t for t in tensors if t.dtype not in _KINDS or not t.is_cpu or type(t) is not Tensor]:
            operation.problem = f"{_line()} uses a tensor of {odd[0].dtype} on the device {odd[0].device}"
        operation.identity = operation.identity, [(tensor.shape, tensor.dtype) for tensor in tensors]
        operation.work += sum(tensor.numel() for tensor in tensors) / 4
        self.made |= {place_of(tensor): tensor for tensor in operation.writes if place_of(tensor) not in self.changed}
        self.operations.append(operation)

    def read(self, tensors: Sequence[Tensor]) -> None:
        self.add(Operation("read", tensors, [], problem=f"{_line()} reads the value of a tensor that changes"))

    def dispatch(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Carry out one ATen operation, and list it."""
        schema = _schema(operator)
        written = [arguments[k] if k < len(arguments) else options[name] for k, name in schema.written]
        is_free = operator.is_view or schema.name in _UNFILLED or torch.Tag.inplace_view in operator.tags
        if schema.decomposes or schema.name in RULES:
            with self._mode:
                if schema.name in RULES and not schema.decomposes:
                    result = RULES[schema.name](*arguments, **{k: v for k, v in options.items() if k != "out"})
                    result = written[0].copy_(result) if written and result is not NotImplemented else result
                else:
                    result = operator.decompose(*arguments, **options)
            if result is not NotImplemented:
                return result
        with unrecorded():
            for tensor in () if is_free else _tensors(written):
                if place_of(tensor) not in self.changed:
                    self.changed[place_of(tensor)] = whole_storage(tensor), whole_storage(tensor).clone()
            result = operator(*arguments, **options)
            results = list(_tensors(written or result))
            if schema.name == "lift_fresh":  # numbers from Python or NumPy
                self.add(Operation(result.numpy().tobytes() if result.dtype in _KINDS else None, [], results))
            elif schema.name in _UNFILLED[:-1]:
                self.made[place_of(result)] = result.detach()
            elif not is_free and (not results or any(tensor.numel() for tensor in results)):
                self._list(operator, schema, arguments, options, results)
        return result

    def _list(
        self, operator: Any, schema: _Schema, arguments: Any, options: dict[str, Any], results: list[Tensor]
    ) -> None:
        given = [*arguments, *options.values()]
        inputs = [] if schema.name in _BY_SHAPE_ALONE else list(_tensors(given))
        if not results:
            return self.read(inputs)
        plain = [value for value in given if isinstance(value, int | float | str)]
        operation = Operation((operator, repr(plain)), inputs, results)
        if schema.name in FORMULAS and not any(isinstance(value, str) for value in plain):
            numbers = [arguments[k] if k < len(arguments) else options.get(name, x) for k, name, x in schema.numbers]
            numbers = [x.detach() if isinstance(x, Tensor) else x for x in numbers]
            operation.calls = functools.partial(elementwise.calls, schema.name, results[0], numbers)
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
        with unrecorded():
            outputs = tuple(result.clone(memory_format=torch.contiguous_format) for result in function(*inputs))
            reads, writes = list(_tensors(inputs)), list(_tensors(outputs))

            def fallback() -> None:
                for output, result in zip(writes, function(*reads), strict=True):
                    output.copy_(result)

            operation = Operation(None, reads, writes, fallback=fallback)
            try:
                kernel = kernel_of()
                arrays = map(as_array, [*reads, *writes])
                operation.calls = lambda: [bind(kernel.function, *kernel.constants, *arrays)]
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

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, for a second

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if not is_recording() or operator.namespace == "profiler" or operator is torch.ops.aten.detach.default:
            return operator(*arguments, **options or {})
        return self.recorder.dispatch(operator, arguments, options or {})


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operation: a tensor's numbers on their way to Python."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if not is_recording():
            return function(*arguments, **options)
        if function in _READERS:
            with unrecorded():
                self.recorder.read([arguments[0].detach()])
                return function(*arguments, **options)
        # PyTorch's optimisers read their step count, and use what follows from it as a factor. Both can stay tensors.
        if function is Tensor.item and sys._getframe(1).f_globals["__name__"].startswith("torch.optim."):
            return arguments[0].double()
        for factor in ("alpha", "value"):
            if isinstance(options.get(factor), Tensor) and function.__name__.startswith(("add", "sub")):
                first, scaled, *rest = arguments
                return function(first, scaled * options[factor], *rest, **options | {factor: 1})
        return function(*arguments, **options)

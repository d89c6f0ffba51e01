"""A user's rule for a table, written on arrays and compiled by Numba."""

import copy
import dis
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Self

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor, nn

from pgtorch._runtime.compiled import IS_INTERPRETED, Array
from pgtorch._runtime.recording import Kernel, primitive, unrecorded
from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_count
from pgtorch.model.policies import is_table


class Step(NamedTuple):
    """What a rule sees of an update. Arrays are float64."""

    update: int  # from 0
    pi: Array  # [S, A]
    gradient: Array  # [S, A], uphill, by the logits
    advantages: Array  # [S, A]
    occupancy: Array  # [S]
    memory: Array  # [memory, S, A]: the rule's own, 0 at first


_TABLE = types.float64[:, ::1]
_STEP = types.NamedTuple([types.int64, _TABLE, _TABLE, _TABLE, types.float64[::1], types.float64[:, :, ::1]], Step)


class CompiledUpdate:
    """An update for a table, from a rule on NumPy arrays that Numba can compile.

    It is replayed like a built-in update. Global variables keep the values that they have when it is made. For a rule
    in PyTorch, pass `compile=True` to `ascend` instead.

    Args:
        rule: A function `rule(logits, step)` that changes the array `logits` [S, A] in place. `step` has `.update`,
            `.pi`, `.gradient`, `.advantages`, `.occupancy` and `.memory`.
        memory: How many tables [S, A] `step.memory` holds. They start at 0, and are saved in checkpoints.

    Example:
        >>> def plain(logits, step):
        ...     logits += 2 * step.gradient
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> _ = list(pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=1, update=pg.CompiledUpdate(plain)))
        >>> policy.logits.round(decimals=6).tolist()
        [[0.375, -0.375], [1.125, -1.125]]
    """

    def __init__(self, rule: Callable[[Array, Step], object], memory: int = 0) -> None:
        self.size = check_count("memory", memory, 0)
        self.memory: Tensor | None = None  # [members, memory, S, A]
        self._rule = _compile(_source_of(rule))  # a replay calls it at each update, so it can freeze nothing in it
        self._reads = _fields_read(_source_of(rule))
        self._tried_on = torch.Size()

    def __deepcopy__(self, _: Any) -> Self:
        twin = copy.copy(self)
        twin.memory = copy.deepcopy(self.memory)
        return twin

    def __call__(self, policy: nn.Module, record: Record) -> None:
        if not is_table(policy):
            raise InputError("a CompiledUpdate steps the logits of a table, such as SoftmaxPolicy.")
        if self._reads and "advantages" in self._reads:
            record.check_advantages("this rule")
        table = policy.logits.shape[-2:]
        logits = policy.logits.detach().cpu().double().reshape(-1, *table)
        shape = len(logits), self.size, *table
        with unrecorded():
            self.memory = torch.zeros(shape, dtype=torch.float64) if self.memory is None else self.memory
        if self.memory.shape != shape:
            raise InputError("this update has a memory for a policy of another shape. Make a new one.")
        parts = [self._part(record, name, logits.shape) for name in ("pi", "gradient", "advantages")]
        parts += [self._part(record, "occupancy", logits.shape[:2]), self.memory]
        inputs = torch.as_tensor(record.update, dtype=torch.float64)[None], logits, *parts
        if self._tried_on != table:
            with unrecorded():
                _try_in_python(_source_of(self._rule), *(tensor[0].numpy().copy() for tensor in inputs))
            self._tried_on = table
        logits, *_, memory = primitive(
            functools.partial(_apply, self._rule), lambda: Kernel(_kernel_of(self._rule)), *inputs
        )
        policy.logits.copy_(logits.view_as(policy.logits))
        self.memory.copy_(memory)

    def _part(self, record: Record, name: str, shape: torch.Size) -> Tensor:
        """What the rule does not read is empty, as it may cost a solve. What it might, and there is none of, is NaN."""
        if self._reads is not None and name not in self._reads:
            return torch.zeros(*shape[:-1], 0, dtype=torch.float64)
        try:
            return record.for_policy(name).cpu().double().reshape(shape)
        except InputError:
            if self._reads:
                raise
        return torch.full(shape, torch.nan, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": copy.deepcopy(self.memory)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory = None if state["memory"] is None else torch.as_tensor(state["memory"]).clone()


def _source_of(rule: Any) -> Any:
    return getattr(rule, "py_func", rule)


def _apply(rule: Any, update: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Copies of the logits and of the step's arrays, as the rule leaves them. It may write to any."""
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    for logits, *rest in zip(*(tensor.numpy() for tensor in copies), strict=True):
        rule(logits, Step(int(update), *rest))
    return tuple(copies)


@functools.lru_cache(maxsize=64)
def _kernel_of(rule: Any) -> Any:
    """`_apply` for a replay. If the rule raises, it declines, and `_apply` then raises the same."""

    def kernel(update, x0, x1, x2, x3, x4, x5, logits, pi, gradient, advantages, occupancy, memory):  # type: ignore[no-untyped-def]
        for given, own in ((x0, logits), (x1, pi), (x2, gradient), (x3, advantages)):
            for entry in range(own.size):
                own.flat[entry] = given.flat[entry]
        for entry in range(occupancy.size):
            occupancy.flat[entry] = x4.flat[entry]
        for entry in range(memory.size):
            memory.flat[entry] = x5.flat[entry]
        for k in range(len(logits)):
            try:
                rule(logits[k], Step(int(update[0]), pi[k], gradient[k], advantages[k], occupancy[k], memory[k]))
            except Exception:
                return True
        return False

    return numba.njit(nogil=True)(kernel)


def _fields_read(rule: Any) -> tuple[str, ...] | None:
    """The fields of `step` that a rule names, or None if it hands `step` on whole."""
    name = rule.__code__.co_varnames[1]
    fields = []
    for loading, following in itertools.pairwise(dis.get_instructions(rule)):
        if name in (loaded := loading.argval if isinstance(loading.argval, tuple) else [loading.argval]):
            if following.opname != "LOAD_ATTR" or name in loaded[:-1]:
                return None
            fields.append(following.argval)
    return tuple(fields)


def _try_in_python(rule: Any, update: Array, logits: Array, *parts: Array) -> None:
    """One call on copies, where NumPy checks the shapes that Numba does not."""
    name = rule.__code__.co_varnames[0]
    before = logits.copy()
    last = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_code is rule.__code__:
            last.append(frame.f_locals.get(name))

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        with np.errstate(all="ignore"):
            rule(logits, Step(int(update), *parts))
    except ZeroDivisionError:  # compiled, it divides as NumPy does
        return
    finally:
        sys.setprofile(profiler)
    if last[-1] is not logits and np.array_equal(before, logits):
        raise InputError(f"the rule {rule.__name__} changed nothing. Write `{name} += ...` or `{name}[:] = ...`.")


def _compile(rule: Any) -> Any:
    if not hasattr(rule, "__code__") or rule.__code__.co_argcount != 2:
        raise InputError("a rule must be a plain function rule(logits, step).")
    try:
        compiled = numba.njit((_TABLE, _STEP), nogil=True, boundscheck=True, error_model="numpy")(rule)
    except Exception as error:  # Numba has several families of errors
        lines = [line for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines() if line.strip(" \t")]
        causes = (line.strip().rstrip(":.") for line in lines if not line.startswith("Failed in"))
        cause = next(causes, type(error).__name__)
        place = re.findall(rf'{re.escape(os.path.basename(rule.__code__.co_filename))}", line (\d+)', "\n".join(lines))
        where = f"{rule.__code__.co_filename}, line {place[0] if place else rule.__code__.co_firstlineno}"
        raise InputError(f"Numba cannot compile the rule {rule.__name__} ({where}): {cause[:200]}.") from None
    if not IS_INTERPRETED and compiled.nopython_signatures[0].return_type != types.none:
        raise InputError(f"the rule {rule.__name__} must change logits in place, and return nothing.")
    return compiled

"""A user's rule for a table, compiled so that it runs inside the loop's kernel."""

import copy
import os
import re
from collections.abc import Callable
from typing import Any, Self

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor, nn

from pgtorch._runtime.compiled import Array
from pgtorch.agents.compiled.rules import Step
from pgtorch.agents.record import Record
from pgtorch.errors import InputError, check_count
from pgtorch.policies import is_table

_TABLE = types.float64[:, ::1]
_STEP = types.NamedTuple([types.int64, _TABLE, _TABLE, _TABLE, types.float64[::1], types.float64[:, :, ::1]], Step)


class CompiledUpdate:
    """An update for a table from `rule(logits, step)`, a plain function that Numba can compile.

    It changes the array `logits` [S, A] in place. `step` has `.update`, `.pi`, `.gradient`, `.advantages`, `.occupancy`
    and `.memory` [memory, S, A], which starts at 0 and is checkpointed. Globals keep the values that they have now.
    """

    def __init__(self, rule: Callable[[Array, Step], object], memory: int = 0) -> None:
        self.size = check_count("memory", memory, 0)
        self.memory: Array | None = None  # [members, memory, S, A]
        self._rule = compiled = _compile(getattr(rule, "py_func", rule))

        def entry(logits, found, occupancy, memory, update, size, n_states, n_actions):  # type: ignore[no-untyped-def]
            shape = n_states, n_actions
            parts, own = numba.carray(found, (3, *shape)), numba.carray(memory, (size, *shape))
            step = Step(update, parts[0], parts[1], parts[2], numba.carray(occupancy, n_states), own)
            try:
                compiled(numba.carray(logits, shape), step)
            except Exception:
                return 1
            return 0

        self.entry = numba.cfunc(types.int64(*[types.CPointer(types.float64)] * 4, *[types.int64] * 4))(entry)

    def __deepcopy__(self, _: Any) -> Self:
        twin = copy.copy(self)
        twin.memory = copy.copy(self.memory)
        return twin

    def memory_for(self, shape: tuple[int, ...]) -> Array:
        """For logits [members, S, A]."""
        wanted = shape[0], self.size, *shape[1:]
        self.memory = np.zeros(wanted) if self.memory is None else self.memory
        if self.memory.shape != wanted:
            raise InputError("this update has a memory for a policy of another shape. Make a new one.")
        return self.memory

    def apply(self, logits: Array, step: Step) -> None:
        self._rule(logits, step)

    def __call__(self, policy: nn.Module, record: Record) -> None:
        if not is_table(policy):
            raise InputError("a CompiledUpdate steps the logits of a table, such as SoftmaxPolicy.")
        n_states, n_actions = policy.logits.shape[-2:]

        def arrays(tensor: Tensor, *shape: int) -> Array:
            return tensor.numpy(force=True).astype(np.float64).reshape(-1, n_states, *shape)

        def exact_or_nan(name: str, *shape: int) -> Array:
            """These cost a solve, and a user's objective may not have them."""
            try:
                return arrays(getattr(record, name), *shape)
            except InputError:
                if name in self._rule.py_func.__code__.co_names:
                    raise
                return np.full((len(logits), n_states, *shape), np.nan)

        if "advantages" in self._rule.py_func.__code__.co_names:
            record.check_advantages("this rule")
        logits, pi, gradient = (arrays(tensor, n_actions) for tensor in (policy.logits, record.pi, record.gradient))
        advantages, occupancy = exact_or_nan("advantages", n_actions), exact_or_nan("occupancy")
        parts = pi, gradient, advantages, occupancy, self.memory_for(logits.shape)
        for own, *rest in zip(logits, *parts, strict=True):
            self.apply(own, Step(record.update, *rest))
        policy.logits.data.copy_(torch.from_numpy(logits).view_as(policy.logits))

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self.memory}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory = copy.copy(state["memory"])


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
    if compiled.nopython_signatures[0].return_type != types.none:
        raise InputError(f"the rule {rule.__name__} must change logits in place, and return nothing.")
    return compiled

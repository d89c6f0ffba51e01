"""The updates that a kernel can stand in for, and their state on the way in and out."""

from typing import Any

import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.hooks import is_watched
from pgtorch.agents.adam import Adam, first_state
from pgtorch.agents.compiled.rules import ADAM, NATURAL, NONE, SGD
from pgtorch.agents.natural import LARGEST_GROWTH, NaturalGradient
from pgtorch.agents.own_rule import CompiledUpdate

_EXTRAS = ("weight_decay", "momentum", "amsgrad", "capturable", "differentiable", "fused")


def rule_of(update: Any, logits: Tensor) -> tuple[int, int]:
    """The rule that does the same as `update`, or NONE, and the size of its memory. A subclass may do anything."""
    kind = type(update)
    if kind is NaturalGradient:
        return NATURAL, 0
    if kind.__call__ is CompiledUpdate.__call__:
        return update.entry.address, update.size
    if kind is Adam or (kind in (torch.optim.Adam, torch.optim.SGD) and not is_watched(update)):
        group, *others = update.param_groups
        alone = not others and len(group["params"]) == 1 and group["params"][0] is logits
        if alone and not any(map(group.get, _EXTRAS)):
            return (SGD, 0) if kind is torch.optim.SGD else (ADAM, 2)
    return NONE, 0


def load(rule: int, update: Any, logits: Tensor, options: Array, memory: Array) -> None:
    """Fill `options` [members, 6] and `memory` [members, size, S, A]."""
    if rule == SGD:
        options[:, 0] = float(update.param_groups[0]["lr"])
    elif rule == ADAM:
        (group,) = update.param_groups
        state = update.state[logits] = update.state[logits] or first_state(logits)
        options[:, :5] = float(group["lr"]), *map(float, group["betas"]), group["eps"], float(state["step"])
        for slot, name in enumerate(("exp_avg", "exp_avg_sq")):
            memory[:, slot] = state[name].numpy().reshape(-1, *memory.shape[2:])
    elif rule == NATURAL:
        options[:] = update.lr, update.growth, update.max_change, update.max_range, LARGEST_GROWTH, update.grown
    elif rule != NONE:
        memory[:] = update.memory_for((len(memory), *memory.shape[2:]))


def store(rule: int, update: Any, logits: Tensor, options: Array, memory: Array) -> None:
    if rule == ADAM:
        state = update.state[logits]
        state["step"].fill_(options[0, 4])
        for slot, name in enumerate(("exp_avg", "exp_avg_sq")):
            state[name].numpy()[:] = memory[:, slot].reshape(logits.shape)
    elif rule == NATURAL:
        update.grown = float(options[0, 5])
    elif rule > NATURAL:
        update.memory[:] = memory

"""Four members at once, in the lanes of the processor's vectors, each to the bit as `run_stretch` would take it."""

from typing import Any

import numpy as np

from pgtorch._runtime.compiled import Array, lane_kernel
from pgtorch._runtime.lanes import WIDTH, as_lanes, interleave
from pgtorch.agents.compiled.exact import ByTape, by_tape
from pgtorch.agents.compiled.rules import ADAM, SGD, Step, adam, sgd
from pgtorch.agents.compiled.stretch import Members
from pgtorch.softmax import softmax_rows

_FEWEST_UPDATES = 20  # that pay for the copies
_IN_LANES = "logits", "found", "by_state", "memory"


@lane_kernel
def _run_lanes(source: ByTape, group: Members, rule: int, updates: int, space: Array) -> None:
    logits, found, by_state = as_lanes(group.logits), as_lanes(group.found), as_lanes(group.by_state)
    step = Step(0, found[0], found[1], found[2], by_state[1], as_lanes(group.memory))
    for _ in range(updates):
        softmax_rows(logits, group.allowed, step.pi)
        by_tape(source, 0, step, by_state[0], by_state[2], as_lanes(space), False)
        if rule == SGD:
            sgd(logits, step, group.options)
        else:
            adam(logits, step, group.options)


def run_abreast(source: ByTape, members: Members, rule: int, first: int, stop: int, end: int, space: int) -> None:
    """Take as many of these members as it can up to update `end`. It keeps no record of a step."""
    updates = end - members.progress[first, 0]
    if rule not in (SGD, ADAM) or members.entropy or updates < _FEWEST_UPDATES:
        return
    for start in range(first, stop - WIDTH + 1, WIDTH):
        own = slice(start, start + WIDTH)
        if (members.options[own] != members.options[start]).any():
            continue
        arrays: dict[str, Any] = {name: interleave(getattr(members, name)[own]) for name in _IN_LANES}
        group = members._replace(options=members.options[start].copy(), **arrays)
        _run_lanes(source, group, rule, updates, interleave(np.zeros((WIDTH, space))))
        if np.isfinite(group.found).all():  # otherwise `run_stretch` finds the update that failed
            members.logits[own] = np.moveaxis(group.logits, -1, 0)
            members.memory[own] = np.moveaxis(group.memory, -1, 0)
            members.options[own] = group.options
            members.progress[own, 0] = end

"""The loop itself."""

import math
from typing import Any, NamedTuple

from pgtorch._runtime.compiled import Array, by_type, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at, call_address
from pgtorch.agents.compiled.exact import ByFronts, ByTape, by_fronts, by_tape
from pgtorch.agents.compiled.rules import ADAM, NATURAL, SGD, Step, adam, natural, sgd
from pgtorch.agents.compiled.sampled import BySampling, by_sampling
from pgtorch.entropy import NEGLIGIBLE
from pgtorch.softmax import softmax_rows

#: A member's `status`. One that its source has DECLINED goes on once Python has SUPPLIED that update's step.
RUNNING, DECLINED, SUPPLIED, RAISED = range(4)

_measure = by_type({ByTape: by_tape, ByFronts: by_fronts, BySampling: by_sampling})


class Members(NamedTuple):
    """Tables that train side by side, with nothing shared, so that each is the same run alone."""

    logits: Array  # [B, S, A]
    found: Array  # [B, 3, S, A]: the latest π, gradient and advantages
    by_state: Array  # [B, 3, S]: the weights, the latest occupancy, and the entropy bonus
    value: Array  # [B]: the latest metric
    memory: Array  # [B, memory, S, A]
    options: Array  # [B, 6], of the rule
    progress: Array  # [B, 2]: the next update, and the status
    allowed: Array
    entropy: float
    effective_horizon: float


@inner_kernel
def log_share(row: Any, n_actions: int, a: int, scale: float) -> float:
    """log π(a|s), as `log_policy` takes it."""
    if row[a] * scale <= 0.75:
        return math.log(row[a] * scale) if row[a] * scale > NEGLIGIBLE else 0.0
    others = 0.0
    for other in range(n_actions):
        others += row[other] if other != a else 0.0
    return math.log1p(-others * scale)


@inner_kernel
def _find_bonus(pi: Array, entropy: float, bonus: Array) -> None:
    """τ H(π(·|s))."""
    n_states, n = pi.shape
    for s in range(n_states):
        row, total = at(pi, s * n), 0.0
        for a in range(n):
            total -= row[a] * log_share(row, n, a, 1.0)
        bonus[s] = entropy * total


@inner_kernel
def _add_direct_term(step: Step, entropy: float, bonus: Array) -> None:
    """The bonus also depends on π directly: by a logit, −τ π (log π + H)."""
    n_states, n = step.pi.shape
    for s in range(n_states):
        row = at(step.pi, s * n)
        for a in range(n):
            step.gradient[s, a] -= step.occupancy[s] * row[a] * (entropy * log_share(row, n, a, 1.0) + bonus[s])


@lean_kernel
def run_stretch(source: Any, members: Members, rule: int, first: int, stop: int, end: int, space: Array) -> None:
    """Take the members from `first` to `stop` up to update `end`."""
    allowed, entropy = members.allowed, members.entropy
    for member in range(first, stop):
        logits, found, memory = members.logits[member], members.found[member], members.memory[member]
        by_state = members.by_state[member]
        weights, occupancy, bonus = by_state[0], by_state[1], by_state[2]
        options, update, status = members.options[member], members.progress[member, 0], members.progress[member, 1]
        value = members.value[member]
        while update < end:
            step = Step(update, found[0], found[1], found[2], occupancy, memory)
            if status != SUPPLIED:
                softmax_rows(logits, allowed, step.pi)
                if entropy != 0:
                    _find_bonus(step.pi, entropy, bonus)
                value = _measure(source, member, step, weights, bonus, space, rule >= NATURAL or update == end - 1)
                if not math.isfinite(value):
                    status = DECLINED
                    break
                if entropy != 0:
                    _add_direct_term(step, entropy, bonus)
                for entry in range(allowed.size):
                    at(step.advantages, entry)[0] *= at(allowed, entry)[0]
            status = RUNNING
            if rule == SGD:
                sgd(logits, step, options)
            elif rule == ADAM:
                adam(logits, step, options)
            elif rule == NATURAL:
                natural(logits, step, options, allowed, entropy, members.effective_horizon)
            elif rule > NATURAL:
                pointers = at(logits, 0), at(found, 0), at(occupancy, 0), at(memory, 0)
                if call_address(rule, (*pointers, update, len(memory), logits.shape[0], logits.shape[1])):
                    status = RAISED
                    break
            update += 1
        members.progress[member, 0], members.progress[member, 1], members.value[member] = update, status, value

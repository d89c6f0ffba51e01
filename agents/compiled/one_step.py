"""The textbook's one-step actor-critic with SGD. An update touches one row, so it has a loop of its own."""

import math
from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.agents.compiled.stretch import DECLINED, Members
from pgtorch.sampling.streams import TIME, Rules, advance, begin
from pgtorch.softmax import exp


class OneStep(NamedTuple):
    """Arrays with a first axis B have a row for each member."""

    rules: Rules
    fades: Array
    discounts: Array
    gamma: float
    weight: float
    long_run: bool
    critic_lr: float
    center_lr: float
    streams: Array  # [B, 8]
    values: Array  # [B, S]
    numbers: Array  # [B, 8]: the centre and what is earned; then the latest state, action, δ, fade, V(state) and cut


@lean_kernel
def run_steps(agent: OneStep, members: Members, first: int, stop: int, end: int, chances: Array) -> None:
    n, gamma, pi = members.logits.shape[2], agent.gamma, at(chances, 0)
    for member in range(first, stop):
        stream, values, numbers = at(agent.streams, 8 * member), at(agent.values[member], 0), agent.numbers[member]
        logits, rate = at(members.logits[member], 0), members.options[member, 0] * agent.weight
        center, earned = numbers[0], numbers[1]
        for update in range(members.progress[member, 0], end):
            state = begin(agent.rules, stream)
            row, time, top, total = at(logits, state * n), stream[TIME], -np.inf, 0.0
            for a in range(n):
                pi[a] = row[a] if members.allowed.size == 0 or members.allowed[state, a] else -np.inf
                top = pi[a] if pi[a] > top else top
            for a in range(n):
                pi[a] = exp(pi[a] - top)
                total += pi[a]
            scale = 1 / total
            for a in range(n):
                pi[a] *= scale
            action, reward, following = advance(agent.rules, stream, pi, n)
            later = values[following] if following >= 0 else 0.0
            error = reward - center + gamma * later - values[state]
            if not math.isfinite(error + total):
                members.progress[member, 0], members.progress[member, 1] = update, DECLINED
                return
            earned = (earned if time else 0.0) + at(agent.discounts, time)[0] * reward
            if update == end - 1:  # what its record needs
                for entry in range(members.logits[member].size):
                    at(members.found[member], entry)[0] = logits[entry]
                numbers[2], numbers[3] = state, action
                numbers[4], numbers[5], numbers[6] = error, agent.fades[time], values[state]
                numbers[7] = following >= 0 and time == agent.rules.horizon - 1
                rest = agent.discounts[time] * gamma * later
                members.value[member] = agent.weight * reward if agent.long_run else earned + rest
            values[state] += agent.critic_lr * error
            center += agent.center_lr * error
            step = rate * at(agent.fades, time)[0] * error
            for a in range(n):
                row[a] += step * ((a == action) - pi[a])
        numbers[0], numbers[1] = center, earned

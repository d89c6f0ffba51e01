"""Streams of experience that go on from call to call, step by step, for agents that learn as they act."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.mdp import Table
from pgtorch.sampling.tables import Tables, pick
from pgtorch.sampling.walks import draw_bits

#: A stream is a row of its random bits, its state (−1 between episodes) and the steps of its episode so far.
BITS, STATE, TIME = range(3)


class Steps(NamedTuple):
    """Steps, stream after stream. A *piece* is a run of steps in one episode."""

    state: Array
    action: Array
    reward: Array
    following: Array  # the next state, or −1 after termination
    time: Array
    last: Array  # whether its piece ends here


class Rules(NamedTuple):
    table: Table
    start: Tables
    restart: Tables
    restarts: bool
    horizon: int


@inner_kernel
def _choose(chances: Pointer, n: int, bits: np.uint64) -> int:
    """An index by its chance, and never one of chance 0."""
    left, chosen = np.int64(bits >> np.uint64(11)) * 2.0**-53, 0
    for k in range(n):
        chosen = k if left >= 0 and chances[k] > 0 else chosen
        left -= chances[k]
    return chosen


@inner_kernel
def begin(rules: Rules, stream: Pointer) -> int:
    """The stream's state, in a new episode if the last is over."""
    if stream[STATE] < 0:
        stream[STATE], stream[TIME] = pick(rules.start, 0, draw_bits(stream, BITS)), 0
    state: int = stream[STATE]
    return state


@inner_kernel
def advance(rules: Rules, stream: Pointer, chances: Pointer, n_actions: int) -> tuple[int, float, int]:
    """Act by `chances`, and give the action, the reward and the next state."""
    table, action = rules.table, _choose(chances, n_actions, draw_bits(stream, BITS))
    starts = at(table.starts, stream[STATE] * n_actions + action)
    o = starts[0]
    if starts[1] - o > 1:
        o += _choose(at(table.probability, o), starts[1] - o, draw_bits(stream, BITS))
    following = at(table.next_state, o)[0]
    if table.terminated[o]:
        following = pick(rules.restart, 0, draw_bits(stream, BITS)) if rules.restarts else -1
    stream[TIME] += 1
    stream[STATE] = following if stream[TIME] < rules.horizon else -1
    return action, at(table.reward, o)[0], following


@lean_kernel
def play_streams(rules: Rules, pi: Array, streams: Array, rollout: int, steps: Steps) -> int:
    """`rollout` steps of each stream or, if that is 0, one whole episode. Returns how many steps that made."""
    count, n_actions = 0, pi.shape[1]
    for index in range(len(streams)):
        stream = at(streams, 3 * index)
        for k in range(rollout or rules.horizon):
            steps.state[count] = state = begin(rules, stream)
            steps.time[count] = stream[TIME]
            action, reward, following = advance(rules, stream, at(pi, state * n_actions), n_actions)
            steps.action[count], steps.reward[count], steps.following[count] = action, reward, following
            steps.last[count] = stream[STATE] < 0 or k == rollout - 1
            count += 1
            if not rollout and stream[STATE] < 0:
                break
    return count


@lean_kernel
def trace_back(signals: Array, decays: Array, last: Array, sums: Array) -> None:
    """G_t = δ_t + c_{t+1} G_{t+1} within each piece."""
    carry = 0.0
    for t in range(len(signals) - 1, -1, -1):
        sums[t] = signals[t] + (0.0 if last[t] else carry)
        carry = decays[t] * sums[t]

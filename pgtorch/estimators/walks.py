"""The compiled sampler. Each episode has a random stream of its own, so threads cannot change a result."""

from typing import NamedTuple

import numpy as np

from pgtorch.compiled import Array, Pointer, at, inner_kernel, lean_kernel
from pgtorch.mdp import Table

#: Episodes that advance together. One episode's steps wait on each other; those of several can overlap.
LANES = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Walk(NamedTuple):
    """A policy and a world, ready to be sampled. Cumulative probabilities end at exactly 1."""

    first: Array  # the outcomes of state s are first[s]:first[s + 1]
    cumulative: Array  # of π(a|s) p(outcome | s, a), within each state
    following: Array  # each outcome's next state, or −1 if it terminates
    start: Array  # cumulative, over states
    restart: Array  # the same; empty unless episodes restart
    seed: int


class Credit(NamedTuple):
    """How steps become sums: the return of a step is Σ_k `decay`ᵏ (reward − `center`)."""

    pair: Array  # of each outcome
    reward: Array  # of each outcome, with any entropy bonus
    fades: Array  # how much step t counts
    discount: float  # in the estimate of the metric itself
    decay: float
    center: float


@lean_kernel
def accumulate(table: Table, pi: Array, cumulative: Array) -> None:
    n_states, n_actions = pi.shape
    for s in range(n_states):
        total = 0.0
        for a in range(n_actions):
            for o in range(table.starts[s * n_actions + a], table.starts[s * n_actions + a + 1]):
                total += pi[s, a] * table.probability[o]
                cumulative[o] = total
        for o in range(table.starts[s * n_actions], table.starts[(s + 1) * n_actions]):
            cumulative[o] /= total


@inner_kernel
def _mix(z: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inner_kernel
def _uniform(streams: Pointer, lane: int) -> float:
    streams[lane] = position = np.uint64(streams[lane]) + _GOLDEN
    return float(np.int64(_mix(position) >> np.uint64(11))) * 2.0**-53


@inner_kernel
def pick(cumulative: Pointer, low: int, count: int, u: float) -> int:
    """The first of `count` entries above u, for 0 ≤ u < 1. So an entry of probability 0 is never picked."""
    while count > 1:
        half = count >> 1
        low += half & -np.int64(cumulative[low + half - 1] <= u)  # type: ignore[assignment]
        count -= half
    return low


@lean_kernel
def play(walk: Walk, episode: int, lanes: int, trail: Array, cursor: Array) -> None:
    """Play `lanes` episodes, numbered from `episode`, into `trail` [horizon, LANES], the outcome of each step.

    `cursor` [3, LANES] ends with each lane's random stream, its state (−1 if it terminated) and its length.
    """
    streams, states, lengths = at(cursor, 0), at(cursor, LANES), at(cursor, 2 * LANES)
    first, cumulative, following = at(walk.first, 0), at(walk.cumulative, 0), at(walk.following, 0)
    for lane in range(LANES):
        streams[lane] = _mix(np.uint64(walk.seed) + np.uint64(episode + lane) * _GOLDEN)
        states[lane] = pick(at(walk.start, 0), 0, len(walk.start), _uniform(streams, lane)) if lane < lanes else -1
        lengths[lane] = len(trail) if lane < lanes else 0
    for t in range(len(trail)):
        outcomes = at(trail, t * LANES)
        for lane in range(LANES):
            s = states[lane]
            if s >= 0:
                outcomes[lane] = o = pick(cumulative, first[s], first[s + 1] - first[s], _uniform(streams, lane))
                states[lane] = following[o]
                if following[o] < 0:
                    if len(walk.restart):
                        states[lane] = pick(at(walk.restart, 0), 0, len(walk.restart), _uniform(streams, lane))
                    else:
                        lengths[lane], lanes = t + 1, lanes - 1
        if lanes == 0:
            break


@lean_kernel
def credit_steps(credit: Credit, outcomes: Array, sums: Array) -> float:
    """Add a trajectory's returns and visits to `sums` [pairs, 2]. Returns its discounted or total reward."""
    pair, reward, target = at(credit.pair, 0), at(credit.reward, 0), at(sums, 0)
    future = total = 0.0
    for back in range(len(outcomes)):
        t = np.uint64(len(outcomes) - 1 - back)
        o, fade = outcomes[t], credit.fades[t]
        future = (reward[o] - credit.center) + credit.decay * future
        total = reward[o] + credit.discount * total
        target[2 * pair[o]] += fade * future
        target[2 * pair[o] + 1] += fade
    return total


@lean_kernel
def tally_episodes(
    walk: Walk, credit: Credit, first: int, stop: int, trail: Array, cursor: Array, sums: Array
) -> tuple[float, int, int]:
    """Play and credit episodes `first` to `stop`. Returns their rewards, their steps, and those cut."""
    total, steps, cut = 0.0, 0, 0
    for episode in range(first, stop, LANES):
        lanes = min(LANES, stop - episode)
        play(walk, episode, lanes, trail, cursor)
        for lane in range(lanes):
            total += credit_steps(credit, trail[: cursor[2, lane], lane], sums)
            steps, cut = steps + cursor[2, lane], cut + (cursor[1, lane] >= 0)
    return total, steps, cut


@lean_kernel
def record_episodes(walk: Walk, first: int, stop: int, trail: Array, cursor: Array, outcomes: Array, last: Array) -> None:
    """Play episodes into `outcomes` [episodes, horizon], and the states where they stop into `last`."""
    for episode in range(first, stop, LANES):
        lanes = min(LANES, stop - episode)
        play(walk, episode, lanes, trail, cursor)
        for lane in range(lanes):
            last[episode + lane] = cursor[1, lane]
            for t in range(cursor[2, lane]):
                outcomes[episode + lane, t] = trail[t, lane]

"""The compiled sampler. Each episode has a random stream of its own, so threads cannot change a result."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, by_type, inline_kernel, inner_kernel, lean_kernel, step_kernel
from pgtorch._runtime.intrinsics import at, wide_product
from pgtorch.sampling.tables import Tables, pick

#: Episodes that advance together. One episode's steps wait on each other; those of several can overlap.
LANES = 8
_GOLDEN, _TICK = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xA0761D6478BD642F)


class Walk(NamedTuple):
    """A policy and a world, ready to be sampled."""

    outcomes: Tables  # one for each state, by π(a|s) p(outcome | s, a)
    following: Array  # each outcome's next state, or −1 if it terminates
    start: Tables  # one, over the states
    restart: Tables  # the same, for the start distribution
    restarts: bool
    seed: int


class Credit(NamedTuple):
    """How steps become sums: the return of a step is Σ_k `decay`ᵏ (reward − `center`)."""

    pair: Array  # of each outcome
    reward: Array  # of each outcome, with any entropy bonus
    fades: Array  # how much step t counts
    discount: float  # in the estimate of the metric itself
    decay: float
    center: float
    final: Array  # what a cut trajectory is still worth in each state; empty for nothing


class TdCredit(NamedTuple):
    """The same for a signal with a critic. Each outcome has a row of five `terms`, and going backwards

    G = terms[0] + carry,    carry ← terms[1] + terms[2] · carry,    total ← terms[3] + terms[4] · total.
    """

    pair: Array
    terms: Array  # [O, 5]
    fades: Array
    carried: Array  # the first carry of a trajectory that was cut in each state
    final: Array  # as in `Credit`


@inner_kernel
def scatter(z: np.uint64) -> np.uint64:
    """The output function of SplitMix64, which scatters the episodes' streams."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inner_kernel
def _bits_ahead(stream: int, draws: int) -> np.uint64:
    """64 random bits from that many `draws` on, by wyrand: a counter, multiplied by a variant of itself and folded."""
    position = np.uint64(stream) + np.uint64(draws) * _TICK
    high, low = wide_product(position, position ^ np.uint64(0xE7037ED1A0B428DB))
    return high ^ low


@inner_kernel
def draw_bits(streams: Pointer, lane: int, ahead: int = 0) -> np.uint64:
    """Move a stream on by one draw, and give the bits that are then `ahead` of it."""
    streams[lane] = np.uint64(streams[lane]) + _TICK
    return _bits_ahead(streams[lane], ahead)


@inner_kernel
def play(walk: Walk, episode: int, lanes: int, trail: Array, cursor: Array) -> None:
    """Play `lanes` episodes, numbered from `episode`, into `trail` [horizon, LANES], the outcome of each step.

    `cursor` [3, LANES] has scratch for each lane's random stream, then its last state (−1 if it terminated) and
    its length.
    """
    if lanes == LANES:
        _play_every_lane(walk, episode, trail, cursor)
    else:
        _play_lanes(walk, episode, lanes, trail, cursor)


@step_kernel
def _play_every_lane(walk: Walk, episode: int, trail: Array, cursor: Array) -> None:
    """With their number known, the compiler unrolls the loop over lanes."""
    _play_lanes(walk, episode, LANES, trail, cursor)


@inner_kernel
def _play_lanes(walk: Walk, episode: int, lanes: int, trail: Array, cursor: Array) -> None:
    streams, states, lengths = at(cursor, 0), at(cursor, LANES), at(cursor, 2 * LANES)
    following, width = at(walk.following, 0), lanes
    for lane in range(lanes):
        streams[lane] = scatter(np.uint64(walk.seed) + np.uint64(episode + lane) * _GOLDEN)
        states[lane] = pick(walk.start, 0, draw_bits(streams, lane))
        lengths[lane] = len(trail)
    for t in range(len(trail)):
        outcomes = at(trail, t * LANES)
        for lane in range(width):
            s = states[lane]
            if s >= 0:
                o = pick(walk.outcomes, s, _bits_ahead(streams[lane], t + 1))  # which spares storing the counter
                s = following[o]
                if s < 0:
                    if walk.restarts:
                        s = pick(walk.restart, 0, draw_bits(streams, lane, t + 1))
                    else:
                        lengths[lane], lanes = t + 1, lanes - 1
                outcomes[lane], states[lane] = o, s
        if lanes == 0:
            break


@inline_kernel
def credit_steps(credit: Credit, outcomes: Array, last: int, sums: Array) -> float:
    """Add a trajectory's returns and visits to `sums` [pairs, 2]. Returns its discounted or total reward.

    `last` is the state in which it was cut, or −1.
    """
    pair, reward, target, fades = at(credit.pair, 0), at(credit.reward, 0), at(sums, 0), at(credit.fades, 0)
    future = total = credit.final[last] if last >= 0 and len(credit.final) else 0.0
    for t in range(len(outcomes) - 1, -1, -1):
        o, fade = outcomes[np.uint64(t)], fades[t]
        paid, own = reward[o], at(target, 2 * pair[o])
        future, total = (paid - credit.center) + credit.decay * future, paid + credit.discount * total
        own[0], own[1] = own[0] + fade * future, own[1] + fade
    return total


@inner_kernel
def credit_td_errors(credit: TdCredit, outcomes: Array, last: int, sums: Array) -> float:
    pair, target, fades = at(credit.pair, 0), at(sums, 0), at(credit.fades, 0)
    carry = credit.carried[last] if last >= 0 else 0.0
    total = credit.final[last] if last >= 0 and len(credit.final) else 0.0
    for t in range(len(outcomes) - 1, -1, -1):
        o, fade = outcomes[np.uint64(t)], fades[t]
        terms, own = at(credit.terms, 5 * o), at(target, 2 * pair[o])
        own[0], own[1] = own[0] + fade * (terms[0] + carry), own[1] + fade
        carry, total = terms[1] + terms[2] * carry, terms[3] + terms[4] * total
    return total


_credit = by_type({Credit: credit_steps, TdCredit: credit_td_errors})


@inner_kernel
def tally_episodes(
    walk: Walk, credit: Credit | TdCredit, first: int, stop: int, trail: Array, cursor: Array, sums: Array
) -> tuple[float, int, int]:
    """Play and credit episodes `first` to `stop`. Returns their rewards, their steps, and those cut."""
    total, steps, cut = 0.0, 0, 0
    for episode in range(first, stop, LANES):
        lanes = min(LANES, stop - episode)
        play(walk, episode, lanes, trail, cursor)
        for lane in range(lanes):
            total += _credit(credit, trail[: cursor[2, lane], lane], cursor[1, lane], sums)
            steps, cut = steps + cursor[2, lane], cut + (cursor[1, lane] >= 0)
    return total, steps, cut


@lean_kernel
def record_episodes(
    walk: Walk, first: int, stop: int, trail: Array, cursor: Array, outcomes: Array, last: Array
) -> None:
    """Play episodes into `outcomes` [episodes, horizon], and the states where they stop into `last`."""
    for episode in range(first, stop, LANES):
        lanes = min(LANES, stop - episode)
        play(walk, episode, lanes, trail, cursor)
        for lane in range(lanes):
            last[episode + lane] = cursor[1, lane]
            for t in range(cursor[2, lane]):
                outcomes[episode + lane, t] = trail[t, lane]

"""The source that is `Reinforce`: the same walks from the same seeds, and the same running baseline."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel
from pgtorch._runtime.intrinsics import at
from pgtorch.agents.compiled.rules import Step
from pgtorch.agents.sampled import MEMORY
from pgtorch.sampling.tables import Tables, fill_all
from pgtorch.sampling.walks import Credit, Walk, tally_episodes


class BySampling(NamedTuple):
    """Arrays with a first axis B have a row for each member. `outcomes`, `trail` and `cursor` are one thread's own."""

    outcomes: Tables
    following: Array
    pair: Array
    probability: Array
    reward: Array
    start: Tables
    restart: Tables
    restarts: bool
    fades: Array
    gamma: float
    decay: float
    share: float  # of one trajectory in the estimate
    rate: float  # turns the estimate into one of r̄, or into 0
    episodes: int
    baseline: bool
    has_bonus: bool
    trail: Array
    cursor: Array
    counts: Array  # [B, 3]: the latest update's steps and cut episodes, and all steps of the stretch
    running: Array  # [B, S + 1, 2]
    seeds: Array  # [B, updates], from
    first_update: int


@inner_kernel
def by_sampling(
    source: BySampling, member: int, step: Step, weights: Array, bonus: Array, space: Array, detailed: bool
) -> float:
    (n_states, n), outcomes, running = step.pi.shape, len(source.pair), source.running[member]
    paid, sums = space[:outcomes], space[outcomes:]
    for entry in range(2 * step.pi.size):
        at(sums, entry)[0] = 0
    for entry in range(step.pi.size):
        at(step.gradient, entry)[0] = 0
    for s in range(n_states):
        if np.isnan(at(step.pi, s * n)[0]):
            return np.nan
    for o in range(outcomes):
        at(paid, o)[0] = at(step.pi, at(source.pair, o)[0])[0] * at(source.probability, o)[0]
    fill_all(source.outcomes, paid)
    for s in range(n_states if source.has_bonus else 0):
        for o in range(source.outcomes.first[s], source.outcomes.first[s + 1]):
            at(paid, o)[0] = at(source.reward, o)[0] + bonus[s]
    paid = paid if source.has_bonus else source.reward
    seed = source.seeds[member, step.update - source.first_update]
    walk = Walk(source.outcomes, source.following, source.start, source.restart, source.restarts, seed)
    center = running[n_states, 0] / max(running[n_states, 1], 1e-200)
    credit = Credit(source.pair, paid, source.fades, source.gamma, source.decay, center, space[:0])
    total, steps, cut = tally_episodes(walk, credit, 0, source.episodes, source.trail, source.cursor, sums)
    counts, share = source.counts[member], source.share
    counts[0], counts[1], counts[2] = steps, cut, counts[2] + steps
    for entry in range(2 * n_states):
        at(running, entry)[0] *= MEMORY
    for s in range(n_states):
        own, pi, gradient, past = at(sums, 2 * s * n), at(step.pi, s * n), at(step.gradient, s * n), at(running, 2 * s)
        returns = visits = 0.0
        for a in range(n):
            returns += own[2 * a]
            visits += own[2 * a + 1]
        at(step.occupancy, s)[0] = share * visits
        if visits:
            baseline = past[0] / max(past[1], 1e-200) if source.baseline else 0.0
            for a in range(n):
                gradient[a] = share * (own[2 * a] - baseline * own[2 * a + 1] - pi[a] * (returns - baseline * visits))
            past[0] += share * returns
            past[1] += share * visits
        if detailed:
            _sampled_advantages(own, pi, at(step.advantages, s * n), n)
    running[n_states, 0] = MEMORY * running[n_states, 0] + source.rate * share * total
    running[n_states, 1] = MEMORY * running[n_states, 1] + 1
    return share * total


@inner_kernel
def _sampled_advantages(sums: Pointer, pi: Pointer, result: Pointer, n: int) -> None:
    mean = tried = 0.0
    for a in range(n):
        if sums[2 * a + 1] > 0:
            result[a] = sums[2 * a] / max(sums[2 * a + 1], 1e-300)
            mean += pi[a] * result[a]
            tried += pi[a]
    for a in range(n):
        result[a] = result[a] - mean / max(tried, 1e-300) if sums[2 * a + 1] > 0 else 0.0

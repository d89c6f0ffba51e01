"""The sources of exact gradients. Each fills a step's advantages and occupancy, and gives the metric or NaN."""

from typing import Any, NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, inner_kernel, lane_step
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.lanes import fused
from pgtorch.agents.compiled.rules import Step
from pgtorch.mdp import TabularMDP
from pgtorch.objectives.fused import (
    Problem,
    anchor,
    clear,
    divide,
    factorise,
    find_action_values,
    find_visits,
    first_root,
    problem_of,
    space_size,
)
from pgtorch.objectives.protocol import Returns
from pgtorch.solver import WELL_CONDITIONED
from pgtorch.solver.choice import Method, method_for
from pgtorch.solver.graph import always_ends, reaches_several_classes
from pgtorch.solver.ordering import analyse
from pgtorch.solver.tape import Tape, play_tape, tape_of


class ByTape(NamedTuple):
    tape: Tape
    pair: Array
    head: Array
    flow: Array  # γ p of each outcome
    rewards: Array  # r(s, a)
    gamma: float


class ByFronts(NamedTuple):
    problem: Problem
    scale: float


def exact_source(mdp: TabularMDP, returns: Returns) -> tuple[Any, int, float] | None:
    """A source, the size of its scratch space and its work for each update; None if no kernel takes this problem."""
    gamma, task, table = returns.gamma, returns.task(mdp), mdp.table
    if method_for(mdp, gamma) is not Method.ELIMINATION:
        return None
    if gamma <= WELL_CONDITIONED and not task.restarts and (tape := mdp.derived(tape_of)):
        outcomes = mdp.pair.astype(np.uint32), mdp.head.astype(np.uint32), gamma * table.probability
        source = ByTape(tape, *outcomes, mdp.mean_rewards, gamma)
        return source, tape.size + mdp.n_states + 1, len(tape.targets) + 10 * len(mdp.pair)
    if returns.long_run and reaches_several_classes(mdp):
        return None
    if gamma == 1 and not returns.long_run and (mdp.restarts or not mdp.derived(always_ends)):
        return None
    problem = problem_of(task, gamma, returns.long_run)
    if len(problem.roots) > 1:  # a class that is never reached has a gain, and so advantages, of its own
        return None
    return ByFronts(problem, returns.scale), space_size(mdp, gamma), 2 * mdp.derived(analyse).work


@lane_step
def _by_the_theorem(step: Step) -> None:
    """Turn q into advantages, and those into the gradient occupancy · π · A."""
    n_states, n = step.pi.shape
    for s in range(n_states):
        pi, q, gradient = at(step.pi, s * n), at(step.advantages, s * n), at(step.gradient, s * n)
        mean = rest = 0.0
        for a in range(n):
            mean = fused(pi[a], q[a], mean)
        for a in range(n):  # centring twice keeps the tiny advantage of a nearly certain action
            rest = fused(pi[a], q[a] - mean, rest)
        weight = at(step.occupancy, s)[0]
        for a in range(n):
            q[a] = advantage = (q[a] - mean) - rest
            gradient[a] = weight * pi[a] * advantage


@lane_step
def by_tape(
    source: ByTape, member: int, step: Step, weights: Array, bonus: Array, space: Array, detailed: bool
) -> float:
    tape, (n_states, n) = source.tape, step.pi.shape
    numbers, pi, rewards, q = at(space, 0), at(step.pi, 0), at(source.rewards, 0), at(step.advantages, 0)
    pair, flow, slots, head = at(source.pair, 0), at(source.flow, 0), at(tape.slots, 0), at(source.head, 0)
    for entry in range(len(space)):
        numbers[entry] = 0
    for s in range(n_states):
        reward = at(bonus, s)[0]
        for a in range(s * n, s * n + n):
            reward = fused(pi[a], rewards[a], reward)
        leak = at(numbers, at(tape.leaks, s)[0])
        leak[0] = 1 - source.gamma
        leak[1] = reward
        numbers[at(tape.sources, s)[0]] = at(weights, s)[0]
    for o in range(len(source.pair)):
        numbers[slots[o]] = fused(pi[pair[o]], flow[o], numbers[slots[o]])
    play_tape(tape, space, space[tape.size :], step.occupancy)
    values, metric = at(numbers, tape.size), 0.0
    for entry in range(n_states * n):
        q[entry] = rewards[entry]
    for o in range(len(source.pair)):
        q[pair[o]] = fused(flow[o], values[head[o]], q[pair[o]])
    _by_the_theorem(step)
    for s in range(n_states):
        metric += at(weights, s)[0] * values[s]
    return metric


@inner_kernel
def by_fronts(
    source: ByFronts, member: int, step: Step, weights: Array, bonus: Array, whole: Array, detailed: bool
) -> float:
    problem = source.problem
    space, long_run = divide(problem, len(step.pi), whole), len(problem.roots) > 0
    clear(space)
    if not factorise(problem, step.pi, bonus, space, first_root(problem), 0.0):
        return np.nan
    metric = find_visits(problem, space, weights)
    if long_run and not np.isnan(metric):
        anchor(problem, step.pi, bonus, space)
    find_action_values(problem, space, step.advantages, 1.0)
    for s in range(len(step.pi)):
        step.occupancy[s] = source.scale * space.visits[s]
    _by_the_theorem(step)
    return source.scale * metric

"""The discounted policy gradient theorem on a small MDP, by its tape, for four policies or MDPs at once, or one."""

from typing import Any, NamedTuple

import numpy as np

from pgtorch._fast.tape import Tape, play_tape, tape_of
from pgtorch._runtime.compiled import IS_INTERPRETED, Array, lane_step
from pgtorch._runtime.guards import is_not_policy
from pgtorch._runtime.lanes import WIDTH, as_lanes, fma, interleave
from pgtorch._runtime.recording import Kernel
from pgtorch.model.lists import Models
from pgtorch.model.mdp import TabularMDP

#: How far a row's sum may be from 1 for a kernel that does not normalise it.
ROUNDING = 1e-13


class TapedProblem(NamedTuple):
    tape: Tape
    pair: Array
    head: Array
    flow: Array  # γ p of each outcome
    rewards: Array  # r(s, a)
    allowed: Array  # 1 or 0
    weights: Array  # [1 or B, S]
    gamma: float
    is_gradient: bool  # or else the table is left with the advantages


class Lanes(NamedTuple):
    """Scratch for four policies, interleaved."""

    pi: Array
    bonus: Array
    space: Array
    value: Array
    table: Array
    visits: Array


def taped_kernel(mdp: TabularMDP, tape: Tape, gamma: float, weights: Array, is_gradient: bool, batch: int) -> Kernel:
    outcomes = mdp.pair.astype(np.uint32), mdp.head.astype(np.uint32), gamma * mdp.table.probability
    problem = TapedProblem(tape, *outcomes, mdp.mean_rewards, mdp.mask.astype(float), weights, gamma, is_gradient)
    space = np.zeros(tape.size + mdp.n_states + 1)
    work = batch * (len(tape.targets) + 10 * len(mdp.pair)) / 2
    if batch < WIDTH or len(weights) > 1 or IS_INTERPRETED:
        return Kernel(_one_by_one, (problem, space), work)
    return Kernel(_four_at_once, (problem, _lanes_for(mdp, tape)), work / 2)


def _lanes_for(mdp: TabularMDP, tape: Tape) -> Lanes:
    sizes = mdp.mask.size, mdp.n_states, tape.size + mdp.n_states + 1, 1, mdp.mask.size, mdp.n_states
    return Lanes(*(interleave(np.zeros((WIDTH, n))) for n in sizes))


def one_tape_kernel(models: Models, gamma: float, weights: Array, is_gradient: bool) -> Kernel | None:
    """For MDPs with `weights` [B, S], if one short tape serves them all.

    Each group of four members has the links of any of them, and a link that a member lacks has no flow.
    """
    (n, n_actions), count = models[0].mask.shape, len(models)
    if count < WIDTH or IS_INTERPRETED:
        return None
    links, link_of = np.unique(np.concatenate([mdp.pair * (n + 1) + mdp.head for mdp in models]), return_inverse=True)
    pair, head = np.divmod(links, n + 1)
    state, action = np.divmod(pair, n_actions)
    outcomes = state, action, 1 / np.bincount(pair)[pair], head % n, 0 * pair, head == n
    union = TabularMDP.from_outcomes(*outcomes, np.full(n, 1 / n), np.any([mdp.mask for mdp in models], 0))
    if not (tape := tape_of(union)):
        return None
    order = np.lexsort((state, head, action))  # so that no sum waits for the one before it
    places = np.split(np.argsort(order)[link_of], np.cumsum([len(mdp.pair) for mdp in models]))
    groups = np.arange(WIDTH)[:, None] + np.arange(0, count, WIDTH).clip(max=count - WIDTH)
    used, flows = [], []
    for group in groups.T:
        flow = np.array([np.bincount(places[k], gamma * models[k].table.probability, len(links)) for k in group])
        used.append(order[flow.any(0)])
        flows.append(flow[:, flow.any(0)])
    link, bounds = np.concatenate(used), np.cumsum([0, *map(len, used)])
    allowed = np.array([mdp.mask for mdp in models], float)
    tables = [table[groups] for table in (np.array([mdp.mean_rewards for mdp in models]), allowed, weights)]
    indices = tape._replace(slots=tape.slots[link]), pair[link].astype(np.uint32), head[link].astype(np.uint32)
    problems = TapedProblem._make([*indices, *map(interleave, [np.hstack(flows), *tables]), gamma, is_gradient])
    constants = problems, bounds, allowed.reshape(-1, n_actions), _lanes_for(union, tape)
    return Kernel(_four_models_at_once, constants, (count * len(tape.targets) + 40 * len(link)) / 4)


@lane_step
def _theorem(
    problem: TapedProblem, weights: Array, policy: Array, bonus: Array, space: Array, table: Array, visits: Array
) -> Any:
    """Fill `table` and `visits`, and return the value."""
    tape, (n_states, n) = problem.tape, problem.rewards.shape
    pi, rewards, q = policy.flat, problem.rewards.flat, table.flat
    pair, flow, slots, head = problem.pair, problem.flow, tape.slots, problem.head
    for entry in range(len(space)):
        space[entry] = 0
    for s in range(n_states):
        reward = bonus.flat[s] if bonus.size else 0.0
        for a in range(s * n, s * n + n):
            reward = fma(pi[a], rewards[a], reward)
        space[tape.leaks[s]] = 1 - problem.gamma
        space[tape.leaks[s] + 1] = reward
        space[tape.sources[s]] = weights[s]
    for o in range(len(problem.pair)):
        space[slots[o]] = fma(pi[pair[o]], flow[o], space[slots[o]])
    values = space[tape.size :]
    play_tape(tape, space, values, visits)
    metric = 0.0
    for entry in range(n_states * n):
        q[entry] = rewards[entry]
    for o in range(len(problem.pair)):
        q[pair[o]] = fma(flow[o], values[head[o]], q[pair[o]])
    for s in range(n_states):
        mean = rest = 0.0
        for a in range(s * n, s * n + n):
            mean = fma(pi[a], q[a], mean)
        for a in range(s * n, s * n + n):  # centring twice keeps the tiny advantage of a nearly certain action
            rest = fma(pi[a], q[a] - mean, rest)
        weight = visits.flat[s] if problem.is_gradient else 1.0
        for a in range(s * n, s * n + n):
            q[a] = weight * problem.allowed.flat[a] * ((q[a] - mean) - rest)
        metric += weights[s] * values[s]
    return metric


@lane_step
def _one_by_one(
    problem: TapedProblem, space: Array, pi: Array, bonus: Array, value: Array, table: Array, visits: Array
) -> bool:
    if is_not_policy(problem.allowed, ROUNDING, pi):
        return True
    for k in range(len(pi)):
        weights = problem.weights[k if len(problem.weights) > 1 else 0]
        value[k] = _theorem(problem, weights, pi[k], bonus[k], space, table[k], visits[k])
    return False


@lane_step
def _into_lanes(members: Array, first: int, lanes: Array) -> None:
    size = members[0].size
    for entry in range(size):
        for lane in range(WIDTH):
            lanes[entry, lane] = members.flat[(first + lane) * size + entry]


@lane_step
def _out_of_lanes(lanes: Array, members: Array, first: int) -> None:
    for entry in range(len(lanes)):
        for lane in range(WIDTH):
            members.flat[(first + lane) * len(lanes) + entry] = lanes[entry, lane]


@lane_step
def _four_from(
    first: int, problem: TapedProblem, weights: Array, lanes: Lanes,
    pi: Array, bonus: Array, value: Array, table: Array, visits: Array,
) -> None:  # fmt: skip
    _into_lanes(pi, first, lanes.pi)
    _into_lanes(bonus, first, lanes.bonus)
    own_bonus, space = as_lanes(lanes.bonus)[: bonus[0].size], as_lanes(lanes.space)
    as_lanes(lanes.value)[0] = _theorem(
        problem, weights, as_lanes(lanes.pi), own_bonus, space, as_lanes(lanes.table), as_lanes(lanes.visits)
    )
    _out_of_lanes(lanes.value, value, first)
    _out_of_lanes(lanes.table, table, first)
    _out_of_lanes(lanes.visits, visits, first)


@lane_step
def _four_at_once(
    problem: TapedProblem, lanes: Lanes, pi: Array, bonus: Array, value: Array, table: Array, visits: Array
) -> bool:
    """Each lane rounds as a policy alone does. The last four may overlap the four before them."""
    if is_not_policy(problem.allowed, ROUNDING, pi):
        return True
    for start in range(0, len(pi), WIDTH):
        _four_from(min(start, len(pi) - WIDTH), problem, problem.weights[0], lanes, pi, bonus, value, table, visits)
    return False


@lane_step
def _four_models_at_once(
    problems: TapedProblem, bounds: Array, allowed: Array, lanes: Lanes,
    pi: Array, bonus: Array, value: Array, table: Array, visits: Array,
) -> bool:  # fmt: skip
    """`problems` are interleaved, and a group's links lie between two `bounds`. `allowed` is [B · S, A]."""
    if is_not_policy(allowed, ROUNDING, pi):
        return True
    tape, pair, head, flow, rewards, masks, weights, gamma, is_gradient = problems
    count = allowed.size // pi[0].size
    for start in range(0, len(pi), count):
        for group in range(len(rewards)):
            links = slice(bounds[group], bounds[group + 1])
            own = Tape(
                tape.counts, tape.neighbours, tape.targets, tape.slots[links], tape.leaks, tape.sources, tape.size
            )
            numbers = as_lanes(flow)[links], as_lanes(rewards)[group], as_lanes(masks)[group]
            problem = TapedProblem(
                own, pair[links], head[links], numbers[0], numbers[1], numbers[2], weights, gamma, is_gradient
            )
            first = start + min(group * WIDTH, count - WIDTH)
            _four_from(first, problem, as_lanes(weights)[group], lanes, pi, bonus, value, table, visits)
    return False

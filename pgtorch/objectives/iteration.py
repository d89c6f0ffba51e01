"""`optimum`, by policy iteration: Howard's multichain form for the long run, and its soft form with entropy."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pgtorch._runtime.autograd import gathered
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, RunError
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageValue, Metric, discount_of
from pgtorch.objectives.chain import Chain, check_mdp, entropies
from pgtorch.objectives.comparison import NOISE, Comparison, compare
from pgtorch.objectives.improvement import Moves, improve, moves_of, prune
from pgtorch.solver.graph import adjacency, reach
from pgtorch.values import fixed_weights

_MAX_ITERATIONS = 10_000


@dataclass(frozen=True)
class Optimum:
    """The best `value` of a metric, and a `policy` [S, A] that has it."""

    value: float
    policy: Tensor


@torch.no_grad()
def optimum(mdp: TabularMDP, metric: Metric) -> Optimum:
    """The best value of `metric` over all policies, and a policy that has it. That is best from every state.

    With γ = 1 it searches the policies whose total reward is defined from the weighted states, and raises if
    there is none or if that reward has no upper bound.
    """
    check_mdp(mdp)
    gamma, moves, table = discount_of(metric), moves_of(mdp), mdp.table
    rewards = np.bincount(mdp.pair, table.probability * table.reward).reshape(mdp.n_states, -1)
    allowed, actions = np.ones(rewards.shape, bool), rewards.argmax(-1)
    if isinstance(metric, AverageValue) and gamma is not None:
        weighted = gathered(torch.as_tensor(fixed_weights(mdp, metric.weights)))[0, 0] > 0
        if gamma == 1:
            allowed, actions = _defined_policies(mdp, moves, weighted)
    policy = _iterate(mdp, moves, replace(metric, entropy=0.0), allowed, actions)
    if metric.entropy:
        if gamma == 1:
            _check_lingering(mdp, metric.entropy, allowed, policy)
        policy = _iterate_softly(mdp, gamma, metric.entropy, torch.from_numpy(allowed), policy)
    return Optimum(float(metric(mdp, policy)), policy)


def _unbounded(state: int) -> InputError:
    return InputError(
        f"with gamma = 1 the best total reward is infinite: a policy can keep returning to state {state} and gain "
        "each time, in reward or in any entropy bonus. Use gamma < 1, or the average reward."
    )


def _end_components(mdp: TabularMDP, allowed: Array) -> Array:
    """The actions [S, A] among `allowed` that some policy can take again and again for ever."""
    inside, moves, possible = allowed.copy(), moves_of(mdp), mdp.table.probability > 0
    while True:
        used = possible & inside.ravel()[mdp.pair]
        links = adjacency(mdp.n_states + 1, mdp.state[used], moves.head[used])
        component = connected_components(links, connection="strong")[1]
        leaving = used & (component[mdp.state] != component[moves.head])
        if not leaving.any():
            return inside
        inside.flat[mdp.pair[leaving]] = False
        prune(moves, inside)


def _check_lingering(mdp: TabularMDP, entropy: float, allowed: Array, pi: Tensor) -> None:
    """For γ = 1 with an entropy bonus, raise if a policy can linger at no cost where it has a choice.

    Leaving with chance p then earns about τ p log(1/p) on each of 1/p steps, which has no bound as p → 0.
    """
    inside = torch.from_numpy(_end_components(mdp, allowed))
    choosing = inside.any(-1) & torch.from_numpy(allowed.sum(-1) > 1)
    if not choosing.any():
        return
    pi = torch.where(inside.any(-1, True), inside / inside.sum(-1, True, dtype=pi.dtype), pi)
    chain = Chain(mdp, _iterate_softly(mdp, None, entropy, inside, pi)[None], "long run", entropy)
    sizes = pad((chain.pi * chain.expected(chain.reward.abs())).sum(-1), (0, 1))
    gain, size = (chain.system.values(chain.gain_sources(paid))[0, :-1] for paid in (chain.rewards(), sizes))
    if (free := choosing & (gain >= -10 * NOISE * (size + entropy))).any():
        raise _unbounded(int(free.nonzero()[0, 0]))


def _compare(
    mdp: TabularMDP, pi: Tensor, gamma: float | None, entropy: float, allowed: Tensor
) -> tuple[Comparison | None, Comparison]:
    """Comparisons for one policy, in which what is not allowed, or would lower the gain, has advantage −∞."""
    if gamma == 1:
        # Each step only raises values, so a class that it closes and that pays must pay on average more than 0.
        endless = Chain(mdp, pi[None], 1.0, entropy).paying[0, :-1] & allowed.any(-1)
        if endless.any():
            raise _unbounded(int(endless.nonzero()[0, 0]))
    by_gain, by_value = compare(mdp, pi[None], gamma, entropy)
    if by_gain is not None:
        allowed = allowed & (by_gain.advantage >= -by_gain.noise)
    return by_gain, by_value._replace(advantage=torch.where(allowed, by_value.advantage, -torch.inf))


def _iterate(mdp: TabularMDP, moves: Moves, metric: Metric, allowed: Array, actions: Array) -> Tensor:
    gamma = discount_of(metric)

    def improved(by: Comparison | None) -> bool:
        if by is None:
            return False
        # With ties made exact, a rise elsewhere breaks them however small it is: it may be collected very often.
        advantage = torch.where(by.advantage.abs() > by.noise, by.advantage, 0).numpy().ravel()
        return improve(moves, advantage, by.values.numpy().ravel(), 1.0 if gamma is None else gamma, actions)

    best, seen = (-np.inf, actions.copy()), set()
    for _ in range(_MAX_ITERATIONS):
        pi, before = one_hot(torch.from_numpy(actions), mdp.n_actions).double(), actions.copy()
        seen.add(hash(actions.tobytes()))
        by_gain, by_value = _compare(mdp, pi, gamma, 0.0, torch.from_numpy(allowed))
        if not (improved(by_gain) or improved(by_value)):
            return pi
        if hash(actions.tobytes()) in seen:  # only rounding can bring a policy back: go round again, and take the best
            if (value := float(metric(mdp, pi))) == best[0] and np.array_equal(before, best[1]):
                return pi
            best = (value, before) if value > best[0] else best
    raise RunError(f"policy iteration did not settle in {_MAX_ITERATIONS:,} steps.")


def _iterate_softly(mdp: TabularMDP, gamma: float | None, entropy: float, allowed: Tensor, pi: Tensor) -> Tensor:
    """π ← softmax(q / τ), which is Newton's method on the soft Bellman equation."""
    if gamma is None:  # from a deterministic policy, underflow would split the chain into classes at every step
        pi = _iterate_softly(mdp.continuing(), 0.9999, entropy, allowed, pi)
    record, stalled = -torch.inf, 0
    for _ in range(_MAX_ITERATIONS):
        by_gain, by_value = _compare(mdp, pi, gamma, entropy, allowed)
        advantage, usable = by_value.advantage[0], allowed.any(-1, True)
        best = advantage.amax(-1, True)
        logits = ((advantage - best) / entropy).nan_to_num(0.0, neginf=-torch.inf)
        rise = best[:, 0] + entropy * (logits.logsumexp(-1) - entropies(pi))
        following = torch.where(usable, logits.softmax(-1), pi)
        if by_gain is not None and (better := allowed & (by_gain.advantage[0] > by_gain.noise[0])).any():
            following = torch.where(better.any(-1, True), better / better.sum(-1, True, dtype=pi.dtype), pi)
        elif (rise <= (pi * by_value.noise[0]).sum(-1) + 1e-13 * entropy).all():
            _compare(mdp, following, gamma, entropy, allowed)  # which raises if it has become endless
            return following
        if gamma is not None and gamma < 1:  # values can only rise, so once they stop the rest is rounding
            total = float(by_value.values.sum())
            record, stalled = (total, 0) if total > record else (record, stalled + 1)
            if stalled == 10:
                return pi
        pi = following
    raise RunError(f"soft policy iteration did not settle in {_MAX_ITERATIONS:,} steps.")


def _defined_policies(mdp: TabularMDP, moves: Moves, weighted: Array) -> tuple[Array, Array]:
    """For γ = 1: the actions [S, A] that keep the total reward defined, and one policy that uses only those.

    That policy rests wherever it can earn exactly 0 for ever, and elsewhere heads for such a state or an end.
    """
    n, table = mdp.n_states, mdp.table
    possible = table.probability > 0
    idle = np.bincount(mdp.pair, possible & (table.reward != 0)).reshape(n, -1) == 0
    prune(moves, idle)
    allowed, resting = np.ones(idle.shape, bool), idle.any(-1)
    while True:
        usable = possible & allowed.ravel()[mdp.pair]
        toward = reach(n + 1, moves.head[usable], mdp.state[usable], np.r_[np.flatnonzero(resting), n])[:n]
        if not allowed[toward < 0].any():
            break
        allowed[toward < 0] = False
        prune(moves, allowed)
    if (lost := weighted & (toward < 0)).any():
        raise InputError(
            f"with gamma = 1 no policy has a total reward from state {lost.argmax()}: each may go on paying "
            "for ever. Use gamma < 1, or the average reward."
        )
    actions = np.zeros(n, np.int64)
    onward = usable & (moves.head == toward[mdp.state])
    actions[mdp.state[onward]] = mdp.pair[onward] % mdp.n_actions
    actions[resting] = idle.argmax(-1)[resting]
    allowed[reach(n + 1, mdp.state[usable], moves.head[usable], np.flatnonzero(weighted))[:n] < 0] = False
    return allowed, actions

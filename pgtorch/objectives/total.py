"""The expected total reward, which is the average value at γ = 1:

    v̄_π = Σ_s d(s) v_π(s),    where    v_π = r_π + P_π v_π,    and v_π = 0 in a closed class that pays nothing.

It is undefined from a state that can reach a closed class that pays. Its policy gradient theorem, with the expected
number of visits ρ_π(s) from S₀ ~ d, is

    ∇v̄_π = Σ_s ρ_π(s) Σ_a ∇π(a|s) q_π(s, a).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import gathered, on_host, take
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.model.checks import checked, restore_batch
from pgtorch.model.entropy import entropies
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import counts, plain
from pgtorch.model.weights import fixed_weights
from pgtorch.objectives.chain import NOISE, Comparison, scatter_sum
from pgtorch.objectives.discounted import Discounted
from pgtorch.objectives.iteration import iterate, iterate_softly
from pgtorch.objectives.long_run import LongRun
from pgtorch.objectives.undiscounted import UndiscountedChain, freeze_zeros
from pgtorch.solver.graph import adjacency, reach, reached
from pgtorch.solver.improvement import prune, transitions_of


class TotalChain(UndiscountedChain):
    """Every member of a closed class is grounded, and is worth 0."""

    def ground(self, leaving: Tensor) -> Tensor:
        self.leak = self.leak + self.closed
        pays = self.present[:, : len(self.mdp.pair)] & (self.reward != 0)
        if counts(self.entropy):
            pays = pays | take(entropies(self.given.detach()) > 0, self.mdp.state)
        self.paying = self.closed & (scatter_sum(pays.double(), self.mdp.state, self.graph.size) > 0)
        self.undefined = self._reached(self.paying, backwards=True)
        return leaving | take(self.undefined, self.mdp.head)

    def _reached(self, sources: Tensor, backwards: bool = False) -> Tensor:
        return on_host(lambda links, flags: (reached(self.graph, links, flags, backwards),), self.present, sources)[0]

    def rewards(self) -> Tensor:
        return torch.where(self.closed, 0, super().rewards())

    def check_defined(self, weights: Tensor) -> None:
        sources = pad(weights.to(self.pi.device) > 0, (0, 1)).expand(len(self.pi), -1)
        if gathered(sources & self.undefined).any():
            _refuse(self._reached(sources) & self.paying, "and keeps paying, so the total reward is undefined")

    def values(self, weights: Tensor | None = None) -> Tensor:
        """v_π, which must be defined wherever `weights` are positive: by default, everywhere."""
        self.check_defined(torch.ones(1, self.mdp.n_states) if weights is None else weights)
        return super().values()

    def visits(self, weights: Tensor) -> Tensor:
        _refuse(self._reached(pad(weights, (0, 1)) > 0) & self.closed, "and so its visits are infinite")
        return self.occupancy(weights)

    def occupancy(self, weights: Tensor) -> Tensor:
        self.check_defined(weights)
        return torch.where(self.closed, 0, super().visits(freeze_zeros(weights, self.wide[:, None])))

    def compare(self) -> tuple[None, Comparison]:
        floor = self.at_both_ends(torch.where(self.closed, 0, self.paid(self.reward.abs())))
        return None, self.by_td_errors(self.rewards(), floor)


def _refuse(states: Tensor, consequence: str) -> None:
    if len(found := np.argwhere(gathered(states))):
        raise InputError(
            f"with gamma = 1 the policy can reach state {found[0][-1]}, from which it never terminates {consequence}. "
            "Use gamma < 1, or the average reward."
        )


@dataclass(frozen=True)
class Total(Discounted):
    def chain(self, mdp: TabularMDP, pi: Tensor) -> TotalChain:
        return TotalChain(mdp, pi, self.gamma, self.entropy)

    def definition(self, mdp: TabularMDP, pi: Tensor, weights: Any) -> Tensor:
        chain = self.chain(mdp, checked(mdp, pi))
        weights = torch.as_tensor(weights, device=chain.pi.device).expand(len(chain.pi), -1)
        values = chain.values(weights)[:, :-1]
        weights = freeze_zeros(weights, chain.undefined[:, :-1] | values.isinf())
        values = torch.where((weights == 0) & values.isinf(), 0, values)
        return restore_batch(pi, (weights * values).sum(-1))

    def best_policy(self, mdp: TabularMDP) -> Tensor:
        """It is best from every state that has a finite best value."""
        weighted = gathered(torch.as_tensor(fixed_weights(mdp, self.weights)))[0, 0] > 0
        allowed, actions = _defined_policies(mdp, weighted)
        entropy = plain(self.entropy)
        while True:
            try:
                policy = iterate(mdp, _Improving(1.0, self.weights, 0.0, allowed.any(-1)), allowed, actions.copy())
                if not entropy:
                    return policy
                _check_lingering(mdp, entropy, allowed, policy)
                return iterate_softly(mdp, _Improving(1.0, self.weights, entropy, allowed.any(-1)), allowed, policy)
            except _Unbounded as error:
                usable = (mdp.table.probability > 0) & allowed.ravel()[mdp.pair]
                leads_there = reach(mdp.n_states + 1, mdp.head[usable], mdp.state[usable], error.states)[:-1] >= 0
                if (weighted & leads_there).any():
                    before = reach(mdp.n_states + 1, mdp.state[usable], mdp.head[usable], np.flatnonzero(weighted))
                    raise InputError(
                        f"with gamma = 1 the best total reward is infinite: a policy can keep returning to state "
                        f"{error.states[before[error.states] >= 0][0]} and gain each time, in reward or in "
                        "any entropy bonus. Use gamma < 1, or the average reward."
                    ) from None
                allowed[leads_there] = False


class _Unbounded(Exception):
    """A policy can keep returning to these states, and gain each time."""

    def __init__(self, is_endless: Array) -> None:
        self.states = np.flatnonzero(is_endless)


@dataclass(frozen=True)
class _Improving(Total):
    """The total reward during policy iteration, which only raises values: so a class that it closes cannot lose."""

    searched: Any = None

    def chain(self, mdp: TabularMDP, pi: Tensor) -> TotalChain:
        chain = super().chain(mdp, pi)
        if (endless := chain.paying[0, :-1].numpy() & self.searched).any():
            raise _Unbounded(endless)
        return chain


def _end_components(mdp: TabularMDP, allowed: Array) -> Array:
    """The actions [S, A] among `allowed` that some policy can take again and again for ever."""
    inside = allowed.copy()
    transitions = transitions_of(mdp)
    possible = mdp.table.probability > 0
    while True:
        used = possible & inside.ravel()[mdp.pair]
        links = adjacency(mdp.n_states + 1, mdp.state[used], mdp.head[used])
        component = connected_components(links, connection="strong")[1]
        leaving = used & (component[mdp.state] != component[mdp.head])
        if not leaving.any():
            return inside
        inside.flat[mdp.pair[leaving]] = False
        prune(transitions, inside)


def _check_lingering(mdp: TabularMDP, entropy: float, allowed: Array, pi: Tensor) -> None:
    """With an entropy bonus, raise if a policy can linger at no cost where it has a choice.

    Leaving with chance p then earns about τ p log(1/p) on each of 1/p steps, which has no bound as p → 0.
    """
    inside = _end_components(mdp, allowed)
    choosing = inside.any(-1) & (allowed.sum(-1) > 1)
    if not choosing.any():
        return
    evenly = np.where(inside.any(-1, keepdims=True), inside, pi.numpy())
    long_run = LongRun(entropy)
    pi = torch.from_numpy(evenly / evenly.sum(-1, keepdims=True))
    chain = long_run.chain(mdp, long_run.soft_optimum(mdp, inside, pi)[None])
    gain, size = (chain.gain(chain.paid(pay))[0, :-1].numpy() for pay in (chain.reward, chain.reward.abs()))
    if (free := choosing & (gain >= -10 * NOISE * (size + entropy))).any():
        raise _Unbounded(free)


def _defined_policies(mdp: TabularMDP, weighted: Array) -> tuple[Array, Array]:
    """The actions [S, A] that keep the total reward defined, and one policy that uses only those.

    That policy rests wherever it can earn exactly 0 for ever, and elsewhere heads for such a state or an end.
    """
    n = mdp.n_states
    table = mdp.table
    transitions = transitions_of(mdp)
    possible = table.probability > 0
    idle = mdp.mask & (mdp.expected(table.reward != 0) == 0)
    prune(transitions, idle)
    allowed = mdp.mask.copy()
    resting = idle.any(-1)
    while True:
        usable = possible & allowed.ravel()[mdp.pair]
        toward = reach(n + 1, mdp.head[usable], mdp.state[usable], np.r_[np.flatnonzero(resting), n])[:n]
        if not allowed[toward < 0].any():
            break
        allowed[toward < 0] = False
        prune(transitions, allowed)
    if (lost := weighted & (toward < 0)).any():
        raise InputError(
            f"with gamma = 1 no policy has a total reward from state {lost.argmax()}: each may go on paying "
            "for ever. Use gamma < 1, or the average reward."
        )
    actions = np.zeros(n, np.int64)
    onward = usable & (mdp.head == toward[mdp.state])
    actions[mdp.state[onward]] = mdp.pair[onward] % mdp.n_actions
    actions[resting] = idle.argmax(-1)[resting]
    return allowed, actions

"""Policy iteration: Howard's multichain form, which is the ordinary one with a discount, and its soft form."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pgtorch._runtime.autograd import differentiated
from pgtorch._runtime.compiled import Array
from pgtorch.errors import RunError
from pgtorch.model.entropy import entropies
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import Scalar, plain
from pgtorch.objectives.chain import Chain, Comparison
from pgtorch.objectives.protocol import Optimum
from pgtorch.solver.improvement import MAX_ITERATIONS, improve, transitions_of


class Criterion(Protocol):
    @property
    def entropy(self) -> Scalar: ...

    def __call__(self, mdp: TabularMDP, pi: Tensor) -> Tensor: ...

    def chain(self, mdp: TabularMDP, pi: Tensor) -> Chain: ...

    def best_policy(self, mdp: TabularMDP) -> Tensor: ...

    def optimum(self, mdp: TabularMDP) -> Optimum:
        """The best policy and its value, with their derivatives.

        Each Newton step doubles how many are exact. With no entropy they are 0, as a small change keeps the actions.
        """
        with torch.no_grad():
            best = self.best_policy(mdp.snapshot())
        usable = best > 0
        value = self(mdp, best)
        if self.entropy and differentiated(value):
            for _ in range(2):
                advantages = self.chain(mdp, best[None]).compare()[1].advantage[0].cpu()
                best = torch.where(usable, advantages / self.entropy, -torch.inf).softmax(-1)
            value = self(mdp, best)
        return Optimum.of(value, best)


def _compare(chain: Chain, allowed: Array) -> tuple[Comparison | None, Comparison]:
    """Comparisons in which what is not allowed has advantage −∞, as has, by value, what would lower the gain."""
    by_gain, by_value = chain.compare()
    usable = torch.from_numpy(allowed)
    if by_gain is not None:
        by_gain = by_gain._replace(advantage=torch.where(usable, by_gain.advantage, -torch.inf))
        usable = by_gain.advantage >= -by_gain.noise
    return by_gain, by_value._replace(advantage=torch.where(usable, by_value.advantage, -torch.inf))


def iterate(mdp: TabularMDP, criterion: Criterion, allowed: Array, first: Array | None = None) -> Tensor:
    """The best deterministic policy among the `allowed` actions [S, A], starting from the actions `first` [S]."""
    transitions = transitions_of(mdp)
    actions = np.where(allowed, mdp.mean_rewards, -np.inf).argmax(-1) if first is None else first

    def improved(by: Comparison | None, gamma: float) -> bool:
        if by is None:
            return False
        # With ties made exact, a rise elsewhere breaks them however small it is: it may be collected very often.
        advantage = torch.where(by.advantage.abs() > by.noise, by.advantage, 0).numpy().ravel()
        return improve(transitions, advantage, by.values.numpy().ravel(), gamma, actions)

    best = (-np.inf, actions.copy())
    seen = set()
    for _ in range(MAX_ITERATIONS):
        before = actions.copy()
        seen.add(hash(before.tobytes()))
        pi = one_hot(torch.from_numpy(before), mdp.n_actions).double()
        chain = criterion.chain(mdp, pi[None])
        if not any(improved(by, plain(chain.gamma)) for by in _compare(chain, allowed)):
            return pi
        if hash(actions.tobytes()) in seen:  # only rounding can bring a policy back: go round again, and take the best
            if (value := float(criterion(mdp, pi))) == best[0] and np.array_equal(before, best[1]):
                return pi
            best = (value, before) if value > best[0] else best
    raise RunError(f"policy iteration did not settle in {MAX_ITERATIONS:,} steps.")


def iterate_softly(mdp: TabularMDP, criterion: Criterion, allowed: Array, pi: Tensor) -> Tensor:
    """π ← softmax(q / τ), which is Newton's method on the soft Bellman equation."""
    record = pi.new_full((mdp.n_states + 1,), -torch.inf)
    stalled = 0
    usable = torch.from_numpy(allowed).any(-1, True)
    for _ in range(MAX_ITERATIONS):
        chain = criterion.chain(mdp, pi[None])
        by_gain, by_value = _compare(chain, allowed)
        best = by_value.advantage[0].amax(-1, True)
        logits = ((by_value.advantage[0] - best) / chain.entropy).nan_to_num(0.0, neginf=-torch.inf)
        rise = best[:, 0] + chain.entropy * (logits.logsumexp(-1) - entropies(pi))
        following = torch.where(usable, logits.softmax(-1), pi)
        if by_gain is not None and (better := by_gain.advantage[0] > by_gain.noise[0]).any():
            following = torch.where(better.any(-1, True), better / better.sum(-1, True, dtype=pi.dtype), pi)
        elif (rise <= (pi * by_value.noise[0]).sum(-1) + 1e-13 * chain.entropy).all():
            return following
        if chain.gamma < 1:  # values can only rise, so once they stop the rest is rounding
            values = by_value.values[0]
            stalled = 0 if (values - 1e-15 * values.abs() > record).any() else stalled + 1
            record = torch.maximum(record, values)
            if stalled == 10:
                return pi
        pi = following
    raise RunError(f"soft policy iteration did not settle in {MAX_ITERATIONS:,} steps.")

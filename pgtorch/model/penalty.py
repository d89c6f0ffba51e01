"""The penalty β KL(π(·|s) ‖ ref(·|s)) on each step. It is an entropy bonus and a change of reward, since

    −β KL = β H(π(·|s)) + Σ_a π(a|s) β log ref(a|s).

So a metric adds β to its entropy weight, and works on the MDP in which each action also pays β log ref(a|s).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import float64
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.guards import is_not_zero
from pgtorch._runtime.recording import Kernel, guard, refuse_replay
from pgtorch.errors import InputError
from pgtorch.model.arrays import TOLERANCE, as_numbers, plain_array
from pgtorch.model.checks import as_policy, check_mdp
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scalars import Scalar, counts, plain


@dataclass(frozen=True)
class Penalty:
    """β and the reference [S, A], which is uniform over the allowed actions if it is None."""

    weight: Scalar = 0.0
    reference: Array | Tensor | None = None

    @property
    def _is_live(self) -> bool:
        return isinstance(self.weight, Tensor) or isinstance(self.reference, Tensor)

    def table(self, mdp: Any) -> Array:
        """The checked reference. `mdp` may be only the sizes of an environment that has no model."""
        shape = mdp.n_states, mdp.n_actions
        allowed = getattr(mdp, "mask", np.ones(shape))
        table = uniform = allowed / allowed.sum(-1, keepdims=True)
        if self.reference is not None:
            if self.reference.shape != shape:
                raise InputError(f"reference must have shape {list(shape)}, not {list(self.reference.shape)}.")
            table = np.where(_is_terminal(mdp), uniform, plain_array(self.reference))
        if not (fine := (table >= 0).all(-1) & (np.abs(table.sum(-1) - 1) <= TOLERANCE)).all():
            raise InputError(f"reference must hold probabilities that sum to 1, and does not in state {fine.argmin()}.")
        if not (fine := (table * allowed).any(-1)).all():
            raise InputError(f"reference takes no allowed action in state {fine.argmin()}, so the KL is infinite.")
        return np.asarray(table / table.sum(-1, keepdims=True))

    def rewards(self, mdp: Any) -> Array:
        """β log ref(a|s) [S, A]. It is 0 in a terminal state, and for an action that the reference rules out."""
        table = self.table(mdp)
        return np.asarray(plain(self.weight) * np.log(np.where(_is_terminal(mdp) | (table == 0), 1, table)))

    def check(self, mdp: Any, pi: Tensor) -> None:
        """Refuse a policy whose KL is infinite."""
        if counts(self.weight) and self.reference is not None and (ruled_out := self.table(mdp) == 0).any():
            is_infinite = torch.from_numpy(ruled_out & getattr(mdp, "mask", True))
            taken = as_policy(mdp, pi).detach().cpu().double() * is_infinite
            guard(_check_none_taken, lambda: Kernel(is_not_zero), taken)

    def applied(self, mdp: TabularMDP, pi: Tensor | None = None) -> TabularMDP:
        """The MDP with the changed rewards, and without the actions that the reference rules out."""
        if not counts(self.weight):
            return mdp
        check_mdp(mdp)
        if pi is not None:
            self.check(mdp, pi)
        if mdp.live or self._is_live:
            refuse_replay("the model or the KL penalty requires grad")
            return self._changed(mdp)
        given = None if self.reference is None else (self.reference.shape, plain_array(self.reference).tobytes())
        return mdp.recalled("penalised", (self.weight, given, mdp.restarts), lambda: self._changed(mdp))

    def _changed(self, mdp: TabularMDP) -> TabularMDP:
        possible = self.table(mdp) > 0
        if (mdp.mask & ~possible).any():
            mdp = mdp.replace(allowed=mdp.mask & possible)
        if not mdp.live and not self._is_live:
            return mdp.paying(mdp.table.reward + self.rewards(mdp).ravel()[mdp.pair])
        reward = mdp.tensors()[1]
        is_paid = torch.from_numpy(possible & ~_is_terminal(mdp))
        given = self.reference if isinstance(self.reference, Tensor) else torch.from_numpy(self.table(mdp))
        table = float64(given).cpu().where(is_paid, 0)
        extra = self.weight * (table.where(is_paid, 1) / table.sum(-1, True).where(is_paid, 1)).log()
        paid = reward + extra.flatten()[mdp.pair].to(reward.device)
        return mdp.paying(as_numbers("rewards", paid))


def _is_terminal(mdp: Any) -> Array:
    return mdp.terminal_states()[:, None] if isinstance(mdp, TabularMDP) else np.zeros((mdp.n_states, 1), bool)


def _check_none_taken(taken: Tensor) -> None:
    if len(found := taken.nonzero()):
        *_, state, action = found[0].tolist()
        raise InputError(
            f"the reference gives state {state}, action {action} the probability 0 and pi does not, so the KL is "
            "infinite. Make the policy with allowed=reference > 0, or use a reference with no zeros."
        )

"""The MDP whose states are (step, state), in which a timed policy is an ordinary one."""

import numpy as np

from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP

_MAX_OUTCOMES = 50_000_000


def unrolled(mdp: TabularMDP, steps: int) -> TabularMDP:
    """State t·S + s is s at step t. The last step leads back to its own states, so stop after it."""
    if mdp.restarts:
        raise InputError("a timed policy is sampled in episodes, not in the continuing task.")
    return mdp.snapshot().recalled("unrolled", steps, lambda: _build(mdp, steps), most=1)


def _build(mdp: TabularMDP, steps: int) -> TabularMDP:
    if steps * len(mdp.pair) > _MAX_OUTCOMES:
        raise InputError(f"to sample a timed policy, steps × outcomes may be at most {_MAX_OUTCOMES:,}.")
    table = mdp.table
    n = mdp.n_states
    t = np.arange(steps)[:, None]
    following = np.minimum(t + 1, steps - 1) * n + mdp.next_state
    columns = t * n + mdp.state, mdp.pair % mdp.n_actions, table.probability, following, table.reward, mdp.terminated
    initial = np.pad(table.initial, (0, (steps - 1) * n))
    allowed = np.tile(mdp.mask, (steps, 1))
    return TabularMDP.from_outcomes(*map(np.ravel, np.broadcast_arrays(*columns)), initial, allowed)  # type: ignore[call-arg]

"""Environments that keep their model as arrays [S, A, S], as those of seals and ICU-Sepsis do."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from pgtorch.envs.readers.numbered import Numbered, key_of, random_play
from pgtorch.envs.readers.toy_text import Env, NoModel, start_of
from pgtorch.model.arrays import as_array
from pgtorch.model.mdp import TabularMDP


def matrices_of(env: Any) -> tuple[Any, Any, Any] | None:
    """The transitions, rewards and any start distribution."""
    if hasattr(env, "transition_matrix") and hasattr(env, "reward_matrix"):
        return env.transition_matrix, env.reward_matrix, None
    dynamics = getattr(env, "dynamics", None)
    if isinstance(dynamics, dict) and dynamics.keys() >= {"tx_mat", "r_mat", "d_0"}:
        return dynamics["tx_mat"], dynamics["r_mat"], dynamics["d_0"]
    return None


def lift_horizon(env: Any) -> int | None:
    """Such an environment may count its own steps and call the last one a termination. That is a time limit."""
    horizon = getattr(env, "horizon", None) if matrices_of(env) else None
    if horizon is not None:
        env.horizon = None
    return horizon


def read_matrices(env: Env, matrices: tuple[Any, Any, Any], initial: Any) -> tuple[TabularMDP, Numbered]:
    """The arrays do not say which states are terminal, so random play shows that."""
    transitions, rewards, own_start = matrices
    space = env.observation_space
    n = len(transitions)
    if isinstance(space, Discrete):
        shown = space.start + np.arange(n)
    else:
        rows = getattr(env.unwrapped, "observation_matrix", None)
        shown = np.asarray(np.eye(n) if rows is None else rows, space.dtype)
    numbered = Numbered(env).count(map(key_of, shown))
    if len(numbered.numbers) < n:
        raise NoModel("some of its states give the same observation, so a policy cannot tell them apart.")
    if numbered.reset(seed=0)[0] < 0:
        raise NoModel("its observations are not state numbers, one-hot vectors or rows of its `observation_matrix`.")
    terminal = np.zeros(n, bool)
    for observation, terminated in random_play(env, 10_000):
        if terminated:
            if (state := numbered.numbers.get(key_of(observation))) is None:
                raise NoModel("an episode ended on an observation that is none of its states'.")
            terminal[state] = True
    start = own_start if initial is None else initial
    rewards = as_array("its rewards", rewards)
    if rewards.shape[:1] == (n,):
        rewards[terminal] = 0  # no step is taken from there, and `verify` checks what the steps into it pay
    mdp = TabularMDP.from_arrays(transitions, rewards, start_of(numbered, start), terminal, order="state-first")
    mdp.observations = shown
    return mdp, numbered

"""Exact, differentiable quantities for each state of an MDP under a policy.

`pi` holds probabilities [..., S, A]. Results keep its leading dimensions, dtype and device; the arithmetic is
always float64. "Long-run" quantities belong to the continuing task, in which episodes restart as they end.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pgtorch._runtime.autograd import float64, gathered, take
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.mdp import TabularMDP, as_numbers, check_distribution
from pgtorch.objectives.chain import Chain, add_up, checked

#: "initial", "uniform", "stationary", a state's index, or a distribution over states [..., S].
Weights: TypeAlias = Any
_NAMES = ("initial", "uniform", "stationary")


def check_weights(weights: Weights) -> None:
    if isinstance(weights, str) and weights not in _NAMES:
        raise InputError(f"weights must be one of {', '.join(_NAMES)}, a state or a distribution, not {weights!r}.")


def is_stationary(weights: Weights) -> bool:
    return isinstance(weights, str) and weights == "stationary"


def fixed_weights(mdp: TabularMDP, weights: Weights, batch: tuple[int, ...] = ()) -> Array | Tensor:
    """The distribution that `weights` names, [1 or B, S]. It is a tensor only if it carries derivatives."""
    n = mdp.n_states
    if isinstance(weights, str):
        check_weights(weights)
        if weights == "uniform":
            return np.full((1, n), 1 / n)
        return mdp.initial[None] if mdp.live else mdp.table.initial[None]
    if np.ndim(weights) == 0:
        index = weights.item() if isinstance(weights, Tensor | np.ndarray) else weights
        return np.eye(1, n, check_count("a state given as weights", index, 0, n - 1))
    values = as_numbers("weights", weights)
    sizes = zip(values.shape[-2::-1], batch[::-1], strict=False)
    if values.shape[-1] != n or values.ndim > len(batch) + 1 or any(own not in (1, size) for own, size in sizes):
        shapes = f"[{n}] or {[*batch, n]}" if batch else f"[{n}]"
        raise InputError(f"weights must have shape {shapes}, not {list(values.shape)}.")
    shape = (*batch, n) if values.ndim > 1 else (n,)
    if isinstance(values, Tensor):
        values = float64(values)
        check_distribution("weights", gathered(values))
        return (values / values.sum(-1, True)).expand(shape).reshape(-1, n)
    check_distribution("weights", values)
    return np.broadcast_to(values / values.sum(-1, keepdims=True), shape).reshape(-1, n).copy()


def restore_batch(pi: Tensor, result: Tensor) -> Tensor:
    """A result [B, ...] with the batch, dtype and device of `pi`."""
    return result.reshape((*pi.shape[:-2], *result.shape[1:])).to(pi.dtype).to(pi.device)


def _outcome_weights(mdp: TabularMDP, pi: Tensor) -> tuple[Tensor, Tensor]:
    """π(a|s) p(outcome | s, a) [B, O], and the outcomes' rewards."""
    batch = checked(mdp, pi)
    probability, reward, _ = (tensor.to(batch.device) for tensor in mdp.tensors())
    probability = probability / take(add_up(probability, mdp.pair, mdp.n_states * mdp.n_actions), mdp.pair)
    return take((batch / batch.sum(-1, True)).flatten(1), mdp.pair) * probability, reward


def policy_rewards(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """r_π(s) = Σ_a π(a|s) r(s, a)."""
    weights, reward = _outcome_weights(mdp, pi)
    return restore_batch(pi, add_up(weights * reward, mdp.state, mdp.n_states))


def policy_transitions(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S S"]:
    """The dense P_π in v_π = r_π + γ P_π v_π. A row falls short of 1 by the chance of terminating.

    For the P_π in d_πᵀ P_π = d_πᵀ, pass `mdp.continuing()`.
    """
    mdp.check_dense(1)
    n, (weights, _) = mdp.n_states, _outcome_weights(mdp, pi)
    places = mdp.state * (n + 1) + np.where(mdp.terminated, n, mdp.next_state)
    moves, ends = add_up(weights, places, n * (n + 1)).unflatten(-1, (n, n + 1)).split([n, 1], -1)
    return restore_batch(pi, moves + ends * mdp.initial.to(ends.device) if mdp.restarts else moves)


def state_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float) -> Float[Tensor, "*batch S"]:
    """v_π = r_π + γ P_π v_π. With γ = 1 it is the expected total reward, which every state must have."""
    chain = Chain(mdp, checked(mdp, pi), check_number("gamma", gamma, 0, 1))
    return restore_batch(pi, chain.values()[:, :-1])


def action_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float) -> Float[Tensor, "*batch S A"]:
    """q_π(s, a) = r(s, a) + γ E[v_π(next state)]. Nothing is earned after a terminating outcome."""
    chain = Chain(mdp, checked(mdp, pi), check_number("gamma", gamma, 0, 1))
    following = take(chain.values(), chain.graph.head[: len(mdp.pair)])
    return restore_batch(pi, chain.expected(chain.reward + chain.gamma * following))


def discounted_occupancy(
    mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float, weights: Weights = "initial"
) -> Float[Tensor, "*batch S"]:
    """Σ_t γᵗ Pr(S_t = s) with S₀ ~ `weights`, not normalised.

    With stationary weights it is that of the continuing task, d_π / (1 − γ).
    """
    gamma = check_number("gamma", gamma, 0, 1)
    if is_stationary(weights):
        return stationary_distribution(mdp, pi) * effective_horizon(gamma)
    chain = Chain(mdp, checked(mdp, pi), gamma)
    start = torch.as_tensor(fixed_weights(mdp, weights, pi.shape[:-2]), device=chain.pi.device)
    return restore_batch(pi, chain.occupancy(start.expand(len(chain.pi), -1))[:, :-1])


def stationary_distribution(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """d_π, the long-run share of time in each state from the start distribution, so d_πᵀ P_π = d_πᵀ.

    It is defined for periodic chains, transient states and several closed classes too.
    """
    return restore_batch(pi, Chain(mdp, checked(mdp, pi), "long run").distribution()[:, :-1])


def differential_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """The bias h = r_π − g + P_π h, where g is each state's gain, with a stationary mean of 0 in each closed class."""
    return restore_batch(pi, Chain(mdp, checked(mdp, pi), "long run").anchored().bias()[:, :-1])


def effective_horizon(gamma: float) -> float:
    """1 / (1 − γ), the factor between r̄_π and v̄_π with stationary weights."""
    if gamma == 1:
        raise InputError("stationary weights need gamma < 1, as v̄ = r̄ / (1 − gamma). Use the average reward.")
    return 1 / (1 - gamma)

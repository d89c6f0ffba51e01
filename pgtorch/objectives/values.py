"""Exact, differentiable quantities for each state of an MDP under a policy.

`pi` holds probabilities [..., S, A]. Results keep its leading dimensions, dtype and device; the arithmetic is
always float64. "Long-run" quantities belong to the continuing task, in which episodes restart as they end.
"""

from jaxtyping import Float
from torch import Tensor

from pgtorch._fast.quantities import ACTION_VALUES, BIAS, VALUES, quantity
from pgtorch._runtime.autograd import take
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.errors import check_number
from pgtorch.model.checks import as_policy, checked, restore_batch
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.weights import Weights
from pgtorch.objectives.chain import Chain, add_up, normalised
from pgtorch.objectives.long_run import LongRun
from pgtorch.objectives.metrics import AverageReward, AverageValue
from pgtorch.objectives.total import TotalChain


def _outcome_weights(mdp: TabularMDP, pi: Tensor) -> tuple[Tensor, Tensor]:
    """π(a|s) p(outcome | s, a) [B, O], and the outcomes' rewards."""
    batch = checked(mdp, pi)
    probability, reward, _ = (tensor.to(batch.device) for tensor in mdp.tensors())
    batch, probability = normalised(mdp, batch, probability)
    return take(batch.flatten(1), mdp.pair) * probability, reward


def chain_of(mdp: TabularMDP, pi: Tensor, gamma: float) -> Chain:
    return (TotalChain if gamma == 1 else Chain)(mdp, checked(mdp, pi), gamma)


@not_compiled
def policy_rewards(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """r_π(s) = Σ_a π(a|s) r(s, a)."""
    pi = as_policy(mdp, pi)
    weights, reward = _outcome_weights(mdp, pi)
    return restore_batch(pi, add_up(weights * reward, mdp.state, mdp.n_states))


@not_compiled
def policy_transitions(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S S"]:
    """The dense P_π in v_π = r_π + γ P_π v_π. A row falls short of 1 by the chance of terminating.

    For the P_π in d_πᵀ P_π = d_πᵀ, pass `mdp.continuing()`.
    """
    pi = as_policy(mdp, pi)
    n = mdp.n_states
    mdp.check_dense(1)
    links = add_up(_outcome_weights(mdp, pi)[0], mdp.state * (n + 1) + mdp.head, n * (n + 1))
    moves, ends = links.unflatten(-1, (n, n + 1)).split([n, 1], -1)
    return restore_batch(pi, moves + ends * mdp.initial.to(ends.device) if mdp.restarts else moves)


@not_compiled
def state_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float) -> Float[Tensor, "*batch S"]:
    """v_π = r_π + γ P_π v_π. With γ = 1 it is the expected total reward, which every state must have."""
    pi = as_policy(mdp, pi)
    gamma = check_number("gamma", gamma, 0, 1)
    return quantity(mdp, pi, VALUES, gamma, lambda pi: restore_batch(pi, chain_of(mdp, pi, gamma).values()[:, :-1]))


@not_compiled
def action_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float) -> Float[Tensor, "*batch S A"]:
    """q_π(s, a) = r(s, a) + γ E[v_π(next state)]. Nothing is earned after a terminating outcome.

    It is −∞ for an action that is not allowed.
    """
    pi = as_policy(mdp, pi)
    gamma = check_number("gamma", gamma, 0, 1)
    return quantity(
        mdp, pi, ACTION_VALUES, gamma, lambda pi: restore_batch(pi, chain_of(mdp, pi, gamma).action_values())
    )


def discounted_occupancy(
    mdp: TabularMDP, pi: Float[Tensor, "*batch S A"], gamma: float, weights: Weights = "initial"
) -> Float[Tensor, "*batch S"]:
    """Σ_t γᵗ Pr(S_t = s) with S₀ ~ `weights`, not normalised.

    With stationary weights it is that of the continuing task, d_π / (1 − γ).
    """
    return AverageValue(gamma, weights).occupancy(mdp, pi)


def stationary_distribution(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """d_π, the long-run share of time in each state from the start distribution, so d_πᵀ P_π = d_πᵀ.

    It is defined for periodic chains, transient states and several closed classes too.
    """
    return AverageReward().occupancy(mdp, pi)


@not_compiled
def differential_values(mdp: TabularMDP, pi: Float[Tensor, "*batch S A"]) -> Float[Tensor, "*batch S"]:
    """The bias h = r_π − g + P_π h, where g is each state's gain, with a stationary mean of 0 in each closed class."""
    pi = as_policy(mdp, pi)
    return quantity(
        mdp, pi, BIAS, None, lambda pi: restore_batch(pi, LongRun().chain(mdp, checked(mdp, pi)).bias()[:, :-1])
    )

"""The mean and variance of REINFORCE, with no sampling.

One trajectory gives ĝ = Σ_t ωᵗ ψ_t (G_t − b(S_t)), where G_t = Σ_k λᵏ R_{t+k+1} and, for tabular logits,
ψ_t = e(A_t) − π(·|S_t) in the row of S_t. The estimators differ in ω and λ: see `Trace`.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.bias import through_softmax
from pgtorch.checks import as_policy, one_policy
from pgtorch.entropy import log_policy
from pgtorch.errors import InputError
from pgtorch.estimators.reinforce import TRACE_DECAY
from pgtorch.estimators.trace import Trace, broadcast
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageValue
from pgtorch.objectives.protocol import Objective, advantages
from pgtorch.values import chain_of, discounted_occupancy, policy_transitions, stationary_distribution
from pgtorch.weights import fixed_weights

MAX_STATES = 1000


class Moments:
    """`mean` [S, A] of one trajectory's estimate, by tabular logits, and its `total_variance`."""

    def __init__(self, mean: Tensor, variance: Callable[[], float]) -> None:
        self.mean, self._variance = mean, variance

    @cached_property
    def total_variance(self) -> Tensor:
        """E‖ĝ − Eĝ‖². Asking for it raises where there is no closed form."""
        return self.mean.new_tensor(self._variance())


def check_size(mdp: TabularMDP) -> None:
    if mdp.n_states > MAX_STATES:
        raise InputError(f"exact moments take up to {MAX_STATES:,} states, and this MDP has {mdp.n_states:,}.")


@torch.no_grad()
def reinforce_moments(
    mdp: TabularMDP,
    pi: Tensor,
    metric: Objective,
    *,
    horizon: float | None = None,
    baseline: Any = None,
    trace_decay: float = TRACE_DECAY,
    center: float = 0.0,
    discount_steps: bool = True,
) -> Moments:
    """The exact moments of `reinforce` with the same options, for one policy on up to 1,000 states.

    `horizon` may be `math.inf`: in the long run that gives the limit of the mean. The variance needs it, and
    fixed weights, and no entropy bonus.
    """
    check_size(mdp)
    mdp = mdp.snapshot()
    endless, given, pi = horizon == math.inf, as_policy(mdp, pi), one_policy(mdp, pi)
    trace = Trace.of(metric, None if endless else horizon, trace_decay, discount_steps)  # type: ignore[arg-type]
    if trace.returns.timed or trace.returns.final_values is not None or (endless and trace.returns.time_limit):
        raise InputError("exact moments within a time limit need a stationary policy, and no final values.")
    baseline = broadcast("baseline", 0.0 if baseline is None else baseline, (mdp.n_states,))
    center = float(broadcast("center", center, ())) if trace.returns.long_run else 0.0
    start = torch.as_tensor(fixed_weights(mdp, trace.returns.weights))[0].detach().cpu()
    mdp = trace.returns.task(mdp)
    if endless:
        visits, q = _endless(mdp, pi, metric, trace, start, discount_steps)
        worth = visits[:, None] * q
    else:
        visits, worth = _cut(mdp, pi, trace, start, trace.returns.entropy, center)
    worth = worth - trace.returns.entropy * visits[:, None] * log_policy(pi)
    mean = through_softmax(pi, worth)

    def variance() -> float:
        if trace.returns.long_run or not endless or trace.returns.entropy:
            raise InputError(
                "the variance has a closed form here only for the average value with fixed weights, "
                "horizon=math.inf and no entropy bonus. Otherwise sample it, as `pgtorch audit` does."
            )
        return max(_second_moment(mdp, pi, trace, start, baseline) - float(mean.square().sum()), 0.0)

    return Moments(mean.to(given), variance)


def _lifetime_visits(mdp: TabularMDP, pi: Tensor, start: Tensor, what: str) -> Tensor:
    try:
        return discounted_occupancy(mdp, pi, 1.0, start)
    except InputError:
        raise InputError(f"{what} with horizon=math.inf needs a policy that terminates, or it diverges.") from None


def _endless(
    mdp: TabularMDP, pi: Tensor, metric: Objective, trace: Trace, start: Tensor, discount_steps: bool
) -> tuple[Tensor, Tensor]:
    """Σ_t ωᵗ Pr(S_t = s), and the advantages under λ."""
    if trace.returns.long_run:
        if trace.decay == 1:
            raise InputError("trace_decay=1 has no limit at horizon=math.inf: its returns never end.")
        visits = trace.returns.scale * stationary_distribution(mdp, pi)
    elif not discount_steps:
        visits = _lifetime_visits(mdp, pi, start, "the mean without γᵗ")
    elif trace.fade == 1:
        metric(mdp, pi)  # raises unless the total reward is defined; then endless visits have no advantage
        visits = chain_of(mdp, pi, 1.0).system.visits(torch.cat([start, start.new_zeros(1)])[None]).plain()[0, :-1]
    else:
        visits = discounted_occupancy(mdp, pi, trace.fade, start)
    return visits, advantages(mdp, pi, AverageValue(trace.decay, entropy=trace.returns.entropy))


def _cut(
    mdp: TabularMDP, pi: Tensor, trace: Trace, start: Tensor, entropy: float, center: float
) -> tuple[Tensor, Tensor]:
    """N(s) = Σ_{t<H} ωᵗ Pr(S_t = s), and the expected returns after each pair, summed with those weights.

    Those need M(s, x) = Σ_{t+k<H−1} ωᵗ Pr(S_t = s) ((λP)ᵏ r)(x), since a later step has less time left. With
    F = ωPᵀ and B = λPᵀ, the sum T_n = Σ_{t+k<n} Fᵗ d₀ rᵀ Bᵏ doubles: T_2n = Fⁿ T_n + T_n Bⁿ + (Σ_{t<n} Fᵗ d₀)
    (Σ_{k<n} rᵀ Bᵏ). So a horizon costs its logarithm.
    """
    n = mdp.n_states
    reward = torch.from_numpy(mdp.mean_rewards)
    bonus = -entropy * (pi * log_policy(pi)).sum(-1)
    paid, moves = (pi * reward).sum(-1) + bonus - center, policy_transitions(mdp, pi).T
    power, steps = torch.eye(n, dtype=pi.dtype), 0  # (Pᵀ)^steps
    visits, values, both = torch.zeros_like(start), torch.zeros_like(start), torch.zeros_like(moves)
    for bit in f"{trace.horizon - 1:b}":
        forward, backward = trace.fade**steps * power, trace.decay**steps * power
        both = forward @ both + both @ backward + visits[:, None] * values
        visits, values, power, steps = (visits + forward @ visits, values + values @ backward, power @ power, 2 * steps)
        if bit == "1":
            visits, values = start + trace.fade * moves @ visits, paid + trace.decay * values @ moves
            both, power, steps = (start[:, None] * values + trace.fade * moves @ both, moves @ power, steps + 1)
    visits = start + trace.fade * moves @ visits
    later = _after_termination(mdp, both.numpy())[mdp.state, mdp.head]
    future = torch.from_numpy(mdp.expected(later))
    return trace.weight * visits, trace.weight * (visits[:, None] * reward + trace.decay * future)


def _after_termination(mdp: TabularMDP, by_state: Array) -> Array:
    """Extend the last axis with what follows a terminating outcome: nothing, or a restart."""
    return np.concatenate([by_state, mdp.restarts * (by_state @ mdp.table.initial)[..., None]], -1)


def _of_others(rows: Array) -> Array:
    """For each entry, the sum of the others in its row, with nothing subtracted."""
    padded = np.pad(rows, ((0, 0), (1, 1)))
    return np.asarray(padded.cumsum(-1)[:, :-2] + padded[:, ::-1].cumsum(-1)[:, ::-1][:, 2:])


def _second_moment(mdp: TabularMDP, pi: Tensor, trace: Trace, start: Tensor, b: Array) -> float:
    """E‖ĝ‖². Only steps t ≤ u in the same state s meet, since each ψ lies in its state's row.

    Split G_t into the rewards before u and λ^{u−t} G_u. Given S_u = s, the step u contributes the vectors
    α = E[ψ (G − b)] and β = E[ψ (G − b) G]. The ways back to s are summed by K_x = Σ_n (xP)ⁿ.

    G_t − b is unchanged if each reward becomes its TD error and b becomes b − v_π. Then no large numbers cancel.
    """
    omega, gamma, n, table, head = trace.fade, trace.decay, mdp.n_states, mdp.table, mdp.head
    if omega == 1:
        _lifetime_visits(mdp, pi, start, "the variance with undiscounted steps")
    chain, policy, s = chain_of(mdp, pi, gamma), pi.numpy(), mdp.state
    rho, b = (
        table.reward + chain.steps(rewards := chain.rewards())[0].numpy(),
        b - chain.system.values(rewards)[0, :n].numpy(),
    )

    @cache
    def inverse(discount: float) -> Array:
        """K, [S + 1, S]. The last row is for what follows a terminating outcome."""
        system = chain_of(mdp, pi, discount).system
        return np.hstack([system.values(unit[None]).numpy().T for unit in torch.eye(n + 1, dtype=pi.dtype)[:n]])

    def expected(by_outcome: Array) -> Array:
        return mdp.expected(by_outcome)

    def scored(by_pair: Array) -> Array:
        """E[ψ · by_pair], dotted with the ψ of each outcome's action."""
        vector = through_softmax(pi, torch.from_numpy(by_pair)).numpy()
        dotted = vector - (policy * vector).sum(-1, keepdims=True)
        return np.asarray(dotted.ravel()[mdp.pair])

    square = inverse(gamma**2) @ (policy * expected(rho**2)).sum(-1)
    q, q_square = expected(rho), expected(rho**2 + gamma**2 * square[head])
    norms = _of_others(policy) ** 2 + _of_others(policy**2)  # ‖ψ‖², with no 1 − π to cancel
    same_step = norms * (q_square - 2 * b[:, None] * q + b[:, None] ** 2)

    paying = np.zeros((n, n + 1))
    np.add.at(paying, (s, head), policy.ravel()[mdp.pair] * table.probability * rho)
    back, back_discounted = omega * inverse(omega), omega * gamma * inverse(omega * gamma)
    paid_between = back_discounted @ paying @ back
    alpha, beta = scored(q - b[:, None]), scored(q_square - b[:, None] * q)
    later_step = expected(
        ((rho - b[s]) * back[head, s] + paid_between[head, s]) * alpha + back_discounted[head, s] * beta
    )
    return float(start.numpy() @ inverse(omega**2)[:n] @ (policy * (same_step + 2 * later_step)).sum(-1))

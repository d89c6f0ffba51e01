"""`optimum`: the best value of a metric, with or without limits on costs."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import differentiated, first_order_only, underivable
from pgtorch._runtime.dynamo import not_compiled
from pgtorch.errors import InputError
from pgtorch.model.arrays import as_numbers, plain_array
from pgtorch.model.checks import check_mdp
from pgtorch.model.lists import Models, OneOrMany
from pgtorch.objectives.constrained import Search
from pgtorch.objectives.metrics import FiniteHorizon
from pgtorch.objectives.protocol import Objective, Optimum, knows, returns_of, unconstrained_optimum

_ONLY_THE_VALUE = "with limits on costs, only the first derivative of the optimum's value is known."


@not_compiled
def optimum(mdp: OneOrMany, metric: Objective, *, costs: Any = None, limits: Any = None) -> Optimum:
    """The best value of an objective over all policies, and a policy that has it.

    With γ = 1 it searches the policies whose total reward is defined, and raises if there is none or if that reward
    has no upper bound.

    Args:
        mdp: The environment's model, from `make_mdp`. For a list of B models, each result is a tensor [B, ...].
        metric: The objective.
        costs: K tables of costs, [K, S, A] or [K, S, A, S].
        limits: The most that the same objective may come to with each cost in place of the reward, [K].

    Returns:
        An object with `.value` and `.policy` [S, A]. With no costs, that policy is best from every state. With costs
        it is best from the objective's first states, and `.multipliers` [K] says what one more unit of each limit is
        worth.

        The value is a float, or a tensor if the model or a number in the objective requires grad. It and the policy
        then have first and second derivatives. With costs, only the value has a derivative, and only a first one.

    Example:
        >>> best = pg.optimum(pg.make_mdp("pgtorch/Kakade-v0"), pg.AverageReward())
        >>> round(best.value, 6), best.policy.argmax(-1).tolist()
        (2.0, [1, 0])
    """
    if isinstance(mdp, list | tuple):
        each = Models.of(mdp).map(lambda member: vars(optimum(member, metric, costs=costs, limits=limits)).values())
        return Optimum(*map(_by_member, zip(*each, strict=True)))
    if costs is None and limits is None:
        return unconstrained_optimum(mdp, metric)
    check_mdp(mdp)
    if not knows(metric, "optimum") or returns_of(metric).entropy:
        raise InputError("limits on costs need a built-in metric with no entropy bonus or KL penalty.")
    returns_of(metric).check_no_ties()
    of_costs = metric
    if isinstance(metric, FiniteHorizon):  # the best policy is timed, and final values are no costs
        metric, of_costs = replace(metric, timed=True), replace(metric, timed=True, final_values=None)
    if costs is None or limits is None:
        raise InputError("costs and limits go together: give both.")
    costs, limits = _stacked("costs", costs), _stacked("limits", limits)
    n = mdp.n_states
    shape = (mdp.n_states, mdp.n_actions)
    if limits.ndim != 1 or costs.shape not in ((len(limits), *shape), (len(limits), *shape, n)):
        found = f"{list(costs.shape)} and {list(limits.shape)}"
        raise InputError(f"costs must have shape [K, {n}, {shape[1]}] or [K, S, A, S], and limits [K], not {found}.")
    if not np.isfinite(plain_array(limits)).all() or not np.isfinite(plain_array(costs)[:, mdp.mask]).all():
        raise InputError("costs and limits must be finite.")
    worlds = [mdp.replace(rewards=cost) for cost in costs]
    with torch.no_grad():
        search = Search(mdp.snapshot(), metric, [world.mean_rewards for world in worlds])
        policy, multipliers = search.solve(plain_array(limits))
    value = metric(mdp, policy)
    spent = [of_costs(world, policy) - limit for world, limit in zip(worlds, limits, strict=True)]
    lagrangian = value - sum(price * excess for price, excess in zip(multipliers, spent, strict=True))
    if not differentiated(lagrangian):
        return Optimum(float(value), policy, multipliers)
    value = first_order_only(value.detach() + (lagrangian - lagrangian.detach()), _ONLY_THE_VALUE)
    return Optimum(value, *(underivable(part, lagrangian, _ONLY_THE_VALUE) for part in (policy, multipliers)))


def _by_member(parts: tuple[Any, ...]) -> Any:
    return None if parts[0] is None else torch.stack([torch.as_tensor(part, dtype=torch.float64) for part in parts])


def _stacked(name: str, values: Any) -> Any:
    """A list of tensors keeps their derivatives."""
    if isinstance(values, list | tuple) and any(isinstance(part, Tensor) and part.requires_grad for part in values):
        values = torch.stack([torch.as_tensor(part, dtype=torch.float64) for part in values])
    return as_numbers(name, values)

"""A metric's value and gradient, its advantages and its occupancy, each as one primitive of a replay."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._fast.members import by_member, declines
from pgtorch._fast.passes import passes_in_replay, passes_of
from pgtorch._fast.tape import tape_of
from pgtorch._fast.taped import one_tape_kernel, taped_kernel
from pgtorch._fast.theorem import all_terms, new_space, problem_of
from pgtorch._runtime.autograd import transformed, with_gradient
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.recording import CannotReplay, Kernel, is_recording, primitive, refuse_replay, unrecorded
from pgtorch.errors import InputError
from pgtorch.model.arrays import as_array
from pgtorch.model.checks import as_policy, in_form_of
from pgtorch.model.entropy import entropy_advantages, entropy_bonus, entropy_slope
from pgtorch.model.lists import Models, OneOrMany, Rows, in_rows
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.weights import fixed_weights
from pgtorch.objectives.protocol import Returns
from pgtorch.solver import WELL_CONDITIONED
from pgtorch.solver.ordering import analyse
from pgtorch.solver.routes import Method

GRADIENT, ADVANTAGES, OCCUPANCY = range(3)
_IS_LIVE = "the model, or a tensor in the objective, requires grad"
_FIRST_ONLY = "a replay has only the first derivative of a metric. Pass compile=False."


def replayed(wanted: int) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """For the method of a metric that gives what is `wanted`. It then takes a list of MDPs, and can be recorded."""

    def decorate(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(method)
        def call(metric: Any, mdp: OneOrMany, pi: Tensor) -> Tensor:
            if isinstance(mdp, list | tuple):
                return _for_list(functools.partial(method, metric), wanted, Models.of(mdp), pi, metric.returns())
            if not is_recording():
                return method(metric, mdp, pi)
            return _for_one(functools.partial(method, metric, mdp), wanted, mdp, as_policy(mdp, pi), metric.returns())

        return call

    return decorate


def _for_one(method: Callable[[Tensor], Tensor], wanted: int, mdp: TabularMDP, pi: Tensor, returns: Returns) -> Tensor:
    if wanted == OCCUPANCY and pi.requires_grad and torch.is_grad_enabled() and not returns.time_limit:
        return method(pi)  # `quantity` has its derivative
    batch = returns.batch(pi)
    mdp = returns.penalty.applied(mdp, pi)
    weights = fixed_weights(mdp, returns.weights, batch)
    if returns.asking(mdp):
        refuse_replay(_IS_LIVE)
    return _record(method, functools.partial(_kernel, mdp, returns, np.asarray(weights)), wanted, mdp, pi, returns)


def _for_list(method: Callable[..., Tensor], wanted: int, models: Models, pi: Tensor, returns: Returns) -> Tensor:
    if np.ndim(returns.weights) > 1:
        raise InputError("the MDPs of a list share their weights, [S]. Give each its own by `replace(initial=...)`.")
    pi, in_turn = models.policies(pi, returns.timed), functools.partial(models.each, method, timed=returns.timed)
    if not is_recording():
        return in_turn(pi)
    if models.live or returns.asking(None):
        refuse_replay(_IS_LIVE)
    tasks = Models.of(map(returns.penalty.applied, models))
    rows = tasks.rows(pi.shape[-3] if returns.timed else 1) if returns.entropy else None
    weights = np.array([fixed_weights(mdp, returns.weights) for mdp in tasks])
    shared = None
    if returns.gamma <= WELL_CONDITIONED and not returns.time_limit and not any(mdp.restarts for mdp in tasks):
        with unrecorded():
            shared = one_tape_kernel(tasks, returns.gamma, weights[:, 0], wanted == GRADIENT)
    kernel = shared or functools.partial(_list_kernel, tasks, returns, weights)
    return _record(in_turn, kernel, wanted, rows, pi, returns)


def _record(
    method: Callable[[Tensor], Tensor], kernel: Kernel | Callable[[bool, torch.Size], Kernel], wanted: int,
    earner: TabularMDP | Rows | None, pi: Tensor, returns: Returns,
) -> Tensor:  # fmt: skip
    """method(pi) as one primitive. Any entropy bonus is earned in the states of the `earner`.

    A `kernel` that is already made serves the recording too, which spares an analysis of each MDP in a list.
    """

    def of_entropy(term: Callable[..., Tensor], pi: Tensor) -> Tensor:
        return term(earner, returns.entropy, in_rows(earner, pi))

    if transformed(pi) or (wanted != GRADIENT and pi.requires_grad and torch.is_grad_enabled()):
        refuse_replay("a replay has only the gradient of a metric, by `backward` or `torch.autograd.grad`")
    if returns.final_values is not None:
        as_array("final_values", returns.final_values)  # so that the recording sees what the kernel will copy
    policies = pi.detach().double().reshape(-1, pi.shape[-3] if returns.timed else 1, *pi.shape[-2:])
    bonus = policies.new_zeros(len(policies), 1, 0)
    if returns.entropy:
        bonus = of_entropy(entropy_bonus, policies).reshape(policies.shape[:3])

    def in_pytorch(policies: Tensor, bonus: Tensor) -> tuple[Tensor, ...]:
        """The gradient of `method` includes the bonus's, so it gives no visits to weigh that by."""
        value, table, visits = (policies.new_zeros(policies.shape[:axes]) for axes in (1, 4, 3))
        if isinstance(kernel, Kernel) and not declines(kernel, policies, bonus, value, table, visits):
            return value, table, visits
        with torch.set_grad_enabled(wanted == GRADIENT):
            given = policies.reshape(pi.shape).to(pi.dtype).detach().requires_grad_(wanted == GRADIENT)
            result = method(given)
            if wanted == ADVANTAGES and returns.entropy:  # as the kernels leave it out
                result = result - of_entropy(entropy_advantages, given).reshape(pi.shape)
            if wanted == GRADIENT:
                table.copy_(torch.autograd.grad(result.sum(), given)[0].reshape(table.shape))
        filled = (value, table, visits)[wanted]
        filled.copy_(result.detach().reshape(filled.shape))
        return value, table, visits

    def made() -> Kernel:
        return kernel if isinstance(kernel, Kernel) else kernel(wanted == GRADIENT, policies.shape)

    value, table, visits = primitive(in_pytorch, made, policies, bonus)
    if wanted == ADVANTAGES:
        table = in_form_of(pi, table.view(pi.shape))
        return table + of_entropy(entropy_advantages, pi).reshape(pi.shape) if returns.entropy else table
    if wanted == OCCUPANCY:
        return in_form_of(pi, visits.view(pi.shape[:-1]))
    if returns.entropy:
        table = table.addcmul(visits[..., None], of_entropy(entropy_slope, policies).reshape(policies.shape))
    return with_gradient(pi, value.view(pi.shape[: -2 - returns.timed]), table.view(pi.shape), _FIRST_ONLY)


def _list_kernel(models: Models, returns: Returns, weights: Array, is_gradient: bool, shape: torch.Size) -> Kernel:
    one = torch.Size([1, *shape[1:]])
    kernels = [_kernel(mdp, returns, own, is_gradient, one) for mdp, own in zip(models, weights, strict=True)]
    return by_member(kernels, one, bool(returns.entropy))


def _kernel(mdp: TabularMDP, returns: Returns, weights: Array, is_gradient: bool, shape: torch.Size) -> Kernel:
    gamma = returns.gamma
    task = returns.task(mdp)
    route = returns.route(mdp)
    if not route.by_kernel:
        raise CannotReplay(route.reason)
    if route.method is Method.BACKWARD_INDUCTION:
        final = (
            np.zeros(mdp.n_states) if returns.final_values is None else as_array("final_values", returns.final_values)
        )
        steps = returns.time_limit or 1
        passes = passes_of(mdp, gamma, steps, shape[1], final)
        return Kernel(passes_in_replay, (passes, weights, is_gradient), 2 * shape[0] * steps * len(mdp.pair))
    if route.method is not Method.ELIMINATION or mdp.derived(analyse).is_tiled:
        raise CannotReplay("the MDP is so large that its solve takes nearly all the time")
    if gamma <= WELL_CONDITIONED and not task.restarts and (tape := mdp.derived(tape_of)):
        return taped_kernel(mdp, tape, gamma, weights, is_gradient, shape[0])
    problem = problem_of(task, gamma, returns.long_run)
    if len(problem.roots) > 1 and not is_gradient:
        raise CannotReplay("the chain has several closed classes")
    constants = problem, weights, mdp.mask.astype(float), returns.scale, is_gradient, new_space(mdp, gamma)
    return Kernel(all_terms, constants, shape[0] * mdp.derived(analyse).work)

"""The parts of one run, and one update of them in PyTorch."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pgtorch._runtime.guards import is_not_finite
from pgtorch._runtime.recording import Kernel, guard, is_recording, unrecorded
from pgtorch._runtime.watch import is_built_in
from pgtorch.agents.record import Record, Update
from pgtorch.errors import InputError, RunError
from pgtorch.estimators.protocol import Estimator, estimate, exact
from pgtorch.model.policies import joined, trainable
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.setup import Generators


@dataclass
class Learner:
    """The parts of one run. With them it is the same run alone or among other seeds."""

    policy: nn.Module
    metric: Objective
    estimator: Estimator
    update: Update
    generator: Generators
    env_steps: int = 0  # sampled so far

    def parameters(self) -> list[Tensor]:
        """The policy's, and any more that an optimiser holds."""
        return list(
            {id(parameter): parameter for parameter in (*trainable(self.policy), *held_by(self.update))}.values()
        )


def held_by(update: Update | None) -> list[Tensor]:
    groups = update.param_groups if isinstance(update, torch.optim.Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def measure(mdp: Any, learner: Learner, number: Any) -> Record:
    """Estimate the metric at update `number`, and leave its gradient in the parameters' `.grad`."""
    for parameter in (parameters := learner.parameters()):
        parameter.grad = None
    with torch.enable_grad():
        pi = learner.policy()
        check_finite(pi, "policy", number)
        found = estimate(learner.estimator, mdp, pi, learner.metric, learner.generator)
        is_sampled = learner.estimator is not exact and is_built_in(learner.estimator)  # it has no other derivative
        found.objective.sum().backward(inputs=[p for p in parameters if p.requires_grad] if is_sampled else None)
    gradient = joined([torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(learner.policy)])
    source = "objective" if learner.estimator is exact else "estimator or its objective"
    check_finite(gradient, "gradient", number, source, always=False)
    return Record(number, pi.detach().clone(), gradient, found, learner.metric, mdp, learner.estimator is exact)


def step(learner: Learner, record: Record, is_first: bool) -> None:
    """Take one step uphill, whether or not an optimiser was made with `maximize=True`."""
    policy, update = learner.policy, learner.update
    if isinstance(update, torch.optim.Optimizer):
        descending = [p for group in update.param_groups if not group.get("maximize", False) for p in group["params"]]
        uphill = [(parameter, parameter.grad) for parameter in descending if parameter.grad is not None]
        for parameter, gradient in uphill:
            parameter.grad = -gradient
        update.step()
        for parameter, gradient in uphill:
            parameter.grad = gradient
        return
    with torch.no_grad():
        with unrecorded():
            before = joined(trainable(policy)) if is_first else None
        result = update(policy, record)
        if before is not None and isinstance(result, Tensor) and result.shape == before.shape:
            with unrecorded():
                if before.equal(joined(trainable(policy))) and not before.equal(result):
                    raise InputError("the update changed nothing. It must work in place: its result is ignored.")


def check_finite(tensor: Tensor, name: str, number: Any, source: str = "policy's module", always: bool = True) -> None:
    """Before any step, only its `source` can be at fault.

    Unless `always`, a replay checks only what it has worked out for other reasons.
    """
    if not isinstance(tensor, Tensor):
        raise InputError(f"the {name} must give a tensor, not {type(tensor).__name__}.")
    if is_recording():
        check = partial(check_finite, name=name, number=number, source=source)
        guard(check, lambda: Kernel(is_not_finite), tensor, always=always)
    elif not math.isfinite(tensor.detach().sum().item()):
        if int(number) == 0:
            raise RunError(f"the {name} at update 0 is not finite, before any step. The cause is in the {source}.")
        raise RunError(f"training diverged: the {name} at update {int(number)} is not finite. Lower the learning rate.")

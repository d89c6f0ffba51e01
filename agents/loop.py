"""The training loop. `ascend`, `train` and `sweep` all run `learn`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pgtorch.agents.adam import Adam
from pgtorch.agents.compiled.driver import Compiled
from pgtorch.agents.compiled.rules import NONE
from pgtorch.agents.learner import Learner, check_finite
from pgtorch.agents.record import Record, Update
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.protocol import Estimator, estimate, exact
from pgtorch.objectives.protocol import Objective, check_objective, knows, returns_of
from pgtorch.policies import MLPPolicy, SoftmaxPolicy, joined, trainable
from pgtorch.sampling.trajectories import Generators


def learn(
    mdp: Any, learners: Sequence[Learner], first: int, stop: int, wanted: Callable[[int], int] = int
) -> Iterator[list[Record]]:
    """Make the updates from `first` to `stop`, and yield the learners' records after some of them.

    wanted(n) is the next update from n on whose records must be yielded. The last always are.
    """
    compiled, number = Compiled(mdp, learners), first
    while number < stop:
        for learner in learners:
            for parameter in _held(learner.update):
                parameter.grad = None
        if compiled.is_ready():  # the same as below, in a kernel, and if it can for many updates at once
            records, stepped = compiled.run(number, min(wanted(number), stop - 1)), compiled.rule != NONE
        else:
            records, stepped = [measure(mdp, learner, number) for learner in learners], False
        for learner, record in zip(learners, records, strict=True):
            if not stepped:
                step(learner, record)
            learner.env_steps += record.env_steps
        number = records[0].update + 1
        yield records


def measure(mdp: Any, learner: Learner, number: int) -> Record:
    """Estimate the metric, and leave its gradient in the parameters' `.grad`."""
    parameters = trainable(learner.policy)
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        pi = learner.policy()
        check_finite(pi, "policy", number)
        found = estimate(learner.estimator, mdp, pi, learner.metric, learner.generator)
        found.objective.sum().backward()
    gradient = joined([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
    check_finite(gradient, "gradient", number)
    return Record(number, pi.detach().clone(), gradient, found, learner.metric, mdp, learner.estimator is exact)


def step(learner: Learner, record: Record) -> None:
    """Take one step uphill, whether or not an optimiser was made with `maximize=True`."""
    policy, update = learner.policy, learner.update
    if isinstance(update, torch.optim.Optimizer):
        for group in update.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not group.get("maximize", False):
                    parameter.grad.neg_()
        update.step()
        return
    with torch.set_grad_enabled(False):
        before = joined(trainable(policy)) if record.update == 0 else None
        result = update(policy, record)
        is_dropped = isinstance(result, Tensor) and before is not None and result.shape == before.shape
        if is_dropped and before.equal(joined(trainable(policy))) and not before.equal(result):  # type: ignore[union-attr,arg-type]
            raise InputError("the update changed nothing. It must work in place: its result is ignored.")


def _held(update: Update | None) -> list[Tensor]:
    """The parameters of an optimiser, which may be more than the policy's."""
    groups = update.param_groups if isinstance(update, torch.optim.Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def ascend(
    mdp: Any,
    policy: nn.Module,
    metric: Objective,
    *,
    updates: int,
    estimator: Estimator = exact,
    update: Update | None = None,
    generator: Generators = None,
    every: int = 1,
) -> Iterator[Record]:
    """Maximise `metric` by changing `policy`, and yield a record after each update. Nothing runs until you iterate.

    `metric` is any differentiable function of (mdp, pi). `estimator` defaults to the exact gradient, and `update`
    to Adam. `mdp` is only handed on, so it may be None for an estimator that needs no model. With `every`, it yields
    only the records whose `update` is a multiple of that, and the last: the run is the same, and can be far faster.
    """
    check_parts(policy, metric, estimator, update)
    if update is None:
        update = Adam(trainable(policy), **adam_defaults(type(policy), metric, estimator is exact))
    updates, every = check_count("updates", updates, 0), check_count("every", every)
    records = learn(mdp, [Learner(policy, metric, estimator, update, generator)], 0, updates, lambda n: n + -n % every)
    return (record for (record,) in records if record.update % every == 0 or record.update == updates - 1)


def check_parts(policy: nn.Module, metric: Objective, estimator: Estimator, update: Update | None = None) -> None:
    check_objective(metric)
    if not isinstance(policy, nn.Module) or not trainable(policy):
        raise InputError("policy must be a torch module with parameters to train, such as SoftmaxPolicy.")
    for name, part in (("estimator", estimator), ("update", update)):
        if isinstance(part, type):
            raise InputError(f"{name} is the class {part.__name__}. Pass an instance: {part.__name__}(...).")
    if isinstance(update, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f"{type(update).__name__} cannot step from one dense gradient. Choose another optimiser.")
    if _held(update) and set(trainable(policy)).isdisjoint(_held(update)):
        raise InputError("the optimiser holds none of this policy's parameters. Make it from policy.parameters().")


def adam_defaults(policy: type[nn.Module], metric: Objective, is_exact: bool) -> dict[str, Any]:
    """Adam's settings, where they differ from PyTorch's.

    On the way to a deterministic optimum, exact gradients shrink faster than PyTorch's Adam forgets the old
    ones, and it stalls. A short memory and a tiny ε keep its steps whole.
    """
    if issubclass(policy, MLPPolicy):
        return {"lr": 0.003}  # each logit sums the steps of many weights, and would saturate before it has learned
    if not is_exact or policy.forward is not SoftmaxPolicy.forward:
        return {"lr": 0.05}
    if knows(metric, "returns") and not returns_of(metric).entropy:
        return {"lr": 0.1, "betas": (0.9, 0.9), "eps": 1e-30}
    return {"lr": 0.1}

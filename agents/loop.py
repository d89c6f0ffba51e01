"""The training loop, and the two protocols that plug into it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pgtorch.analysis.bias import differentiable
from pgtorch.errors import InputError, RunError, check_count
from pgtorch.estimators.reinforce import Tally
from pgtorch.metrics import AverageValue, Metric, discount_of
from pgtorch.objectives.comparison import advantages
from pgtorch.policies import MLPPolicy, SoftmaxPolicy
from pgtorch.sampling.trajectories import Generators
from pgtorch.values import discounted_occupancy, stationary_distribution

#: estimator(mdp, pi, metric, *, generator) returns a tensor to differentiate.
Estimator: TypeAlias = Callable[..., Tensor]
#: A torch optimiser, or update(policy, record), which changes the policy in place.
Update: TypeAlias = torch.optim.Optimizer | Callable[[Any, "Record"], object]


def exact(mdp: Any, pi: Tensor, metric: Metric, *, generator: Generators = None) -> Tensor:
    """The estimator with no error."""
    return metric(mdp, pi)


@dataclass
class Record:
    """What one update saw, before it changed the policy. Tensors keep the batch of `pi`."""

    update: int  # from 0
    pi: Tensor
    objective: Tensor  # the estimator's value
    gradient: Tensor  # uphill: shaped like the policy's parameter, or all of them flattened and joined
    metric: Metric = field(repr=False)
    mdp: Any = field(repr=False)
    tally: Tally | None = field(default=None, repr=False)  # the sums behind a sampled gradient
    model: Any = field(default=None, repr=False)  # `mdp` as it was, if it can change

    @cached_property
    def advantages(self) -> Tensor:
        """A_π [..., S, A], entropy bonus included: from the samples if the estimator kept a tally, else exact."""
        if self.tally is None:
            return advantages(self._model(), self.pi, self.metric)
        returns, visits = (torch.from_numpy(sums).reshape(self.pi.shape).to(self.pi) for sums in self.tally[:2])
        tried = self.pi * (visits > 0)  # an action that was not tried counts as average
        q = returns / visits.clamp(min=1e-300)
        return (visits > 0) * (q - (tried * q).sum(-1, True) / tried.sum(-1, True).clamp(min=1e-300))

    @cached_property
    def occupancy(self) -> Tensor:
        """The weight [..., S] of each state in the gradient, from the same source as the advantages."""
        if self.tally is not None:
            return torch.from_numpy(self.tally.visits.sum(-1)).reshape(self.pi.shape[:-1]).to(self.pi)
        if isinstance(self.metric, AverageValue):
            return discounted_occupancy(self._model(), self.pi, self.metric.gamma, self.metric.weights)
        return stationary_distribution(self._model(), self.pi)

    @property
    def env_steps(self) -> int:
        """The steps sampled for this update, over the whole batch."""
        return 0 if self.tally is None else int(self.tally.steps.sum())

    def _model(self) -> Any:
        if self.mdp is None:
            raise InputError("advantages need a model, or an estimator that samples them, such as REINFORCE.")
        return self.mdp if self.model is None else self.model


def trainable(policy: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in policy.parameters() if parameter.requires_grad]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].clone() if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


def gradient_of(parameters: list[nn.Parameter]) -> Tensor:
    return joined([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])


def measure(
    mdp: Any, policy: nn.Module, metric: Metric, estimator: Estimator, generator: Generators, update: int
) -> Record:
    """Estimate the metric and leave its gradient in the parameters' `.grad`."""
    parameters = trainable(policy)
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        pi = policy()
        if not pi.detach().sum().isfinite():
            raise RunError(f"training diverged: the policy at update {update} is not finite. Lower the learning rate.")
        objective = differentiable(estimator(mdp, pi, metric, generator=generator))
        objective.sum().backward()
    gradient = gradient_of(parameters)
    if not gradient.sum().isfinite():
        raise RunError(f"training diverged: the gradient at update {update} is not finite.")
    record = Record(
        update, pi.detach().clone(), objective.detach(), gradient, metric, mdp, getattr(estimator, "tally", None)
    )
    if getattr(mdp, "live", False):  # advantages are found when they are read, and the model may be trained by then
        record.model = mdp.snapshot()
    return record


def apply(update: Update, policy: nn.Module, record: Record) -> None:
    """Take one step uphill, whether or not an optimiser was made with `maximize=True`."""
    if not isinstance(update, torch.optim.Optimizer):
        with torch.no_grad():
            before = joined(trainable(policy)) if record.update == 0 else None
            result = update(policy, record)
            if before is not None and isinstance(result, Tensor) and before.equal(joined(trainable(policy))):
                warnings.warn("the update changed nothing. It must work in place: its result is ignored.", stacklevel=1)
        return
    if isinstance(update, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f"{type(update).__name__} cannot step from one dense gradient. Choose another optimiser.")
    for group in update.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not group.get("maximize", False):
                parameter.grad.neg_()
    update.step()


def ascend(
    mdp: Any,
    policy: nn.Module,
    metric: Metric,
    *,
    updates: int,
    estimator: Estimator = exact,
    update: Update | None = None,
    generator: Generators = None,
) -> Iterator[Record]:
    """Maximise `metric` by changing `policy`, and yield a record after each update. Nothing runs until you iterate.

    `estimator` defaults to the exact gradient, and `update` to Adam. `mdp` is only handed on, so it may be None
    for an estimator that needs no model.
    """
    discount_of(metric)
    if not isinstance(policy, nn.Module) or not trainable(policy):
        raise InputError("policy must be a torch module with parameters to train, such as SoftmaxPolicy.")
    for name, part in (("estimator", estimator), ("update", update)):
        if isinstance(part, type):
            raise InputError(f"{name} is the class {part.__name__}. Pass an instance: {part.__name__}(...).")
    if isinstance(update, torch.optim.Optimizer) and set(trainable(policy)).isdisjoint(
        parameter for group in update.param_groups for parameter in group["params"]
    ):
        raise InputError("the optimiser holds none of this policy's parameters. Make it from policy.parameters().")
    if update is None:
        options = adam_defaults(estimator is exact, type(policy), metric.entropy)
        update = torch.optim.Adam(trainable(policy), maximize=True, **options)

    def step(number: int) -> Record:
        if isinstance(update, torch.optim.Optimizer):
            update.zero_grad()  # it may hold more than the policy's parameters
        record = measure(mdp, policy, metric, estimator, generator, number)
        apply(update, policy, record)
        return record

    return (step(number) for number in range(check_count("updates", updates, 0)))


def adam_defaults(is_exact: bool, policy: type[nn.Module], entropy: float) -> dict[str, Any]:
    """Adam's settings, where they differ from PyTorch's.

    On the way to a deterministic optimum, exact gradients shrink faster than PyTorch's Adam forgets the old
    ones, and it stalls. A short memory and a tiny ε keep its steps whole.
    """
    tabular = policy.forward is SoftmaxPolicy.forward
    if issubclass(policy, MLPPolicy):
        return {"lr": 0.003}  # each logit sums the steps of many weights, and would saturate before it has learned
    if is_exact and tabular and not entropy:
        return {"lr": 0.1, "betas": (0.9, 0.9), "eps": 1e-30}
    return {"lr": 0.1 if is_exact and tabular else 0.05}

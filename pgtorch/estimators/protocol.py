"""What an estimator is.

It is called as estimator(mdp, pi, metric, *, generator), and returns a tensor to differentiate, or an `Estimate`.
An object that returns a tensor may add the rest in a method `as_estimate(tensor)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from torch import Tensor

from pgtorch._runtime.recording import number_of
from pgtorch.errors import InputError, check_count
from pgtorch.objectives.protocol import Objective, knows


@dataclass(frozen=True)
class Estimate:
    """An `objective` to differentiate, and what else an estimator learned. The update's record carries all of it."""

    objective: Tensor
    env_steps: int | Tensor = 0
    advantages: Tensor | None = None  # [..., S, A]
    occupancy: Tensor | None = None  # [..., S]
    samples: Any = None  # whatever the update needs
    #: More columns for a run's metrics.csv: numbers, or functions that give them if the update is logged.
    logged: dict[str, Any] = field(default_factory=dict)


Estimator: TypeAlias = Callable[..., Tensor | Estimate]


def exact(mdp: Any, pi: Tensor, metric: Objective, *, generator: Any = None) -> Tensor:
    """The estimator with no error: the metric itself."""
    return metric(mdp, pi)


def estimate(estimator: Estimator, mdp: Any, pi: Tensor, metric: Objective, generator: Any) -> Estimate:
    """Call an estimator, and check what it returns."""
    result = estimator(mdp, pi, metric, generator=generator)
    found: Estimate = result if isinstance(result, Estimate) else getattr(estimator, "as_estimate", Estimate)(result)
    if found is not result and not knows(getattr(estimator, "func", estimator), "as_estimate"):
        found = replace(found, advantages=None, occupancy=None, samples=None)  # they are those of another estimator
    if not isinstance(found.objective, Tensor) or not found.objective.requires_grad:
        raise InputError("a metric or an estimator must return a tensor that depends on pi, so that it has a gradient.")
    if isinstance(found.env_steps, Tensor):
        found = replace(found, env_steps=number_of(found.env_steps))
    if not isinstance(found.env_steps, Tensor):
        check_count("an estimate's env_steps", found.env_steps, 0)
    for name, shape in (("advantages", pi.shape), ("occupancy", pi.shape[:-1])):
        if (part := getattr(found, name)) is not None and getattr(part, "shape", None) != shape:
            raise InputError(f"an estimate's {name} must be a tensor of shape {list(shape)}.")
    return found

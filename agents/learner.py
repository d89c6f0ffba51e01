"""The parts of one run."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from pgtorch.agents.record import Update
from pgtorch.errors import InputError, RunError
from pgtorch.estimators.protocol import Estimator
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.trajectories import Generators


@dataclass
class Learner:
    """The parts of one run. With them it is the same run alone or among other seeds."""

    policy: nn.Module
    metric: Objective
    estimator: Estimator
    update: Update
    generator: Generators
    env_steps: int = 0  # sampled so far


def check_finite(tensor: Tensor, name: str, number: int) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"the {name} must give a tensor, not {type(tensor).__name__}.")
    if not math.isfinite(tensor.detach().sum().item()):
        raise diverged(name, number)


def diverged(name: str, number: int) -> RunError:
    return RunError(f"training diverged: the {name} at update {number} is not finite. Lower the learning rate.")

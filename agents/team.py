"""Independent learners that share each call of the solver or the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch.agents.loop import Estimator, Record, Update, apply, exact, gradient_of, trainable
from pgtorch.agents.sampled import Reinforce
from pgtorch.analysis.bias import differentiable
from pgtorch.estimators.reinforce import Tally
from pgtorch.metrics import Metric


@dataclass
class Learner:
    """One seed's parts. With them it is the same run alone or in any team."""

    policy: nn.Module
    estimator: Estimator
    update: Update
    generator: torch.Generator

    def _stateful(self) -> dict[str, Any]:
        parts = {"policy": self.policy, "estimator": self.estimator, "update": self.update}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state()} | {n: p.state_dict() for n, p in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])


class Team(nn.Module):
    """A policy whose batch is the learners', with the matching `estimate` and `step`.

    Each learner keeps its own parameters and optimiser, so that no rounding depends on the company it is in.
    """

    def __init__(self, learners: Sequence[Learner]) -> None:
        super().__init__()
        self.learners, self.policies = learners, nn.ModuleList(learner.policy for learner in learners)
        self.generators = [learner.generator for learner in learners]
        self.estimate = _Estimate([learner.estimator for learner in learners])
        self.own_parameters = [trainable(learner.policy) for learner in learners]

    def forward(self) -> Tensor:
        return torch.stack([policy() for policy in self.policies])

    def shares(self, record: Record) -> list[Record]:
        """Each learner's part of a record that has just been measured."""
        return [_Share(record, member, gradient_of(own)) for member, own in enumerate(self.own_parameters)]

    def step(self, shares: list[Record]) -> None:
        for learner, share in zip(self.learners, shares, strict=True):
            apply(learner.update, learner.policy, share)


class _Estimate:
    """The learners' estimators as one. pgtorch's own run as a batch; a user's are called one by one."""

    def __init__(self, estimators: list[Estimator]) -> None:
        self.estimators = estimators
        self.tally: Tally | None = None

    def __call__(self, mdp: Any, pi: Tensor, metric: Metric, *, generator: list[torch.Generator]) -> Tensor:
        first = self.estimators[0]
        if first is exact:
            return exact(mdp, pi, metric)
        if type(first) is Reinforce:
            values, self.tally = Reinforce.together(self.estimators, mdp, pi, metric, generator)  # type: ignore[arg-type]
            return values
        calls = zip(self.estimators, pi, generator, strict=True)
        results = [differentiable(estimator(mdp, own, metric, generator=g)).sum() for estimator, own, g in calls]
        tallies = [getattr(estimator, "tally", None) for estimator in self.estimators]
        self.tally = None if tallies[0] is None else Tally(*map(np.concatenate, zip(*tallies, strict=True)))
        return torch.stack(results)


class _Share(Record):
    def __init__(self, whole: Record, member: int, gradient: Tensor) -> None:
        tally = whole.tally and Tally(*(sums[member : member + 1] for sums in whole.tally))
        super().__init__(
            whole.update, whole.pi[member], whole.objective[member], gradient, whole.metric, whole.mdp, tally
        )
        self._whole, self._member = whole, member

    @cached_property
    def advantages(self) -> Tensor:
        return self._whole.advantages[self._member]

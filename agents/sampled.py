"""REINFORCE with a state baseline that it learns as it goes."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.reinforce import TRACE_DECAY, Scheme, Tally, surrogate, tally, warn_of_cuts
from pgtorch.metrics import Metric, long_run_scale
from pgtorch.sampling.trajectories import Generators

_MEMORY = 0.9  # the share of the running sums that survives an update


class Reinforce:
    """An estimator for `ascend`: `reinforce`, with its baseline and centre taken from earlier calls only.

    The baseline of a state is the running mean of the returns that followed it, and the centre is the running
    mean of the estimates of r̄. `tally` holds the sums of the latest call.
    """

    def __init__(
        self,
        episodes: int = 64,
        horizon: int | None = None,
        trace_decay: float = TRACE_DECAY,
        baseline: bool = True,
        discount_steps: bool = True,
    ) -> None:
        if not isinstance(baseline, bool) or not isinstance(discount_steps, bool):
            raise InputError("baseline and discount_steps must be True or False.")
        self.episodes, self.horizon, self.trace_decay = (check_count("episodes", episodes), horizon, trace_decay)
        self.baseline, self.discount_steps = baseline, discount_steps
        self.tally: Tally | None = None
        # [..., S + 1, 2]: a running sum and its weight, for each state's returns and last for r̄.
        self._running: Array | None = None

    def __call__(self, mdp: Any, pi: Tensor, metric: Metric, *, generator: Generators = None) -> Tensor:
        scheme = Scheme.of(metric, self.horizon, self.trace_decay, self.discount_steps)
        shape = (*pi.shape[:-2], pi.shape[-2] + 1, 2)
        running = np.zeros(shape) if self._running is None else self._running
        if running.shape != shape:
            raise InputError("this estimator has learned a baseline for a policy of another shape. Make a new one.")
        means = running[..., 0] / np.maximum(running[..., 1], 1e-200)
        self.tally = counted = self._sample(mdp, pi, metric, scheme, means[..., -1], generator)
        if self.horizon is None:
            warn_of_cuts(scheme, counted)
        rate = counted.value / long_run_scale(metric) if scheme.long_run else 0 * counted.value
        sums = (np.column_stack([counted.returns.sum(-1), rate]), np.column_stack([counted.visits.sum(-1), rate**0]))
        self._running = _MEMORY * running + np.stack(sums, -1).reshape(shape)
        return surrogate(pi, counted, means[..., :-1] if self.baseline else None, metric.entropy)

    @staticmethod
    def together(
        members: list["Reinforce"], mdp: Any, pi: Tensor, metric: Metric, generator: Generators
    ) -> tuple[Tensor, Tally | None]:
        """Call estimators with the same settings as one batch, each on its own member of `pi` [B, S, A]."""
        batch = copy.copy(members[0])
        if batch._running is not None:
            batch._running = np.stack([member._running for member in members])  # type: ignore[misc]
        values = batch(mdp, pi, metric, generator=generator)
        assert batch._running is not None
        for member, running in zip(members, batch._running, strict=True):
            member._running = running
        return values, batch.tally

    def _sample(
        self, mdp: Any, pi: Tensor, metric: Metric, scheme: Scheme, center: Array, generator: Generators
    ) -> Tally:
        return tally(mdp, pi, metric, scheme, self.episodes, center, generator)

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._running is None else {"running": torch.tensor(self._running)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._running = state["running"].numpy().copy() if state else None

"""REINFORCE with a state baseline that it learns as it goes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.checks import as_tensor, in_form_of
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.protocol import Estimate
from pgtorch.estimators.reinforce import TRACE_DECAY
from pgtorch.estimators.trace import Trace
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.sums import Tally
from pgtorch.sampling.trajectories import Generators

MEMORY = 0.9  # the share of the running sums that survives an update


def estimate_from(tally: Tally, pi: Tensor, objective: Tensor) -> Estimate:
    """The steps, advantages and occupancy in a tally. An action that was not tried counts as average."""
    tried = tally.visits > 0
    q, shares = tally.returns / np.maximum(tally.visits, 1e-300), pi.numpy(force=True).reshape(tried.shape) * tried
    mean = (shares * q).sum(-1, keepdims=True) / np.maximum(shares.sum(-1, keepdims=True), 1e-300)
    advantages = in_form_of(pi, np.reshape(tried * (q - mean), pi.shape))
    occupancy = in_form_of(pi, tally.visits.sum(-1).reshape(pi.shape[:-1]))
    logged = {"cut_share": float(tally.cut.mean())}
    return Estimate(objective, int(tally.steps.sum()), advantages, occupancy, logged=logged)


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
        self.running: Array | None = None

    def __call__(self, mdp: Any, pi: Tensor, metric: Objective, *, generator: Generators = None) -> Tensor:
        pi, trace = as_tensor(pi), Trace.of(metric, self.horizon, self.trace_decay, self.discount_steps)
        shape = (*trace.returns.batch(pi), trace.tables * pi.shape[-2] + 1, 2)
        running = self.running_for(shape)
        means = running[..., 0] / np.maximum(running[..., 1], 1e-200)
        self.tally = tally = self._sample(mdp, pi, trace, means[..., -1], generator)
        self._pi = pi.detach()
        if self.horizon is None:
            trace.check_cuts(tally.cut)
        rate = tally.value / trace.returns.scale if trace.returns.long_run else np.zeros_like(tally.value)
        sums = np.column_stack([tally.returns.sum(-1), rate])
        weights = np.column_stack([tally.visits.sum(-1), np.ones_like(rate)])
        self.running = MEMORY * running + np.stack([sums, weights], -1).reshape(shape)
        return trace.surrogate(mdp, pi, tally, means[..., :-1].reshape(pi.shape[:-1]) if self.baseline else None)

    def running_for(self, shape: tuple[int, ...]) -> Array:
        self.running = np.zeros(shape) if self.running is None else self.running
        if self.running.shape != shape:
            raise InputError("this estimator has learned a baseline for a policy of another shape. Make a new one.")
        return self.running

    def as_estimate(self, objective: Tensor) -> Estimate:
        return Estimate(objective) if self.tally is None else estimate_from(self.tally, self._pi, objective)

    def _sample(self, mdp: Any, pi: Tensor, trace: Trace, center: Array, generator: Generators) -> Tally:
        return trace.sample(mdp, pi, self.episodes, center, generator)

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self.running is None else {"running": torch.tensor(self.running)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.running = state["running"].numpy().copy() if state else None

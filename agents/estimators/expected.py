"""An estimator's mean in its place, which shows where a method ends up with no noise at all."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgtorch._runtime.autograd import refusing, with_gradient
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.recording import refuse_replay
from pgtorch.analysis.door import estimator_moments, has_closed_form
from pgtorch.analysis.listing import Listing, Loop, NotMappable, Piece, mapped
from pgtorch.analysis.moments import Moments
from pgtorch.errors import InputError
from pgtorch.estimators.behavior import divergence
from pgtorch.estimators.protocol import Estimate, Estimator, estimate, exact
from pgtorch.estimators.trace import Trace
from pgtorch.model.checks import as_policy, in_form_of
from pgtorch.model.entropy import NEGLIGIBLE
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.metrics import AverageReward, AverageValue, FiniteHorizon
from pgtorch.objectives.protocol import Objective, occupancy, returns_or_plain
from pgtorch.sampling.setup import Generators

_FIRST_ONLY = "an expected update has only its first derivative, by pi."
_LEARNS = (
    "this estimator's mean depends on what it learns from samples, so it has no one expected update. Fix what it "
    "learns, or ask `estimator_moments` for its mean as it stands."
)


def expected(estimator: Estimator) -> Estimator:
    """An estimator whose gradient is the exact mean of another's, as `estimator_moments` finds it.

    Training by it shows where that method ends up with no noise at all. An estimator is refused if its mean depends
    on what it learns from samples, as that of `ActorCritic` does.

    Args:
        estimator: A built-in estimator, or your own if it draws only through `sample`.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> dr_grpo = pg.expected(pg.GRPO(group_size=2, standardize=False, divide=None))
        >>> record = next(pg.ascend(mdp, policy, pg.FiniteHorizon(1), updates=1, estimator=dr_grpo))
        >>> record.gradient.round(decimals=6).tolist()
        [[0.0625, -0.0625], [0.125, -0.125]]
    """
    if isinstance(estimator, type) or not callable(estimator):
        raise InputError(f"estimator must be a function or an instance, such as GRPO(), not {estimator!r}.")
    if estimator is exact or isinstance(estimator, _Expected):
        return estimator
    if all(_is_learned(estimator, metric) for metric in (AverageValue(0.5), AverageReward())):
        raise InputError(_LEARNS)
    return _Expected(estimator)


def _is_learned(estimator: Any, metric: Objective) -> bool:
    return hasattr(estimator, "mean_is_learned") and bool(estimator.mean_is_learned(metric))


class _Expected:
    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self._listing: Listing | None = None
        self._learner: Any = None  # a copy that does sample, and whose mean must stay the same
        self._calls = 0

    @not_compiled
    def __call__(self, mdp: TabularMDP, pi: Tensor, metric: Objective, *, generator: Generators = None) -> Tensor:
        refuse_replay("an expected update is worked out afresh each time")
        pi, returns = as_policy(mdp, pi), returns_or_plain(metric)
        batch = returns.batch(pi)
        members = pi.detach().reshape(-1, *pi.shape[len(batch) :])
        self._more: dict[str, Any] = {}
        with torch.no_grad():
            if has_closed_form(self.estimator):
                values, by_pi = self._by_closed_form(mdp, pi.detach(), members, metric)
            else:
                values, by_pi = self._by_listing(mdp, members, metric)
        if has_closed_form(self.estimator):
            visits = occupancy(mdp.snapshot(), pi.detach(), metric).detach()
            advantages = in_form_of(pi, by_pi.view(pi.shape)) / visits[..., None].where(visits[..., None] > 0, 1)
            self._more |= {"advantages": advantages, "occupancy": visits}
        objective = with_gradient(pi, values.view(batch), by_pi.view(pi.shape), _FIRST_ONLY)
        return refusing(objective, returns.asking(mdp), _FIRST_ONLY)

    def _by_closed_form(self, mdp: TabularMDP, pi: Tensor, members: Tensor, metric: Objective) -> tuple[Tensor, Tensor]:
        if _is_learned(self.estimator, metric):
            raise InputError(_LEARNS)
        members = members.cpu().double()
        twins = [self.estimator] * len(members)
        if hasattr(self.estimator, "next_behavior") and self.estimator.behavior is not None:
            acting, trace = self.estimator.next_behavior(mdp, pi, metric)
            twins = list(map(copy.copy, twins))
            for twin, own in zip(twins, acting.reshape(members.shape), strict=True):
                twin.behavior = own
            self._more["logged"] = {"behavior_kl": partial(_divergence, mdp, acting, pi, trace)}
        by_logits = torch.stack([own.moments(mdp, row, metric).mean for own, row in zip(twins, members, strict=True)])
        return metric(mdp, pi), by_logits / members.clamp(min=NEGLIGIBLE)

    def _by_listing(self, mdp: TabularMDP, members: Tensor, metric: Objective) -> tuple[Tensor, Tensor]:
        if self._listing is None or (self._listing.mdp, self._listing.metric) != (mdp, metric):
            self._listing = Listing(self.estimator, mdp, members[0], metric)
        values, by_pi = map(torch.stack, zip(*(_mean(self._listing, pi) for pi in members), strict=True))
        self._check_it_learns_nothing(mdp, members[0], metric, by_pi[0])
        return values, by_pi

    def _check_it_learns_nothing(self, mdp: TabularMDP, pi: Tensor, metric: Objective, mean: Tensor) -> None:
        """A copy samples at each call. At the first, second, fourth and so on, its mean must still be the same."""
        self._calls += 1
        self._learner = self._learner or copy.deepcopy(self.estimator)
        with torch.enable_grad(), torch.random.fork_rng([]):
            generator = torch.Generator().manual_seed(self._calls)
            for _ in range(20 if self._calls == 1 else self._learner is not self.estimator):
                estimate(self._learner, mdp, pi.clone().requires_grad_(), metric, generator)
        if self._calls == 1 or (self._calls.bit_count() == 1 and self._learner is not self.estimator):
            value, later = _mean(Listing(self._learner, mdp, pi, metric), pi)
            change = pi * ((later - mean) - (pi * (later - mean)).sum(-1, True))
            if change.norm() > 1e5 * torch.finfo(pi.dtype).eps * ((pi * mean).norm() + value.abs()):
                raise InputError(_LEARNS)

    def as_estimate(self, objective: Tensor) -> Estimate:
        return Estimate(objective, **self._more)

    def moments(self, mdp: TabularMDP, pi: Any, metric: Objective) -> Moments:
        return Moments(estimator_moments(self.estimator, mdp, pi, metric).mean, lambda: 0.0)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.estimator.state_dict()) if hasattr(self.estimator, "next_behavior") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.estimator.load_state_dict(state)


def _divergence(mdp: TabularMDP, acting: Tensor, pi: Tensor, trace: Trace) -> float:
    task, start = trace.task(mdp.snapshot(), trace.returns.batch(pi))
    visits = FiniteHorizon(trace.horizon, weights=start, timed=False).occupancy(task, trace.rows(acting))
    return divergence(trace.rows(acting), trace.rows(pi.cpu()), visits).item()


def _mean(listing: Listing, pi: Tensor) -> tuple[Tensor, Tensor]:
    """Of the estimator's value, and of its gradient by `pi`."""
    with listing.watching():
        try:
            pieces = list(mapped(listing, pi, each=False))
        except NotMappable:
            if listing.trains_more:
                raise InputError("an expected update moves only pi, but this estimator trains other tensors.") from None
            loop = Loop(listing, lambda: pi.clone().requires_grad_(), lambda *own: torch.autograd.grad(*own)[0])
            chances, values, gradients = loop.piece()
            pieces = [Piece(chances, values, torch.tensordot(chances, gradients, 1)[None])]
    value = torch.stack([piece.chances @ piece.values.cpu().double() for piece in pieces]).sum()
    return value, in_form_of(pi, torch.cat([piece.gradients for piece in pieces]).sum(0))

"""REINFORCE with a state baseline that it learns as it goes, in a model or through `env.step`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.recording import number_of, unrecorded
from pgtorch.agents.estimators.env_streams import EnvStreams
from pgtorch.analysis.moments import Moments, reinforce_moments
from pgtorch.envs.readers.toy_text import Env
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.protocol import Estimate
from pgtorch.estimators.reinforce import TRACE_DECAY, reinforce_gradient
from pgtorch.estimators.trace import Trace
from pgtorch.model.checks import as_tensor, in_form_of
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.chain import with_own_bonus
from pgtorch.objectives.protocol import Objective, Returns, returns_of
from pgtorch.sampling.setup import Generators
from pgtorch.sampling.sums import Tally

MEMORY = 0.9  # the share of the running sums that survives an update


def estimate_from(mdp: Any, returns: Returns, tally: Tally, pi: Tensor, by_pi: Tensor, objective: Tensor) -> Estimate:
    """The steps, advantages and occupancy of a tally whose sampled gradient by π is `by_pi`.

    That gradient is the occupancy times the advantages, which so are weighted by how rarely each action is tried.
    Their part that comes from the step's own bonus and penalty is known, even in a state that was not visited.
    """
    occupancy = tally.visits.sum(-1, True).reshape(*pi.shape[:-1], 1)
    advantages = by_pi.reshape(pi.shape) / occupancy.clamp(min=1e-300) * (pi > 0).cpu()
    if returns.penalty.weight and returns.penalty.reference is not None:
        sizes = mdp or SimpleNamespace(n_states=pi.shape[-2], n_actions=pi.shape[-1])
        paid = torch.from_numpy(returns.penalty.rewards(sizes))
        advantages = advantages + (occupancy == 0) * (pi > 0).cpu() * (paid - (pi.cpu() * paid).sum(-1, True))
    advantages = with_own_bonus(mdp, returns.entropy, pi, advantages)
    logged = {"cut_share": number_of(tally.cut.mean())}
    return Estimate(
        objective, number_of(tally.steps.sum()), advantages, in_form_of(pi, occupancy[..., 0]), None, logged
    )


class RunningSum(NamedTuple):
    """A `total` and its `weight`, in which earlier updates fade."""

    total: Tensor
    weight: Tensor

    def add(self, total: Tensor, weight: Tensor | int) -> None:
        self.total.mul_(MEMORY).add_(total)
        self.weight.mul_(MEMORY).add_(weight)


class Learned(NamedTuple):
    baseline: RunningSum  # of the returns after each state, [B, rows]
    center: RunningSum  # of the estimates of r̄, [B]


def running_means(running: RunningSum) -> Tensor:
    return running.total / running.weight.clamp(min=1e-200)


class Reinforce:
    """An estimator for `ascend` that is `reinforce` with a baseline that it learns from earlier calls.

    The baseline of a state is the running mean of the returns that followed it. For the average reward, it also
    subtracts the running mean of its own estimates from each reward.

    Args:
        episodes: How many to sample for each update.
        horizon: The most steps in an episode. By default it is where γᵗ falls to 1e-8, or 1,000 for the average
            reward.
        trace_decay: For the average reward, the factor by which each later reward fades.
        baseline: Whether to subtract the baseline.
        discount_steps: False leaves out the factor γᵗ on step t, as many implementations do. That is biased.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> *_, last = pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=200, estimator=pg.Reinforce(16))
        >>> bool(last.pi[1, 0] > 0.9)  # it has learned to stay in the state that pays more
        True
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
        self.episodes = check_count("episodes", episodes)
        self.horizon = horizon
        self.trace_decay = trace_decay
        self.baseline, self.discount_steps = baseline, discount_steps
        self.tally: Tally | None = None
        self.learned: Learned | None = None
        self._real: EnvStreams | None = None

    @not_compiled
    def __call__(
        self, mdp: TabularMDP | None, pi: Tensor, metric: Objective, *, generator: Generators = None
    ) -> Tensor:
        pi = as_tensor(pi)
        trace = Trace.of(metric, self.horizon, self.trace_decay, self.discount_steps)
        if self._real:
            policies = self._real.policies(mdp, pi, trace)
            sample = partial(self._real.sample, mdp, policies, trace)
        elif mdp is None:
            raise InputError("with no model, use EnvReinforce.")
        else:
            policies = trace.policies(mdp, pi)
            sample = partial(trace.sample, mdp, policies, trace.returns.batch(pi))
        with unrecorded():
            baseline, center = self.learned = self._learned_for(*policies.shape[:2])
        centers = running_means(center) if trace.returns.long_run else policies.new_zeros(len(policies))
        self.tally = tally = sample(self.episodes, centers, generator)
        if self.horizon is None:
            trace.check_cuts(tally.cut)
        by_pi = reinforce_gradient(policies, tally, running_means(baseline) if self.baseline else None)
        if self.baseline:
            baseline.add(tally.returns.sum(-1), tally.visits.sum(-1))
        if trace.returns.long_run:
            center.add(tally.value / trace.returns.scale, 1)
        self._latest = mdp, trace.returns, tally, pi.detach(), by_pi
        return trace.surrogate(mdp, pi, policies, tally, by_pi)

    def _learned_for(self, count: int, rows: int) -> Learned:
        if self.learned is None:
            return _unpacked(torch.zeros(count, rows + 1, 2, dtype=torch.float64))
        if self.learned.baseline.total.shape != (count, rows):
            raise InputError("this estimator has learned a baseline for a policy of another shape. Make a new one.")
        return self.learned

    def as_estimate(self, objective: Tensor) -> Estimate:
        return Estimate(objective) if self.tally is None else estimate_from(*self._latest, objective)

    def moments(self, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
        """The exact mean and variance of the next call, with the baseline that it has learned so far."""
        shape = as_tensor(pi() if isinstance(pi, nn.Module) else pi).shape[:-1]
        baseline, center = map(running_means, self._learned_for(1, shape.numel()))
        return reinforce_moments(
            mdp, pi, metric, horizon=self.horizon, baseline=baseline.view(shape) if self.baseline else None,
            trace_decay=self.trace_decay, center=center.item(), discount_steps=self.discount_steps,
        ).averaged(self.episodes)  # fmt: skip

    def mean_is_learned(self, metric: Objective) -> bool:
        """Whether what it learns changes its mean. What it subtracts from a return does not depend on the action."""
        return False

    def state_dict(self) -> dict[str, Tensor]:
        if self.learned is None:
            return {}
        baseline, center = (torch.stack(running, -1) for running in self.learned)
        return {"running": torch.cat([baseline, center[:, None]], 1)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.learned = _unpacked(state["running"]) if state else None


class EnvReinforce(Reinforce):
    """`Reinforce` through `env.step`, for an environment that has no model.

    It has `.n_states` and `.n_actions`, from which to make the policy. The horizon replaces Gymnasium's time limit.
    The environment chooses the first state, so the objective's weights must be "initial" or "stationary".

    Args:
        make_env: A function that makes a new environment on each call.
        args: Those of `Reinforce`.
        kwargs: Those of `Reinforce`.

    Example:
        >>> import gymnasium
        >>> estimator = pg.EnvReinforce(lambda: gymnasium.make("pgtorch/Kakade-v0"), episodes=4, horizon=5)
        >>> policy = pg.SoftmaxPolicy(estimator.n_states, estimator.n_actions)
        >>> next(pg.ascend(None, policy, pg.AverageValue(0.5), updates=1, estimator=estimator)).env_steps
        20
    """

    def __init__(self, make_env: Callable[[], Env], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._real = EnvStreams(make_env, 1)
        self.n_states, self.n_actions = self._real.n_states, self._real.n_actions

    def mean_is_learned(self, metric: Objective) -> bool:
        """In the long run, actions may decide when the environment truncates, and so how often the centre counts."""
        return returns_of(metric).long_run


def _unpacked(stored: Tensor) -> Learned:
    """A checkpoint has [..., rows + 1, 2]: the total and the weight for each row, and last for the centre."""
    total, weight = stored.reshape(-1, *stored.shape[-2:]).unbind(-1)
    baseline = RunningSum(total[:, :-1].clone(), weight[:, :-1].clone())
    return Learned(baseline, RunningSum(total[:, -1].clone(), weight[:, -1].clone()))

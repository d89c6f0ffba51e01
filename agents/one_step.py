"""Which runs take the one hand-written loop, that of one-step actor-critic, in place of their replay."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgtorch._fast.one_step import Constants, run_steps
from pgtorch._runtime.watch import Watch
from pgtorch.agents.estimators.actor_critic import ActorCritic
from pgtorch.agents.learner import Learner
from pgtorch.agents.record import Update
from pgtorch.agents.updates.sgd import SGD
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import SoftmaxPolicy
from pgtorch.objectives.metrics import AverageReward, AverageValue
from pgtorch.sampling.streams import rules_of


@dataclass
class OneStepLoop:
    constants: Constants
    state: list[Tensor]  # the logits, the critic's values, the stream and the centre

    def run(self, replay: Callable[[int, int], None], first: int, count: int) -> int:
        """Make `count` updates. The last is also replayed and then undone, which gives its record.

        Returns how many steps the replay has not counted.
        """
        arrays = [*(tensor.numpy() for tensor in self.state), np.empty(self.state[0].shape[1])]
        made = run_steps(self.constants, count - 1, *arrays)
        before = [tensor.clone() for tensor in self.state]
        replay(first + made, 1)  # which raises if the loop stopped early
        for tensor, saved in zip(self.state, before, strict=True):
            tensor.copy_(saved)
        run_steps(self.constants, 1, *arrays)
        return made


def _plain_rate(update: Update) -> float | None:
    """The learning rate, if the update is plain gradient ascent."""
    if type(update) is not torch.optim.SGD:
        return update.lr if type(update) is SGD else None
    group, *others = update.param_groups
    return None if others or group["momentum"] or group["weight_decay"] else float(group["lr"])


def one_step_loop(mdp: TabularMDP | None, learner: Learner, parts: Watch) -> OneStepLoop | None:
    """The loop, if it does just what this learner's `parts` do."""
    agent = learner.estimator
    if type(agent) is not ActorCritic or (agent.episodes, agent.rollout, agent.critic) != (1, 1, "table"):
        return None
    policy, update = learner.policy, learner.update
    if type(policy) is not SoftmaxPolicy or (lr := _plain_rate(update)) is None or agent.make_env:
        return None
    if agent.behavior is not None or agent.max_ratio is not None:
        return None
    if type(learner.metric) not in (AverageValue, AverageReward) or type(mdp) is not TabularMDP or mdp.live:
        return None
    logits = policy.logits
    trace = agent.trace(learner.metric)
    allowed = np.ones(logits.shape, bool) if policy.allowed is None else policy.allowed.numpy()
    fits = logits.shape == mdp.mask.shape and logits.dtype == torch.float64 and logits.is_contiguous()
    is_hooked = any(name != "update" and not name.startswith(("metric", "estimator")) for name in parts.functions)
    if trace.returns.entropy or not fits or (allowed & ~mdp.mask).any() or is_hooked:
        return None
    (member,) = agent.members_for(mdp, logits.shape, trace, learner.generator)
    returns = trace.returns
    task, (start,) = trace.task(mdp, ())
    rates = lr * returns.scale, agent.critic_lr, agent.center_lr * returns.long_run
    constants = Constants(
        rules_of(task, start, trace.horizon),
        allowed.view(np.uint8),
        trace.fades(),
        returns.gamma,
        *rates,
        returns.long_run,
    )
    return OneStepLoop(constants, [logits.detach(), member.critic.values, member.streams, member.center[None]])

"""The textbook's one-step actor-critic with SGD. An update touches one row, so a loop of its own beats the replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array, lean_kernel
from pgtorch._runtime.hooks import global_hooks
from pgtorch._runtime.intrinsics import at
from pgtorch._runtime.watch import Watch
from pgtorch.agents.actor_critic import ActorCritic
from pgtorch.agents.learner import Learner
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageReward, AverageValue
from pgtorch.policies import SoftmaxPolicy
from pgtorch.sampling.streams import BITS, STATE, TIME, Rules, advance, begin, rules_of
from pgtorch.softmax import exp


class Constants(NamedTuple):
    rules: Rules
    allowed: Array
    fades: Array
    gamma: float
    lr: float
    critic_lr: float
    center_lr: float  # 0 but in the long run
    long_run: bool


@lean_kernel
def _run(
    agent: Constants, count: int, logits: Array, critic: Array, streams: Array, center: Array, chances: Array
) -> int:
    """Returns how many updates it made: it stops before one that is not finite."""
    n, pi, values, stream = logits.shape[1], at(chances, 0), at(critic, 0), at(streams, 0)
    for update in range(count):
        before = stream[BITS], stream[STATE], stream[TIME]
        state = begin(agent.rules, stream)
        row, time, top, total = at(logits, state * n), stream[TIME], -np.inf, 0.0
        for a in range(n):
            pi[a] = row[a] if at(agent.allowed, state * n)[a] else -np.inf
            top = pi[a] if pi[a] > top else top
        for a in range(n):
            pi[a] = exp(pi[a] - top)
            total += pi[a]
        scale = 1 / total
        for a in range(n):
            pi[a] *= scale
        action, reward, following = advance(agent.rules, stream, pi, n)
        later = values[following] if following >= 0 else 0.0
        error = reward - (center[0] if agent.long_run else 0.0) + agent.gamma * later - values[state]
        if not math.isfinite(error + total):
            stream[BITS], stream[STATE], stream[TIME] = before
            return update
        values[state] += agent.critic_lr * error
        center[0] += agent.center_lr * error
        step = agent.lr * at(agent.fades, time)[0] * error
        for a in range(n):
            row[a] += step * ((a == action) - pi[a])
    return count


@dataclass
class OneStepLoop:
    learner: Learner
    constants: Constants
    state: list[Tensor]  # the logits, the critic's values, the stream and the centre

    def run(self, replay: Callable[[int, int], None], first: int, count: int) -> None:
        """Make `count` updates. The last is also replayed and then undone, which gives its record."""
        arrays = [*(tensor.numpy() for tensor in self.state), np.empty(self.state[0].shape[1])]
        made = _run(self.constants, count - 1, *arrays)
        self.learner.env_steps += made
        before = [tensor.clone() for tensor in self.state]
        replay(first + made, 1)  # which raises if the loop stopped early
        for tensor, saved in zip(self.state, before, strict=True):
            tensor.copy_(saved)
        _run(self.constants, 1, *arrays)


def one_step_loop(mdp: Any, learner: Learner) -> OneStepLoop | None:
    """The loop, if it does just what this learner's parts do."""
    agent: Any = learner.estimator
    if type(agent) is not ActorCritic or (agent.episodes, agent.rollout, agent.critic) != (1, 1, "table"):
        return None
    policy: Any = learner.policy
    update: Any = learner.update
    if type(policy) is not SoftmaxPolicy or type(update) is not torch.optim.SGD or agent.make_env:
        return None
    if agent.behavior is not None:
        return None
    if type(learner.metric) not in (AverageValue, AverageReward) or type(mdp) is not TabularMDP or mdp.live:
        return None
    (group, *others), logits, trace = update.param_groups, policy.logits, agent.trace(learner.metric)
    allowed = np.ones(logits.shape, bool) if policy.allowed is None else policy.allowed.numpy()
    is_plain = not (others or group["momentum"] or group["weight_decay"] or trace.returns.entropy)
    fits = logits.shape == mdp.mask.shape and logits.dtype == torch.float64 and logits.is_contiguous()
    if not is_plain or not fits or (allowed & ~mdp.mask).any() or Watch({"": [policy, update, global_hooks()]}, ()).own:
        return None
    (member,), returns = agent.members_for(mdp, logits.shape, trace, learner.generator), trace.returns
    task, (start,) = trace.task(mdp, ())
    rates = float(group["lr"]) * returns.scale, agent.critic_lr, agent.center_lr * returns.long_run
    constants = Constants(
        rules_of(task, start, trace.horizon),
        allowed.view(np.uint8),
        trace.fades(),
        returns.gamma,
        *rates,
        returns.long_run,
    )
    return OneStepLoop(learner, constants, [logits.detach(), member.critic.values, member.streams, member.center[None]])

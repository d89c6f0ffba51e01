"""The training loop. `ascend`, `train` and `sweep` all run `learn`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from pgtorch.agents.learner import Learner, held_by, measure, step
from pgtorch.agents.record import Record, Update
from pgtorch.agents.replay import Replays
from pgtorch.agents.updates.adam import Adam
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.protocol import Estimator, exact
from pgtorch.model.lists import Models
from pgtorch.model.policies import MLPPolicy, SoftmaxPolicy, trainable
from pgtorch.objectives.protocol import Objective, check_objective, knows, returns_of
from pgtorch.sampling.setup import Generators

Announce: TypeAlias = Callable[[Exception | None], object]


def learn(
    mdp: Any,
    learners: Sequence[Learner],
    first: int,
    stop: int,
    wanted: Callable[[int], int] = int,
    compile: bool | None = None,
    announce: Announce = id,
) -> Iterator[list[Record]]:
    """Make the updates from `first` to `stop`, and yield the learners' records after some of them.

    wanted(n) is the next update from n on whose records must be yielded. The last always are.
    Before the first update, `announce` is given the reason why it is not replayed, if there is one.
    """
    replays = Replays(mdp, learners, compile, stop - 1)
    number = first
    while number < stop:
        is_replayed = replays.prepare(number)
        if number == first:
            announce(replays.reason)
        if is_replayed:  # the same as below, for many updates at once
            records = replays.advance(number, min(wanted(number), stop - 1))
        else:
            records = [measure(mdp, learner, number) for learner in learners]
            for learner, record in zip(learners, records, strict=True):
                step(learner, record, number == 0)
                learner.env_steps += int(record.env_steps)
        number = records[0].update + 1
        yield records


def ascend(
    mdp: Any,
    policy: nn.Module,
    metric: Objective,
    *,
    updates: int,
    estimator: Estimator = exact,
    update: Update | None = None,
    generator: Generators = None,
    every: int = 1,
    compile: bool | None = None,
) -> Iterator[Record]:
    """Maximise an objective by gradient ascent, and yield a record after each update. Nothing runs until you iterate.

    Args:
        mdp: The environment's model. It may be None for an estimator that needs no model. With a list of models,
            gradients must be exact, and it climbs the sum of their objectives.
        policy: A module whose `forward()` gives the action probabilities. It is changed in place.
        metric: The objective, which may be any differentiable function of (mdp, pi).
        updates: How many steps to take.
        estimator: Where the gradient comes from, such as `Reinforce()`. By default it is exact.
        update: A PyTorch optimiser, or a function `update(policy, record)` such as `NaturalGradient()`. By default
            it is Adam.
        generator: The source of randomness, or a list with one for each policy of a batch.
        every: Yield only the records whose `update` is a multiple of this, and the last. The run is the same, and
            can be far faster.
        compile: By default, a run whose parts are all built in is recorded once and replayed in a kernel, where that
            is faster. True does so for your own parts too, or raises the reason why it cannot. False never does.

    Returns:
        An iterator of records. Each describes the policy before its update, by `.update`, `.pi`, `.objective`,
        `.gradient`, `.advantages`, `.occupancy`, `.env_steps`, `.samples` and `.compiled`.

    Example:
        >>> mdp, policy = pg.make_mdp("pgtorch/Kakade-v0"), pg.SoftmaxPolicy(2, 2)
        >>> *_, last = pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=200, every=100)
        >>> bool(last.pi[1, 0] > 0.9)  # it has learned to stay in the state that pays more
        True
    """
    check_parts(policy, metric, estimator, update)
    if isinstance(mdp, list | tuple):
        mdp = Models.of(mdp)
        if estimator is not exact:
            raise InputError("a list of MDPs needs exact gradients. To sample, call `ascend` for each MDP.")
    if update is None:
        update = Adam(list(policy.parameters()), **adam_defaults(policy, metric, estimator is exact))
    updates, every = check_count("updates", updates, 0), check_count("every", every)
    if compile not in (None, True, False):
        raise InputError(f"compile must be True, False or None, not {compile!r}.")
    learner = Learner(policy, metric, estimator, update, generator)
    records = learn(mdp, [learner], 0, updates, lambda n: n + -n % every, compile)
    return (record for (record,) in records if record.update % every == 0 or record.update == updates - 1)


def check_parts(policy: nn.Module, metric: Objective, estimator: Estimator, update: Update | None = None) -> None:
    check_objective(metric)
    if not isinstance(policy, nn.Module) or not trainable(policy):
        raise InputError("policy must be a torch module with parameters to train, such as SoftmaxPolicy.")
    for name, part in (("estimator", estimator), ("update", update)):
        if isinstance(part, type):
            raise InputError(f"{name} is the class {part.__name__}. Pass an instance: {part.__name__}(...).")
    if isinstance(update, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f"{type(update).__name__} cannot step from one dense gradient. Choose another optimiser.")
    if held_by(update) and set(trainable(policy)).isdisjoint(held_by(update)):
        raise InputError("the optimiser holds none of this policy's parameters. Make it from policy.parameters().")


def adam_defaults(policy: nn.Module, metric: Objective, is_exact: bool) -> dict[str, Any]:
    """Adam's settings, where they differ from PyTorch's.

    On the way to a deterministic optimum, exact gradients shrink faster than PyTorch's Adam forgets the old
    ones, and it stalls. A short memory and a tiny ε keep its steps whole.
    """
    if isinstance(policy, MLPPolicy):
        return {"lr": 0.003}  # each logit sums the steps of many weights, and would saturate before it has learned
    if not is_exact or type(policy).forward is not SoftmaxPolicy.forward:
        return {"lr": 0.05}
    if knows(metric, "returns") and not returns_of(metric).entropy:
        return {"lr": 0.1, "betas": (0.9, 0.9), "eps": 1e-30}
    return {"lr": 0.1}

"""Running stretches for learners: what qualifies, and the way of their state into the kernel and back."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.hooks import is_hooked, parameter_of
from pgtorch._runtime.threads import spread
from pgtorch.agents.compiled import updates
from pgtorch.agents.compiled.rules import NATURAL, NONE, Step
from pgtorch.agents.compiled.sources import Source, options_of, source_for
from pgtorch.agents.compiled.stretch import RAISED, SUPPLIED, Members
from pgtorch.agents.learner import Learner, check_finite, diverged
from pgtorch.agents.record import Record
from pgtorch.errors import RunError
from pgtorch.estimators.protocol import Estimate
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageReward, AverageValue
from pgtorch.objectives.protocol import advantages, occupancy, returns_of
from pgtorch.policies import SoftmaxPolicy
from pgtorch.softmax import ALL, softmax
from pgtorch.weights import fixed_weights

_LONGEST_WORK = 100_000_000  # in one stretch, so that Ctrl-C and checkpoints need not wait


def _signature(learner: Learner, logits: Tensor | None) -> tuple[Any, ...] | None:
    """All that a kernel is prepared for, which a user may change between two updates. None if no kernel will do."""
    if logits is None or (options := options_of(learner.estimator)) is None:
        return None
    if logits.dtype != torch.float64 or not logits.is_cpu or not logits.requires_grad:
        return None
    if is_hooked(learner.policy, logits):
        return None
    return logits.shape, options, updates.rule_of(learner.update, logits)


class Compiled:
    """The kernel for learners that differ only in their state."""

    def __init__(self, mdp: Any, learners: Sequence[Learner]) -> None:
        self.mdp, self.learners = mdp, learners
        self.signature: tuple[Any, ...] | None = None
        self.source: Source | None = None

    def is_ready(self) -> bool:
        """Whether it can make the next update."""
        if type(self.learners[0].policy) is not SoftmaxPolicy:
            return False
        self.tables = [parameter_of(learner.policy, "logits") for learner in self.learners]
        signature = _signature(self.learners[0], self.tables[0])
        if signature != self.signature:
            self.signature, self.source = signature, signature and self._prepare(*signature)  # type: ignore[assignment]
        return bool(self.source)

    def _prepare(self, shape: torch.Size, _: object, rule: tuple[int, int]) -> Source | None:
        mdp, first = self.mdp, self.learners[0]
        if type(mdp) is not TabularMDP or mdp.live or type(first.metric) not in (AverageValue, AverageReward):
            return None
        allowed: Any = first.policy.allowed
        returns = returns_of(first.metric)
        if shape[-2:] != mdp.mask.shape or not shape.numel() or (returns.entropy and mdp.terminal_states().any()):
            return None
        if not isinstance(returns.weights, str | int | list | tuple):  # an array or a tensor may change as it runs
            return None
        if mdp.masked != (allowed is not None) or (mdp.masked and not np.array_equal(allowed, mdp.mask)):
            return None
        self.views: dict[int, tuple[object, Array]] = {}
        self.rule, each = rule[0], shape[:-2].numel()
        self.spans = [slice(k * each, (k + 1) * each) for k in range(len(self.learners))]
        size, table = each * len(self.learners), shape[-2:]
        self.members = Members(
            logits=np.empty((size, *table)),
            found=np.zeros((size, 3, *table)),
            by_state=np.zeros((size, 3, table[0])),
            value=np.empty(size),
            memory=np.empty((size, rule[1], *table)),
            options=np.zeros((size, 6)),
            progress=np.zeros((size, 2), np.int64),
            allowed=mdp.mask.view(np.uint8) if mdp.masked else ALL,
            entropy=returns.entropy,
            effective_horizon=returns.effective_horizon,
        )
        weights = self.members.by_state[:, 0]
        for span in self.spans:
            weights[span] = fixed_weights(mdp, returns.weights, shape[:-2])
        # Each learner's part of those, shaped as its policy is.
        self.logits = [self.members.logits[span].reshape(shape) for span in self.spans]
        self.found = [tuple(self.members.found[span].swapaxes(0, 1).reshape(3, *shape)) for span in self.spans]
        self.values = [self.members.value[span].reshape(shape[:-2]) for span in self.spans]
        return source_for(mdp, first, self.members, len(self.learners), self.rule)

    def run(self, first: int, wanted: int) -> list[Record]:
        """Make the updates from `first` up to at most `wanted`, and give the last one's records.

        If the kernel has no rule for the learners' update, it only measures, and the step is still to be taken.
        """
        source, members, rule = self.source, self.members, self.rule
        assert source is not None
        size = len(members.value)
        end = first + 1 if rule == NONE else min(wanted, first + int(_LONGEST_WORK / (size * source.work))) + 1
        for index, logits in enumerate(self.tables):
            self.logits[index][...] = self._view(index, logits)
            if rule != NONE:
                span = self.spans[index]
                updates.load(rule, self.learners[index].update, logits, members.options[span], members.memory[span])
        source.load(self.learners, first, end)
        members.progress[:, 0] = first
        group = source.abreast if size >= source.abreast else 1

        def task(start: int, stop: int) -> None:
            source.run(members, rule, start * group, min(stop * group, size), end)

        spread(task, -(-size // group), group * (end - first) * source.work, source.calls_back)
        for member in range(size):
            while members.progress.item(member, 1):
                self._help(member)
                alone = partial(source.run, members, rule, member, member + 1, end)
                spread(lambda *_: alone(), 1, source.work, source.calls_back)  # noqa: B023
        return [self._record(index, end - 1, source) for index in range(len(self.learners))]

    def _view(self, index: int, logits: Tensor) -> Array:
        """A learner's logits as an array, which is kept for as long as they stay where they are."""
        place = logits.data_ptr(), logits.stride()
        if index not in self.views or self.views[index][0] != place:
            self.views[index] = place, logits.detach().numpy()
        return self.views[index][1]

    def _help(self, member: int) -> None:
        """Measure by the general path an update that the kernel has declined, or raise what its rule raised."""
        members, learner = self.members, self.learners[member * len(self.learners) // len(self.members.value)]
        (number, status), (pi, gradient, advantage) = members.progress[member].tolist(), members.found[member]
        if status == RAISED:
            step = Step(number, pi, gradient, advantage, members.by_state[member, 1], members.memory[member])
            learner.update.apply(members.logits[member], step)  # type: ignore[union-attr]
            raise RunError(f"the rule raised an error at update {number}.")
        check_finite(torch.from_numpy(pi), "policy", number)
        if not self.source or not self.source.is_exact:
            raise diverged("estimate", number)
        metric = learner.metric
        if not returns_of(metric).long_run:
            metric = replace(metric, weights=members.by_state[member, 0])  # type: ignore[type-var]
        with torch.enable_grad():
            logits = torch.tensor(members.logits[member], requires_grad=True)
            value = metric(self.mdp, table := softmax(logits, learner.policy.allowed))  # type: ignore[arg-type]
            (by_logits,) = torch.autograd.grad(value, logits)
        check_finite(by_logits, "gradient", number)
        gradient[:], members.value[member], members.progress[member, 1] = by_logits.numpy(), value.item(), SUPPLIED
        advantage[:] = advantages(self.mdp, table, metric).numpy()
        if self.rule > NATURAL:
            members.by_state[member, 1] = occupancy(self.mdp, table, metric).numpy()

    def _record(self, index: int, number: int, source: Source) -> Record:
        learner, logits, span, members = self.learners[index], self.tables[index], self.spans[index], self.members
        if self.rule != NONE:
            logits.detach().copy_(torch.from_numpy(self.logits[index]))
            updates.store(self.rule, learner.update, logits, members.options[span], members.memory[span])
        fields = source.store(learner, span)
        pi, gradient, advantage = self.found[index]
        logits.grad = _tensor(gradient)
        if source.is_exact:
            return _ExactRecord(number, pi, _tensor(gradient), self.values[index], learner.metric, self.mdp)
        occupancy = _tensor(members.by_state[span, 1].reshape(logits.shape[:-1]))
        estimate = Estimate(_tensor(self.values[index]), advantages=_tensor(advantage), occupancy=occupancy, **fields)
        return Record(number, _tensor(pi), _tensor(gradient), estimate, learner.metric, self.mdp, is_exact=False)


class _ExactRecord(Record):
    """Most updates read the gradient alone, and a tensor costs as much to make as a small world does to solve."""

    def __init__(self, update: int, pi: Array, gradient: Tensor, value: Array, metric: Any, mdp: TabularMDP) -> None:
        self.update, self.gradient, self.metric, self.mdp = update, gradient, metric, mdp
        self._pi, self._value, self._model = pi.copy(), value.copy(), mdp
        self.is_exact, self.env_steps, self.samples, self.logged = True, 0, None, {}

    @cached_property
    def pi(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._pi)

    @cached_property
    def objective(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._value)

    @cached_property
    def estimate(self) -> Estimate:  # type: ignore[override]
        return Estimate(self.objective, logged=self.logged)


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(array.copy())

"""When a run is replayed, and how its replay stays true to the parts' Python state."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import torch
from torch import Tensor

from pgtorch._fast.replay.program import Program
from pgtorch._fast.replay.recorder import Recorder, place_of
from pgtorch._runtime.compiled import IS_FAST
from pgtorch._runtime.hooks import global_hooks
from pgtorch._runtime.recording import CannotReplay
from pgtorch._runtime.threads import spread
from pgtorch._runtime.watch import Watch
from pgtorch.agents.learner import Learner, measure, step
from pgtorch.agents.one_step import one_step_loop
from pgtorch.agents.record import Record
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import Estimate
from pgtorch.model.mdp import TabularMDP

_TOO_LARGE = "each update is so large that replaying would gain little"
_MOST_NUMBERS, _MOST_WORK, _EAGER_WORK = (
    200_000,
    1_000_000,
    10_000,
)  # the last two in nanoseconds; PyTorch's for each operation
_SECONDS = 0.05  # between two looks at the clock, so that Ctrl-C and checkpoints need not wait
_MOST_CHANGES = 3  # at yields in a row, past which recording again costs more than replaying gains


def _watch(learner: Learner) -> Watch:
    parts = {name: getattr(learner, name) for name in ("policy", "metric", "estimator", "update")}
    return Watch(parts | {"a global hook": global_hooks()}, (TabularMDP, gymnasium.Env))


def why_eager(mdp: Any, learner: Learner) -> str:
    """Why this run is not replayed by default, or nothing if it is. It tries an update on a copy."""
    parameters = learner.parameters()
    if not IS_FAST:
        return "the kernels are switched off"
    if not isinstance(mdp, TabularMDP):
        return "there is no model"
    if len(mdp.pair) + sum(parameter.numel() for parameter in parameters) > _MOST_NUMBERS:
        return _TOO_LARGE
    if any(parameter.dtype != torch.float64 or not parameter.is_cpu for parameter in parameters):
        return "the parameters are not float64 on the CPU"
    if own := _watch(learner).own:
        return f"{own[0]} is your own code, which is replayed only if you ask"
    if "step" in getattr(learner.update, "__dict__", {}):
        return "a scheduler changes the optimiser"
    try:
        with torch.random.fork_rng([]):
            trial = Replay(mdp, copy.deepcopy(learner, {id(mdp): mdp, id(learner.metric): learner.metric}))
            program = trial.record(0)
    except CannotReplay as reason:
        return str(reason)
    return _TOO_LARGE if program.work > _MOST_WORK + _EAGER_WORK * program.length else ""


class Replay:
    """One learner's updates. It records each of them until the next is sure to be the same."""

    def __init__(self, mdp: Any, learner: Learner) -> None:
        self.mdp, self.learner = mdp, learner
        self.number, self.env_steps = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.int64)
        self.is_steady = False
        self._identities: list[Any] = []  # of the recordings since the last change

    def has_changed(self) -> bool:
        """Whether the user has changed anything that was recorded."""
        if not self._identities or (self._parts.holds() and self.program.holds()):
            return False
        self.is_steady, self._identities = False, []
        return True

    def _update(self, is_first: bool) -> Record:
        self.number += 1
        record = measure(self.mdp, self.learner, self.number)
        step(self.learner, record, is_first)
        if isinstance(record.env_steps, Tensor) or record.env_steps:
            self.env_steps += record.env_steps
        return record

    def record(self, number: int) -> Program:
        """Record update `number`, and leave the tensors as they were before it."""
        before = _watch(self.learner)
        recorder = Recorder()
        self.number.fill_(number - 1)
        try:
            self._record = recorder.record(partial(self._update, number == 0))
            self._parts = _watch(self.learner)
        finally:
            recorder.undo()
        changed, carried = before.changes(self._parts, lambda tensor: place_of(tensor) in recorder.made)
        self._gradients = [(parameter, parameter.grad) for parameter in self.learner.parameters()]
        shown = [tensor for tensor in self._parts.values.values() if isinstance(tensor, Tensor)]
        _mapped((self._record.pi, self._record.gradient, self._record.estimate, self._gradients), shown.append)
        self.program = Program(recorder, shown, carried)
        is_repeated = self._identities[-1:] == [self.program.identity]
        if changed and self._identities:  # the first update may set state up
            raise CannotReplay(f"{changed[0]} changes from update to update. Keep it in a tensor, or use record.update")
        if len(self._identities) > 1 and not is_repeated:
            raise CannotReplay(self.program.difference(self._identities[-1]))
        self.is_steady = not changed and (is_repeated or not self._parts.own)
        self._identities.append(self.program.identity)
        return self.program

    def run(self, first: int, count: int) -> None:
        """Make `count` updates. Until it is steady, that must be one."""
        if not self.is_steady:
            self.record(first).run_first()
            return
        self.number.fill_(first - 1)
        self.program.run(count)

    def latest(self, number: int) -> Record:
        """The last update's record, which later ones will not overwrite."""
        self.learner.env_steps += int(self.env_steps)
        self.env_steps.zero_()
        for parameter, gradient in self._gradients:
            parameter.grad = _mapped(gradient, _copy)
            torch.autograd.graph.increment_version(parameter)  # so that autograd notices a graph that is out of date
        record, found = self._record, self._record.estimate
        logged = {
            name: own.item() if isinstance(own, Tensor) else _mapped(own, _copy) for name, own in found.logged.items()
        }
        advantages, occupancy, samples = _mapped((found.advantages, found.occupancy, found.samples), _copy)
        estimate = Estimate(_copy(found.objective), int(found.env_steps), advantages, occupancy, samples, logged)
        tensors = _copy(record.pi), _copy(record.gradient)
        return Record(number, *tensors, estimate, record.metric, record.mdp, record.is_exact, compiled=True)


class Replays:
    """The replays of learners that differ only in their state."""

    def __init__(self, mdp: Any, learners: Sequence[Learner], compile: bool | None) -> None:
        self.mdp = mdp
        self.compile = compile
        self.replays = [Replay(mdp, learner) for learner in learners]
        self._is_used: bool | None = compile
        self._changes, self._stride = 0, 16

    def are_used(self) -> bool:
        """Whether the next update is replayed."""
        if self._is_used is False:
            return False
        has_changed = any([replay.has_changed() for replay in self.replays])
        self._changes = self._changes + 1 if has_changed else 0
        if self.compile is None and (has_changed or self._is_used is None):
            self._is_used = self._changes < _MOST_CHANGES and not why_eager(self.mdp, self.replays[0].learner)
        return bool(self._is_used)

    def advance(self, first: int, wanted: int) -> list[Record]:
        """Make the updates from `first` up to at most `wanted`, and give the last one's records."""
        is_steady = all(replay.is_steady for replay in self.replays)
        began = time.perf_counter()
        count = min(wanted - first + 1, self._stride, self.replays[0].program.reach) if is_steady else 1

        def task(start: int, stop: int) -> None:
            for replay in self.replays[start:stop]:
                if loop := one_step_loop(self.mdp, replay.learner):
                    loop.run(replay.run, first, count)
                else:
                    replay.run(first, count)

        try:
            spread(task, len(self.replays), count * self.replays[0].program.work if is_steady else 0)
        except CannotReplay as reason:
            raise InputError(f"this update cannot be replayed: {reason}. Or leave out compile.") from None
        if is_steady:
            self._stride = max(1, min(8 * self._stride, int(count * _SECONDS / (time.perf_counter() - began))))
        return [replay.latest(first + count - 1) for replay in self.replays]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """The same structure, with `function` of each tensor in it."""
    if value is None or isinstance(value, Tensor):
        return value if value is None else function(value)
    if isinstance(value, dict):
        return {key: _mapped(inner, function) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_mapped(inner, function) for inner in value])
    if isinstance(value, partial):
        return partial(value.func, *_mapped(value.args, function), **_mapped(value.keywords, function))
    if _holds_tensors(value):
        twin = copy.copy(value)
        vars(twin).update(_mapped(vars(value), function))
        return twin
    return value


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(inner, Tensor) for inner in getattr(value, "__dict__", {}).values())

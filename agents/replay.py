"""When a run is replayed, and how its replay stays true to the parts' Python state."""

import copy
import io
import logging
import math
import pickle
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._fast.replay.program import UNSEEN_WRITE, Program
from pgtorch._fast.replay.recorder import Recording, place_of
from pgtorch._runtime.compiled import IS_FAST
from pgtorch._runtime.hooks import global_hooks
from pgtorch._runtime.recording import CannotReplay
from pgtorch._runtime.threads import spread, thread_count
from pgtorch._runtime.watch import Watch
from pgtorch.agents.estimators.actor_critic import ActorCritic
from pgtorch.agents.guest import Guest, are_alike
from pgtorch.agents.learner import Learner, measure, step
from pgtorch.agents.one_step import one_step_loop
from pgtorch.agents.record import Record
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import Estimate
from pgtorch.model.lists import Models
from pgtorch.model.mdp import TabularMDP

_TOO_LARGE = "each update is so large that replaying would gain little"
_FROZEN = "something that it took for a constant has changed, such as a tensor that was given to an objective"
_SAMPLE = "Draw random numbers only by `sample`"
_MOST_NUMBERS, _MOST_WORK, _EAGER_WORK = (
    200_000,
    1_000_000,
    10_000,
)  # the last two in nanoseconds; PyTorch's for each operation
_SECONDS = 0.05  # between two looks at the clock, so that Ctrl-C and checkpoints need not wait
_RECORDING_WORK = 20_000_000  # nanoseconds
_PYTHON_WORK = 100_000  # likewise, of the Python around each replay, for which threads only wait for each other
_MOST_CHANGES = 3  # at yields in a row, past which recording again costs more than replaying gains


class OwnCode(CannotReplay):
    """Only `compile=True` replays a user's own code."""


def _watch(**parts: object) -> Watch:
    """A model never changes, and any use of a file or a log is among the `outside_calls`."""
    return Watch(parts, (TabularMDP, Models, io.IOBase, logging.Logger))


def _numpys_generator() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))


def _check_it_pays(mdp: Any, learner: Learner) -> None:
    """Raise the reason, if one is known without a recording, why this run is not replayed by default."""
    parameters = learner.parameters()
    if not isinstance(mdp, TabularMDP | Models):
        raise CannotReplay("there is no model")
    if isinstance(mdp, TabularMDP) and len(mdp.pair) + sum(map(Tensor.numel, parameters)) > _MOST_NUMBERS:
        raise CannotReplay(_TOO_LARGE)
    if any(parameter.dtype != torch.float64 or not parameter.is_cpu for parameter in parameters):
        raise CannotReplay("the parameters are not float64 on the CPU")
    if "step" in getattr(learner.update, "__dict__", {}):
        raise CannotReplay("a scheduler changes the optimiser")


class Replay:
    """One learner's updates. It records each of them until the next is sure to be the same.

    Unless the replay `is_asked` for, it also refuses a user's own code, and a run that would gain little.
    """

    program: Program
    _parts: Watch  # as the last recording left them

    def __init__(self, mdp: Any, learner: Learner, is_asked: bool) -> None:
        self.mdp, self.learner, self.is_asked = mdp, learner, is_asked
        self.number, self.env_steps = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.int64)
        self.is_steady = False  # whether the program makes all later updates too
        self.is_trusted = False  # whether one recording is enough, as its parts are built in
        self._identities: list[Any] = []  # of the recordings since the last change
        self._has_set_up = False  # whether the last recording changed any Python state
        self._before: Watch | None = None  # the parts, between a recording and its first replay
        self.host = self  # whose program makes its updates
        self._guest: Guest | None = None
        self._is_portable = False  # whether the recording shows all that the update took from its own seed

    def has_changed(self) -> bool:
        """Whether the user has changed anything that was recorded."""
        if not self._identities and not self._guest:
            return False
        if self.host._identities and self._parts.holds() and (self._guest or self.program).holds():
            return False
        self.is_steady, self._identities, self._guest = False, [], None
        return True

    def join(self, host: "Replay") -> bool:
        """Use the recording that `host` has just made, if it is sure to be the one that this would make."""
        if not (host.is_trusted and host._is_portable):
            return False
        self._before = parts = self._watch_parts()
        if host._before and host._has_set_up:  # this update sets state up
            if not are_alike(parts, host._before, host.program):
                return False
            if isinstance(agent := self.learner.estimator, ActorCritic):  # whose first state is drawn
                trace = agent.trace(self.learner.metric)
                agent.members_for(self.mdp, host._record.pi.shape, trace, self.learner.generator)
            parts.imitate(host._before)
            parts = self._watch_parts()
        if not are_alike(parts, host._parts, host.program):
            self.withdraw()
            return False
        self.host, self._guest, self._identities = host, Guest(parts, host._parts, host.program), []
        self._parts, self._parameters = parts, self.learner.parameters()
        self.is_trusted, self.is_steady = True, host.is_steady
        return True

    def _update(self, is_first: bool) -> Record:
        self.number += 1
        record = measure(self.mdp, self.learner, self.number)
        step(self.learner, record, is_first)
        if isinstance(record.env_steps, Tensor) or record.env_steps:
            self.env_steps += record.env_steps
        return record

    def _watch_parts(self) -> Watch:
        parts = {name: getattr(self.learner, name) for name in ("policy", "metric", "estimator", "update", "generator")}
        return _watch(**parts, mdp=self.mdp, global_hooks=global_hooks(), default_generator=torch.default_generator)

    def record(self, number: int) -> None:
        """Record update `number` and check it, and leave the tensors as they were before it."""
        if not self.is_asked:
            _check_it_pays(self.mdp, self.learner)
        before = self._watch_parts()
        if before.own and not self.is_asked:
            raise OwnCode(f"{before.own[0]} is your own code, which is replayed only if you ask")
        if before.unreadable:
            raise CannotReplay(f"the state of {before.unreadable[0]} cannot be read, so a replay could freeze it")
        self._before, self.host, self._guest = before, self, None
        self.number.fill_(number - 1)
        if self._identities:
            self.is_steady = self._record_again(number, before)
        else:
            changed = self._record_update(number, before)
            self._has_set_up = bool(changed)
            self.is_trusted = not self._parts.own
            self.is_steady = self.is_trusted and self._is_only_set_up(changed, before)
        self._identities.append(self.program.identity)
        self._loop = one_step_loop(self.mdp, self.learner, self._parts) if self.is_trusted else None

    def _is_only_set_up(self, changed: list[str], before: Watch) -> bool:
        """Whether our own methods have only filled in their state, which they do unrecorded.

        The first step of one of PyTorch's optimisers is unlike the rest.
        """
        ours = ("estimator",) if isinstance(self.learner.update, torch.optim.Optimizer) else ("estimator", "update")
        kept = [before.values[name] for name in changed if name in before.values and name in self._parts.values]
        return all(name.startswith(ours) for name in changed) and all(value == repr(None) for value in kept)

    def _record_again(self, number: int, before: Watch) -> bool:
        """Whether later updates will be the same. Only the first may set state up, or differ from the next."""
        expected = None if self._has_set_up or self.is_trusted else self.program.preview()
        self._has_set_up, generator = False, _numpys_generator()
        changed = self._record_update(number, before)
        if _numpys_generator() != generator:
            raise CannotReplay(f"it draws from NumPy's global generator. {_SAMPLE}")
        if changed:
            raise CannotReplay(f"{changed[0]} changes from update to update. Keep it in a tensor, or use record.update")
        if self._identities[-1] != self.program.identity and len(self._identities) > 1:
            raise CannotReplay(self.program.difference(self._identities[-1]))
        is_repeated = expected is not None and self._identities[-1] == self.program.identity
        if is_repeated and self.program.preview() != expected:
            raise CannotReplay(_FROZEN)
        return is_repeated or self.is_trusted

    def _record_update(self, number: int, before: Watch) -> list[str]:
        """Make the program, and give the names of the Python state that the update changed."""
        recording = Recording()
        contents = before.contents()
        try:
            with before.outside_calls(is_watched=bool(self._identities)) as calls:  # setting up may read a file
                self._record = record = recording.record(partial(self._update, number == 0))
            if calls:
                raise CannotReplay(f"{calls[0]}, whose result a replay would freeze. {_SAMPLE}")
            self._parts = before if before.holds() else self._watch_parts()
            changed, carried = before.changes(self._parts, lambda tensor: place_of(tensor) in recording.made)
            self._parameters = self.learner.parameters()
            self._gradients = [parameter.grad for parameter in self._parameters]
            self._sampled = _watch(samples=record.samples).tensors.values()
            results = _watch(results=(record.pi, record.gradient, record.estimate, self._gradients))
            self.program = Program(recording, [*self._parts.tensors.values(), *results.tensors.values()], carried)
            members = len(self.mdp) if isinstance(self.mdp, Models) else 1  # PyTorch would loop over them
            if not self.is_asked and self.program.work > members * _MOST_WORK + _EAGER_WORK * self.program.length:
                raise CannotReplay(_TOO_LARGE)
            self.program.check()
        finally:
            recording.undo()
        undone = before.contents()
        if unseen := [name for name in before.tensors if undone[name] != contents[name]]:
            raise CannotReplay(f"{unseen[0]} {UNSEEN_WRITE}")
        in_view = {*map(place_of, [*self._parts.tensors.values(), self.number, self.env_steps])}
        has_drawn = before.has_drawn() and not isinstance(self.learner.estimator, ActorCritic)
        self._is_portable = self.program.state <= in_view and not (changed and (carried or has_drawn))
        return changed

    def withdraw(self) -> None:
        """Take back the Python state that a recording has set up, so that PyTorch can make that update."""
        if self._before:
            self._before.restore()

    def run(self, first: int, count: int) -> Record:
        """Make `count` updates, and give the last one's record. After a recording that is one, and the host's first."""
        host, self._before = self.host, None
        with self._guest.seated() if self._guest else nullcontext():
            if host._loop:
                self.learner.env_steps += host._loop.run(host._replay, first, count)
            else:
                host._replay(first, count)
            return self._latest(first + count - 1)

    def _replay(self, first: int, count: int) -> None:
        self.number.fill_(first - 1)
        self.program.run(count)

    def _latest(self, number: int) -> Record:
        """The last update's record, which later ones will not overwrite."""
        host = self.host
        if steps := int(host.env_steps):
            self.learner.env_steps += steps
            host.env_steps.zero_()
        for parameter, gradient in zip(self._parameters, host._gradients, strict=True):
            parameter.grad = _copied(gradient)
            torch.autograd.graph.increment_version(parameter)  # so that autograd notices a graph that is out of date
        record, found = host._record, host._record.estimate
        logged = {name: own.item() if isinstance(own, Tensor) else _copied(own) for name, own in found.logged.items()}
        advantages, occupancy = _copied(found.advantages), _copied(found.occupancy)
        if (samples := found.samples) is not None:
            samples = copy.deepcopy(samples, {id(self.mdp): self.mdp} | {id(x): _copy(x) for x in host._sampled})
        estimate = Estimate(_copy(record.objective), int(found.env_steps), advantages, occupancy, samples, logged)
        tensors = _copy(record.pi), _copy(record.gradient)
        return Record(number, *tensors, estimate, self.learner.metric, record.mdp, record.is_exact, compiled=True)


class Replays:
    """The replays of learners that differ only in their state, up to their `last` update."""

    def __init__(self, mdp: Any, learners: Sequence[Learner], compile: bool | None, last: int) -> None:
        self.compile, self.last = compile, last
        self.replays = [Replay(mdp, learner, bool(compile)) for learner in learners]
        #: Why the updates are not replayed, from the moment that is known.
        self.reason: CannotReplay | None = None
        if compile is False or not IS_FAST:
            self.reason = CannotReplay("--no-compile was given" if IS_FAST else "the kernels are switched off")
        self._changes, self._stride = 0, 16
        self._is_recorded = False  # whether the next update has just been

    def prepare(self, number: int) -> bool:
        """Record update `number` where that is needed, and say whether it will be replayed."""
        if self.reason:
            return False
        has_changed = any([replay.has_changed() for replay in self.replays])
        self._changes = self._changes + 1 if has_changed else 0
        is_last = number == self.last
        unsure = [replay for replay in self.replays if not replay.is_steady or (is_last and not replay.is_trusted)]
        self._is_recorded = bool(unsure)
        try:
            if self._changes >= _MOST_CHANGES and not self.compile:
                raise CannotReplay("the parts are changed at every update")
            self._record(unsure, number)
        except Exception as reason:  # if it is not the recording's fault, PyTorch will raise it too
            if self.compile and isinstance(reason, CannotReplay):
                raise InputError(f"this update cannot be replayed: {reason}. Or leave out compile.") from None
            if self.compile:
                raise
            self.reason = reason if isinstance(reason, CannotReplay) else CannotReplay(f"recording raised {reason!r}")
            for replay in reversed(unsure):
                replay.withdraw()
        return not self.reason

    def _record(self, replays: list[Replay], number: int) -> None:
        """Seeds share a recording, and so a thread. A long run is worth a recording for each thread."""
        room = 0
        for previous, replay in zip([*replays[:1], *replays], replays, strict=False):
            if room and replay.join(previous.host):
                room -= 1
                continue
            replay.record(number)
            work = len(replays) * (self.last - number) * replay.program.work * replay.is_steady
            room = math.ceil(len(replays) / min(thread_count(), 1 + work // _RECORDING_WORK)) - 1

    def advance(self, first: int, wanted: int) -> list[Record]:
        """Make the updates from `first` up to at most `wanted`, and give the last one's records."""
        program = self.replays[0].program
        began = time.perf_counter()
        if not all(replay.is_trusted for replay in self.replays):
            wanted = min(wanted, self.last - 1)  # as the last is recorded again
        count = 1 if self._is_recorded else min(wanted - first + 1, self._stride, program.reach)

        hosts = [replay for replay in self.replays if replay.host is replay]
        records = {}

        def task(start: int, stop: int) -> None:
            own = set(hosts[start:stop])
            records.update({replay: replay.run(first, count) for replay in self.replays if replay.host in own})

        work = 0 if self._is_recorded else max(0, count * program.work - _PYTHON_WORK)
        spread(task, len(hosts), work * len(self.replays) / len(hosts))
        if not self._is_recorded:
            self._stride = max(1, min(8 * self._stride, int(count * _SECONDS / (time.perf_counter() - began))))
        return [records[replay] for replay in self.replays]


def _copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _copied(value: Any) -> Any:
    """A copy of a tensor, or of a function with the tensors that it will be given. Anything else is itself."""
    if isinstance(value, partial):
        return partial(value.func, *map(_copied, value.args), **{k: _copied(v) for k, v in value.keywords.items()})
    return _copy(value) if isinstance(value, Tensor) else value

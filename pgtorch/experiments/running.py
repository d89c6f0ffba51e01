"""Carrying out runs: the training loop for a group of seeds, with what it yields logged and saved."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

from pgtorch._runtime.threads import serial_torch
from pgtorch.agents.learner import Learner, check_finite, measure
from pgtorch.agents.loop import Announce, learn
from pgtorch.agents.record import Record
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError, RunError
from pgtorch.experiments.diagnostics import Row, Truth, own_columns, rows_of, truth_of
from pgtorch.experiments.parts import build, build_learner, part_of, resolve, seeded
from pgtorch.experiments.records import checkpoint, folder
from pgtorch.experiments.resuming import restore, state_of
from pgtorch.experiments.settings import Settings
from pgtorch.experiments.writer import RunWriter, is_pictured
from pgtorch.objectives.optimum import optimum
from pgtorch.objectives.protocol import knows

CHECKPOINT_SECONDS = 3.0
_GROUP_SIZE = 64
_GROUP_PAIRS = 20_000_000  # a group of large policies is smaller
_WAITING_NUMBERS, _WAITING_SECONDS = 30_000, 0.1


class Progress(NamedTuple):
    done: int  # updates, summed over the seeds
    rows: Callable[[], list[Row]]  # the latest of each seed in the current group


def dry_run(settings: Settings, world: World, seeds: int) -> Settings:
    """Resolve the settings and try one update, so that bad input fails before any folder exists."""
    settings = resolve(settings, world)
    if world.barren and ":" not in settings.metric and not settings.entropy and not settings.kl:
        raise InputError(world.barren)
    folder.config_text(settings)
    learner = build_learner(settings, world)
    (record,), *_ = learn(world.mdp, [learner], 0, 3 if settings.compile else 1, compile=bool(settings.compile))
    if record.pi.shape[-2:] != world.shape or (record.objective.numel() > 1 and record.pi.ndim > 2):
        raise InputError(f"the policy must give pi of shape {list(world.shape)}, not {list(record.pi.shape)}.")
    own_columns(record.logged)
    checkpoint.encode(state := state_of(learner, settings))
    if seeds > 1 and not settings.own_parts() and torch.equal(state["generator"], seeded(settings.seed).get_state()):
        warnings.warn("exact gradients from init_scale = 0 make every seed the same run.", stacklevel=1)
    return settings


@serial_torch()
@torch.no_grad()
def best_value(settings: Settings, world: World) -> float | None:
    metric = build(settings, "metric")
    return optimum(world.mdp, metric).value if world.mdp and knows(metric, "optimum") else None


def train(
    runs: Mapping[Path, Settings], world: World, best: float | None, stop: Callable[[], bool], announce: Announce = id
) -> Iterator[Progress]:
    """Start or resume the runs in these folders, which differ only in their seeds, and yield as they go.

    Once `stop()` is true, it saves each run and ends. `announce` is that of `learn`.
    """
    shared = next(iter(runs.values()))
    tables = (shared.time_limit or 1) if part_of(shared, "policy").is_timed else 1
    size = max(1, min(_GROUP_SIZE, _GROUP_PAIRS // (tables * math.prod(world.shape))))
    items = list(runs.items())
    done = 0
    try:
        for index in range(0, len(items), size):
            with ExitStack() as locks, serial_torch():
                # Seeds that were killed between two of their checkpoints are at different updates.
                groups: dict[int, _Group] = {}
                for path, settings in items[index : index + size]:
                    locks.enter_context(folder.opened(path, settings, world))
                    learner = build_learner(settings, world)
                    first = restore(learner, path, settings, world, best)
                    group = groups.setdefault(first, _Group(settings, world, best, first))
                    group.learners.append(learner)
                    group.writers.append(RunWriter(path, settings, world, first))
                for group in groups.values():
                    for updates in group.train(stop, announce, pictured=not done):
                        yield Progress(done + len(group.learners) * updates, group.rows)
                    if stop():
                        return
                    done += len(group.learners) * group.settings.updates
    except OSError as error:
        raise RunError(
            f"cannot write the run: {error}. Its last checkpoint stays, and --resume goes on from it."
        ) from error


class _Group:
    """Seeds that have made the same number of `updates`, and go on together."""

    def __init__(self, settings: Settings, world: World, best: float | None, updates: int) -> None:
        self.settings, self.mdp, self.best, self.updates = settings, world.mdp, best, updates
        self.is_exact = part_of(settings, "gradient").is_exact
        self.learners: list[Learner] = []
        self.writers: list[RunWriter] = []
        self._waiting: list[tuple[Record, Truth | None, int, Row]] = []
        self._due = 0.0

    def train(self, stop: Callable[[], bool], announce: Announce, pictured: bool) -> Iterator[int]:
        """Yield the updates made so far. Drawing each seed as it goes would outweigh training, so one is `pictured`."""
        for writer in self.writers:
            writer.begin()
        if self.settings.record == "full":
            self._save()
        try:
            truths = self._truths()
            saved = time.monotonic()
            last, compile = self.settings.updates, self.settings.compile
            for records in learn(self.mdp, self.learners, self.updates, last, self._wanted, compile, announce):
                number = records[0].update
                self.updates = number + 1
                if folder.next_logged(number) == number:
                    self._log(records, truths, applied=True)
                if pictured and is_pictured(number):
                    self.writers[0].draw(number, records[0].pi)
                yield number
                if stop() or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    self._save()
                    saved = time.monotonic()
                    if stop():
                        return
                truths = self._truths()
            if self.settings.record == "full":
                self._save()  # before the last measurement draws random numbers, so that a longer run draws the same
            records = [measure(self.mdp, learner, self.updates) for learner in self.learners]
            self._log(records, truths, applied=False)
        except (InputError, RunError) as error:
            self.rows()
            for writer in self.writers:
                writer.flush()
            comfort = " The last checkpoint stays." if self.settings.record == "full" else ""
            raise RunError(f"{error}{comfort}") from error
        self.rows()
        for writer, record in zip(self.writers, records, strict=True):
            writer.finish(record.pi, self.best, record.metric)
        yield self.updates

    def _wanted(self, number: int) -> int:
        """The next logged update or, for its truth, the one before."""
        logged = folder.next_logged(number)
        return logged if self.is_exact else max(logged - 1, number)

    def _truths(self) -> list[Truth | None]:
        """What the next update's estimates will be judged against, if they are sampled and will be logged."""
        logged = self.updates in (folder.next_logged(self.updates), self.settings.updates)
        if not logged or self.mdp is None or self.is_exact:
            return [None] * len(self.learners)
        self._check_finite()
        return [truth_of(self.mdp, learner) for learner in self.learners]

    def _log(self, records: list[Record], truths: list[Truth | None], applied: bool) -> None:
        """Rows are far cheaper to work out many at a time, so those of quick updates wait for more."""
        for learner, record, truth in zip(self.learners, records, truths, strict=True):
            steps = learner.env_steps - applied * int(record.env_steps)
            self._waiting.append((record, truth, steps, own_columns(record.logged)))
        if len(self._waiting) * records[0].pi.numel() > _WAITING_NUMBERS or time.monotonic() > self._due:
            self.rows()

    def rows(self) -> list[Row]:
        """Log all that is waiting, and give each seed's latest row."""
        if self._waiting:
            records, truths, steps, logged = zip(*self._waiting, strict=True)
            rows = rows_of(records, truths, self.settings, self.best)
            for writer, record, count, row, own in zip(cycle(self.writers), records, steps, rows, logged):
                writer.log(record.update, count, row | own)
        self._waiting, self._due = [], time.monotonic() + _WAITING_SECONDS
        return [row for writer in self.writers for row in writer.metrics.rows[-1:]]

    def _check_finite(self) -> None:
        for learner in self.learners:
            check_finite(learner.policy(), "policy", self.updates)

    def _save(self) -> None:
        self._check_finite()  # never replace a good checkpoint with a diverged one
        self.rows()
        for writer, learner in zip(self.writers, self.learners, strict=True):
            writer.save(self.updates, state_of(learner, writer.settings))

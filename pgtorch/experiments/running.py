"""Carrying out runs: the loop of `ascend` for a team of seeds, with logs and checkpoints between its steps."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from pgtorch._runtime.threads import serial_torch
from pgtorch.agents.loop import Record, measure
from pgtorch.agents.team import Team
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError, RunError
from pgtorch.experiments.diagnostics import is_pictured, rows_of
from pgtorch.experiments.parts import build_learner, metric_of, resolve
from pgtorch.experiments.writer import RunWriter
from pgtorch.metrics import Metric
from pgtorch.objectives.iteration import optimum
from pgtorch.records import checkpoint, folder
from pgtorch.records.settings import Settings

CHECKPOINT_SECONDS = 3.0
TEAM_SIZE = 64
_TEAM_PAIRS = 20_000_000  # a team of large policies is smaller


class Progress(NamedTuple):
    done: int  # updates, summed over the seeds
    rows: list[dict[str, Any]]  # the latest of each seed in the current team


def _measure(team: Team, world: World, metric: Metric, update: int) -> Record:
    return measure(world.mdp, team, metric, team.estimate, team.generators, update)


def dry_run(settings: Settings, world: World) -> Settings:
    """Resolve the settings and try one update, so that bad input fails before any folder exists."""
    settings = resolve(settings, world)
    folder.config_text(settings)
    team = Team([build_learner(settings, world)])
    team.step(team.shares(_measure(team, world, metric_of(settings), 0)))
    checkpoint.encode(team.learners[0].state_dict())
    return settings


@serial_torch()
def best_value(settings: Settings, world: World) -> float | None:
    return None if world.mdp is None else optimum(world.mdp, metric_of(settings)).value


def train(
    runs: Mapping[Path, Settings], world: World, best: float | None, stop: Callable[[], bool]
) -> Iterator[Progress]:
    """Start or resume the runs in these folders, which differ only in their seeds.

    It yields after each update. Once `stop()` is true, it saves each run and ends.
    """
    size = max(1, min(TEAM_SIZE, _TEAM_PAIRS // (world.shape[0] * world.shape[1])))
    items, done = list(runs.items()), 0
    try:
        for first in range(0, len(items), size):
            with ExitStack() as locks, serial_torch():
                writers = []
                for path, settings in items[first : first + size]:
                    locks.enter_context(folder.locked(path))
                    writers.append(RunWriter(path, settings, world, build_learner(settings, world), best))
                # Seeds that were killed between two of their checkpoints are at different updates.
                for update in sorted({writer.update for writer in writers}, reverse=True):
                    team = [writer for writer in writers if writer.update == update]
                    writers = [writer for writer in writers if writer.update < update]
                    yield from _train_team(team, world, best, done, stop)
                    if stop():
                        return
                    done += len(team) * team[0].settings.updates
    except OSError as error:
        raise RunError(
            f"cannot write the run: {error}. Its last checkpoint stays, and --resume goes on from it."
        ) from error


def _train_team(
    writers: list[RunWriter], world: World, best: float | None, done: int, stop: Callable[[], bool]
) -> Iterator[Progress]:
    settings, team = writers[0].settings, Team([writer.learner for writer in writers])
    metric, saved = metric_of(settings), time.monotonic()
    rows: list[dict[str, Any]] = []

    def observe(update: int, logged: bool) -> tuple[list[Record], list[dict[str, Any]]]:
        try:
            record = _measure(team, world, metric, update)
        except (InputError, RunError) as error:
            for writer in writers:
                writer.flush()
            kept = " The last checkpoint stays." if settings.record == "full" else ""
            raise RunError(f"{error}{kept}") from error
        shares, steps = team.shares(record), [writer.env_steps for writer in writers]
        return shares, rows_of(team, record, shares, settings, best, steps) if logged else []

    def save() -> None:
        if not team().isfinite().all():  # never replace a good checkpoint with this one
            observe(writers[0].update, False)
        for writer in writers:
            writer.save()

    for writer in writers:
        writer.begin()
    for update in range(writers[0].update, settings.updates):
        shares, new = observe(update, folder.is_logged(update))
        for writer, row in zip(writers, new, strict=False):
            writer.log(row)
        if is_pictured(update) and not done:  # drawing every seed as it goes would outweigh their training
            writers[0].draw(shares[0].pi)
        team.step(shares)
        for writer, share in zip(writers, shares, strict=True):
            writer.update, writer.env_steps = update + 1, writer.env_steps + share.env_steps
        if time.monotonic() - saved > CHECKPOINT_SECONDS:
            save()
            saved = time.monotonic()
        yield Progress(done + len(writers) * (update + 1), rows := new or rows)
        if stop():
            save()
            return
    if settings.record == "full":
        save()  # before the last measurement draws random numbers, so that a longer run draws the same ones
    shares, rows = observe(settings.updates, True)
    for writer, share, row in zip(writers, shares, rows, strict=True):
        writer.finish(share.pi, row, best)
    yield Progress(done + len(writers) * settings.updates, rows)

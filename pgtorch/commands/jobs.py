"""What a sweep's workers do."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from pgtorch._runtime.disk import replacing
from pgtorch.commands.cli import announcing_compilation
from pgtorch.commands.report import warn_if_blind
from pgtorch.commands.stopping import StopRequest, stop_requests
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError, RunError
from pgtorch.experiments.overriding import with_own_defaults
from pgtorch.experiments.parts import build, named_world, resolve
from pgtorch.experiments.plugins import code_digest
from pgtorch.experiments.records import folder
from pgtorch.experiments.reference import with_reference
from pgtorch.experiments.running import best_value, dry_run, train
from pgtorch.experiments.saved import same_world
from pgtorch.experiments.settings import Settings
from pgtorch.experiments.study import Combination
from pgtorch.experiments.writer import fingerprint
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.protocol import knows, returns_of

Runs: TypeAlias = dict[Path, Settings]
#: Each run's summary, or why it failed.
Outcomes: TypeAlias = dict[Path, dict[str, Any] | str]
Files: TypeAlias = dict[str, bytes]


def _failure(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"


def check(combination: Combination, out: Path) -> tuple[Runs, Outcomes, list[str]]:
    """A combination's runs that are left, the results of those that have finished, and any warnings."""
    asked = combination.settings
    try:
        with announcing_compilation(), warnings.catch_warnings(record=True) as caught:
            world = named_world(asked)
            if world.env_kwargs != asked.env_kwargs:
                raise InputError("map_name=None would draw another map for each run. Give the map as desc.")
            asked = with_reference(with_own_defaults(asked, combination.asked), world, combination.seeds)
            try:
                dry_run(asked, world, len(combination.seeds))
            except InputError:
                raise
            except Exception:
                pass  # not the settings' fault: the runs will fail by themselves, and the rest go on
            metric = build(asked, "metric")
            if knows(metric, "returns") and returns_of(metric).gamma == 1:
                warn_if_blind(asked, world, best_value(asked, world))
        left, finished = Runs(), Outcomes()
        for path, settings in replace(combination, settings=resolve(asked, world)).runs(out).items():
            summary = folder.read_summary(path) or {}
            if (path / folder.CONFIG).exists() and (other := _difference(path, summary, settings, world)):
                raise InputError(f"{path} holds a run with another {other}. Choose another --out.")
            if summary and summary["updates"] == settings.updates:
                finished[path] = summary
            else:
                left[path] = settings
    except InputError as error:
        raise InputError(f"with {combination.label}: {error}" if combination.axes else str(error)) from None
    return left, finished, [str(warning.message) for warning in caught]


def _difference(path: Path, summary: dict[str, Any], settings: Settings, world: World) -> str | None:
    """The first thing that tells the run in `path` from the one that is wanted."""
    stored = folder.read_config(path)
    if key := stored.difference(settings) or ("updates" if stored.updates > settings.updates else None):
        return key
    if world.mdp is not None and summary.get("world") != fingerprint(world):
        if saved := folder.read_world(path):
            is_same = same_world(saved, world.mdp)
        else:
            is_same = "world" not in summary and folder.history_fits(path, best_value(settings, world))
        if not is_same:
            return "world"
    return None if summary.get("code") in (None, code_digest(settings)) else "version of your module"


def run(runs: Runs, stop: StopRequest, shipped: TabularMDP | None = None) -> Outcomes:
    """Train seeds as one batch. If that fails, try each alone, so that one failure costs one run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # `check` has reported them
            settings = next(iter(runs.values()))
            world = World.of(shipped, settings.env_kwargs) if shipped else named_world(settings)
            for _ in train(runs, world, best_value(settings, world), stop):
                pass
        return {path: folder.read_summary(path) or {} for path in runs}
    except Exception as error:  # a user's own estimator may raise anything
        if len(runs) == 1:
            return dict.fromkeys(runs, _failure(error))
        return {path: run({path: each}, stop, shipped)[path] for path, each in runs.items()}


def pack(path: Path) -> Files:
    return {file.name: file.read_bytes() for file in path.glob("[!.]*") if file.is_file()}


def unpack(path: Path, files: Files) -> None:
    """Write a run's files in the order in which a run does, so that being killed here leaves one that resumes."""
    path.mkdir(parents=True, exist_ok=True)
    order = {folder.WORLD: 0, folder.CONFIG: 1, folder.CHECKPOINT: 3, folder.SUMMARY: 4}
    (path / folder.SUMMARY).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: order.get(name, 2)):
        with replacing(path / Path(name).name) as file:
            file.write(files[name])


def run_elsewhere(
    runs: list[tuple[Settings, Files]], shipped: TabularMDP | None, halted: Callable[[], bool]
) -> list[tuple[Any, Files]]:
    """`run` on a worker that shares no disk with the submitter: each folder comes and goes as bytes."""
    torch.set_num_threads(1)
    if halted():
        return []
    with tempfile.TemporaryDirectory() as scratch, stop_requests(halted) as stop:
        local = {Path(scratch, f"seed-{settings.seed}"): settings for settings, _ in runs}
        for path, (_, files) in zip(local, runs, strict=True):
            unpack(path, files)
        outcomes = run(local, stop, shipped)
        return [(outcomes[path], pack(path)) for path in local]

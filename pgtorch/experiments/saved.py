"""Opening a saved run. That reads files only: it imports no code that the run names."""

import html
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pgtorch._runtime.compiled import Array
from pgtorch.envs.readers.labels import observation_labels
from pgtorch.envs.readers.sources import World, is_file
from pgtorch.errors import InputError, printable
from pgtorch.experiments.parts import build, named_world, part_of
from pgtorch.experiments.records import checkpoint
from pgtorch.experiments.records import folder as files
from pgtorch.experiments.settings import Settings
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import FixedPolicy
from pgtorch.objectives.protocol import Objective


@dataclass(frozen=True, repr=False)
class Run:
    """What `load_run` finds. A run recorded minimally has no world or policy, and one with no model no world."""

    config: Settings
    world: TabularMDP | None
    policy: nn.Module | None  # at the latest checkpoint
    history: dict[str, Array]  # the columns of metrics.csv
    summary: dict[str, Any] | None  # None until the run has finished
    observations: Any = None  # what each row of the policy stands for

    @property
    def _title(self) -> str:
        config = self.config
        state = "finished" if self.summary else "unfinished"
        return f"{config.env}: {config.metric} by {config.gradient} and {config.optimizer}, seed {config.seed}, {state}"

    def __repr__(self) -> str:
        known = [name for name in ("objective", "gap") if self.summary and self.summary[name] is not None]
        results = "".join(f", {name} {self.history[name][-1]:.6g}" for name in known)
        return f"Run({printable(self._title)}{results})"

    def _repr_html_(self) -> str:
        """For a notebook: what was run, and its first and last logged values."""
        rows = [("", "first", "last")] + [
            (name, f"{own[0]:.6g}", f"{own[-1]:.6g}") for name, own in self.history.items() if len(own)
        ]
        cells = "".join(f"<tr>{''.join(f'<td>{html.escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
        return f"<b>{html.escape(self._title)}</b><table>{cells}</table>"

    @property
    def metric(self) -> Objective:
        """The run's objective. If that is a user's own, reading this imports its module."""
        metric: Objective = build(self.config, "metric")
        return metric


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run's folder, whether or not the run has finished. It imports no code that the run names.

    Args:
        folder: A folder that `train`, `sweep` or a `Recorder` wrote.

    Returns:
        An object with the settings as `.config`, the MDP as `.world`, the latest `.policy`, the objective as
        `.metric`, the columns of metrics.csv as `.history`, the final results as `.summary`, and as `.observations`
        what each row of the policy stands for.

    Example:
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> with pg.Recorder("runs/uniform", mdp, pg.AverageReward()) as recorder:
        ...     recorder.log(pi)
        >>> pg.load_run("runs/uniform")
        Run(world.npz: reward by external and external, seed 0, finished, objective 0.75, gap 1.25)
    """
    path = Path(folder)
    config = files.read_config(path)
    world = files.read_world(path)
    policy: nn.Module | None = None
    if (path / files.CHECKPOINT).exists():
        saved = checkpoint.load(path / files.CHECKPOINT)
        if world is not None and saved.get("world") not in (None, world.fingerprint()):
            raise files.another_world(path)
        policy = stored_policy(saved, Settings().changed(saved["settings"]))
    observations: Any = files.read_observations(path)
    if observations is None and policy is not None:
        observations = np.arange(policy().shape[-2]) if world is None else world.observations
    return Run(config, world, policy, files.read_metrics(path), files.read_summary(path), observations)


def stored_policy(saved: dict[str, Any], settings: Settings) -> nn.Module:
    """The policy in a checkpoint. One that is not ours to rebuild comes as its probabilities."""
    load = part_of(settings, "policy").load
    if "pi" in saved or load is None:
        return FixedPolicy(saved["pi"])
    policy = load(saved["policy"])
    policy.load_state_dict(saved["policy"])
    return policy


def trained_policy(folder: Path) -> tuple[Run, torch.Tensor]:
    """A run that has a policy, and its `pi`."""
    run = load_run(folder)
    if run.policy is None:
        cause = "was recorded minimally" if run.config.record == "minimal" else f"has no {files.CHECKPOINT}"
        raise InputError(f"{folder} {cause}, so it holds no policy.")
    return run, run.policy().detach().double()


def world_of(folder: Path, settings: Settings, real: bool) -> World:
    """The world that a run was trained in. Only if it must be `real`, or has no model, is its environment made."""
    mdp = files.read_world(folder)
    if mdp is not None and (is_file(settings.env) or not real):
        note = (files.read_summary(folder) or {}).get("note", "")
        return replace(World.of(mdp, settings.env_kwargs), note=note)
    if mdp is None and is_file(settings.env):
        raise InputError(f"{folder} has no {files.WORLD}, and {settings.env} may have changed since the run began.")
    world = named_world(settings)
    shown = files.read_observations(folder)
    if shown and observation_labels(shown) != observation_labels(world.observations or []):
        raise InputError(f"the states of {settings.env} are no longer those in {folder / files.OBSERVATIONS}.")
    if mdp is None:
        return world
    if world.mdp is None or not same_world(mdp, world.mdp):
        raise InputError(
            f"the model in {folder / files.WORLD} is wrong for {settings.env}, or that is no longer the world "
            f"that the run was trained in. {world.note}".rstrip()
        )
    return replace(world, mdp=mdp)


def same_world(a: TabularMDP, b: TabularMDP) -> bool:
    return all(
        x.shape == y.shape and np.allclose(x, y, rtol=1e-12, atol=0) for x, y in zip(a.table, b.table, strict=True)
    )

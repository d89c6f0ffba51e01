"""A learner's state in a checkpoint, and the checks before a run goes on from one."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pgtorch._runtime.watch import Watch
from pgtorch.agents.learner import Learner
from pgtorch.agents.loop import learn
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError
from pgtorch.experiments.parts import build_learner
from pgtorch.experiments.plugins import code_digest
from pgtorch.experiments.records import checkpoint, folder
from pgtorch.experiments.settings import Settings
from pgtorch.experiments.writer import fingerprint
from pgtorch.model.mdp import TabularMDP

_SETTINGS = {"estimator": "gradient", "update": "optimizer"}  # of the parts whose setting has another name


def _parts(learner: Learner, settings: Settings) -> Iterator[tuple[str, str, Any]]:
    """Each part's name in a checkpoint, its setting, and the part."""
    for name in ("policy", "metric", "estimator", "update"):
        yield name, _SETTINGS.get(name, name), getattr(learner, name)
    if settings.loss:
        estimator: Any = learner.estimator
        yield "loss", "loss", (estimator.estimator if settings.expected else estimator).loss


def state_of(learner: Learner, settings: Settings) -> dict[str, Any]:
    assert isinstance(learner.generator, torch.Generator)
    state = {"env_steps": learner.env_steps, "generator": learner.generator.get_state()}
    state |= {name: part.state_dict() for name, _, part in _parts(learner, settings) if hasattr(part, "state_dict")}
    return state | ({"pi": learner.policy()} if ":" in settings.policy else {})  # so that it opens without its module


def restore(learner: Learner, path: Path, settings: Settings, world: World, best: float | None) -> int:
    """Bring a new learner to where its run's checkpoint left it, if it has begun. Returns the updates made."""
    begun = (path / folder.CHECKPOINT).exists() or (path / folder.SUMMARY).exists() or folder.read_metrics(path)
    if settings.record == "minimal" or not begun:
        return 0
    state = checkpoint.load(path / folder.CHECKPOINT)
    updates: int = state["updates"]
    if key := Settings().changed(state["settings"]).difference(settings):
        raise InputError(f"{key} in {path / folder.CONFIG} is no longer what the run was trained with.")
    if updates > settings.updates:
        raise InputError(f"{path} has already made {updates:,} updates, more than {settings.updates:,}.")
    if state.get("world", fingerprint(world)) != fingerprint(world):
        raise folder.another_world(path)
    if updates:
        _check_state_is_saved(path, settings, world)

    assert isinstance(learner.generator, torch.Generator)
    learner.env_steps = state["env_steps"]
    learner.generator.set_state(state["generator"])
    for name, setting, part in _parts(learner, settings):
        if name in state:
            try:
                part.load_state_dict(state[name])
            except (RuntimeError, AttributeError) as error:
                cause = " ".join(str(error).split())
                raise InputError(
                    f"{path} no longer fits its {setting} {getattr(settings, setting)}, or its {folder.WORLD}: {cause}"
                ) from None
    if updates and state.get("code") not in (None, code_digest(settings)):
        raise InputError(f"your module has been edited since {path} was trained. Undo that, or start a new run.")

    def objective() -> float:
        return learner.metric(world.mdp, learner.policy()).item()

    if "world" not in state and not folder.history_fits(path, best, updates, objective):
        raise folder.another_world(path)
    return updates


def _check_state_is_saved(path: Path, settings: Settings, world: World) -> None:
    """Refuse a part that has no `state_dict`, if two updates of a trial run change it."""
    trial = build_learner(settings, world)
    own = {getattr(settings, setting): part for _, setting, part in _parts(trial, settings)}
    unsaved = {name: part for name, part in own.items() if ":" in name and not hasattr(part, "state_dict")}
    if not unsaved:
        return
    before = Watch(unsaved, (TabularMDP,), with_caches=False).contents()
    deque(learn(world.mdp, [trial], 0, 2, compile=False), 0)
    after = Watch(unsaved, (TabularMDP,), with_caches=False).contents()
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise InputError(
            f"{changed[0]} changes as it trains, and is in no checkpoint, so {path} would go on as another run. "
            "Give that part `state_dict` and `load_state_dict`, and start again."
        )

"""Starting and resuming runs from the command line."""

import signal
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pgtorch.commands import report
from pgtorch.commands.cli import progress_bar, quoted, say, tell
from pgtorch.commands.stopping import stop_requests
from pgtorch.envs.readers.sources import World, is_file
from pgtorch.errors import InputError
from pgtorch.experiments.overriding import with_new_defaults, with_own_defaults
from pgtorch.experiments.parts import named_world, steps_env
from pgtorch.experiments.records import folder
from pgtorch.experiments.reference import with_reference
from pgtorch.experiments.running import best_value, dry_run, train
from pgtorch.experiments.saved import same_world, world_of
from pgtorch.experiments.settings import EXTERNAL, Settings, read_settings, read_toml

_NEWER = ("reset_options", "kl", "behavior", "expected")  # settings that a stored run may lack


def _world(settings: Settings, flags: dict[str, Any], config: Path | None) -> World:
    """If new runs repeat a run's `config`, a map or arrays come from that run's own copy."""
    is_same_file = is_file(settings.env) and flags.keys().isdisjoint({"env", "env_kwargs"})
    is_run = config and config.name == folder.CONFIG and (config.parent / folder.METRICS).exists()
    if config and is_run and is_same_file and (stored := folder.read_world(config.parent)):
        return World.of(stored, settings.env_kwargs)
    return named_world(settings)


def _with_defaults(settings: Settings, flags: dict[str, Any], config: Path | None, world: World) -> Settings:
    if config is None:
        return with_own_defaults(settings, flags)
    keys = {key.replace("-", "_") for key in read_toml(config)}
    # A run's config.toml lists every setting, whether or not it was asked for.
    is_resolved = all(name in keys or name.endswith("_kwargs") or name in _NEWER for name in Settings().stored())
    asked = set(flags) if is_resolved else keys.union(flags)
    settings = with_own_defaults(settings, asked, keys)
    return with_new_defaults(settings, read_settings(config), flags, is_resolved, world)


def start(settings: Settings, flags: dict[str, Any], config: Path | None, out: Path | None, seeds: int | None) -> int:
    """Begin new runs, with `settings` that came from these `flags` and this `config`."""
    if out is not None:
        folder.check_unused(out)
    world = _world(settings, flags, config)
    settings = _with_defaults(settings, flags, config, world)
    settings = with_reference(settings, world, range(settings.seed, settings.seed + (seeds or 1)))
    settings = dry_run(settings, world, seeds or 1)
    best = best_value(settings, world)
    try:
        out = out or folder.fresh_folder(f"{Path(settings.env).stem}-{settings.metric}-{settings.gradient}")
        own = range(settings.seed, settings.seed + (seeds or 0))
        runs = {out / f"seed-{seed}": replace(settings, seed=seed) for seed in own} or {out: settings}
        if seeds:
            folder.create_seeds(out, settings, own, world)
        else:
            folder.create(out, settings, world)
    except OSError as error:
        raise InputError(f"cannot start a run in {out or 'runs'}: {error.strerror}.") from None
    return _follow(runs, world, best, out)


def resume(out: Path, updates: int | None) -> int:
    if pending := folder.read_pending(out):
        settings, wanted = pending
        first = out / f"seed-{wanted[0]}"
        is_begun = (first / folder.CONFIG).exists()
        world = world_of(first, settings, real=False) if is_begun else named_world(settings)
        folder.create_seeds(out, settings, wanted, world)
    seeds = [] if (out / folder.CONFIG).exists() else [path.parent for path in out.glob(f"seed-*/{folder.CONFIG}")]
    runs = dict(sorted(((path, folder.read_config(path)) for path in seeds or [out]), key=lambda run: run[1].seed))
    updates = max(settings.updates for settings in runs.values()) if updates is None else updates
    runs = {path: replace(settings, updates=updates) for path, settings in runs.items()}
    first, settings = next(iter(runs.items()))
    if any(replace(other, seed=settings.seed) != settings for other in runs.values()):
        raise InputError(f"the runs in {out} differ in more than their seeds. Resume them one at a time.")
    if settings.optimizer == EXTERNAL:
        raise InputError(f"{first} was recorded from a loop of its own, which alone can go on with it.")
    if settings.record == "minimal":
        raise InputError(
            f"{first} was recorded minimally and has no checkpoint; --config on its {folder.CONFIG} repeats it."
        )
    world = world_of(first, settings, real=settings.sampler == "env")
    for path in list(runs)[1:]:
        if world.mdp and (own := folder.read_world(path)) and not same_world(own, world.mdp):
            raise InputError(f"{path / folder.WORLD} and {first / folder.WORLD} are not the same world.")
    return _follow(runs, world, best_value(settings, world), out)


def _follow(runs: dict[Path, Settings], world: World, best: float | None, out: Path) -> int:
    settings = next(iter(runs.values()))
    say(report.heading(settings, world, len(runs), steps_env(settings, world)))
    report.warn_if_blind(settings, world, best)
    total = len(runs) * settings.updates
    say_once = cache(say)  # each group of seeds chooses its loop
    with stop_requests() as stop, progress_bar(total, "updates") as show:
        try:
            for progress in train(runs, world, best, stop, lambda reason: say_once(report.which_loop(reason))):
                show(progress.done, partial(report.status, progress))
        except KeyboardInterrupt:
            stop.number = stop.number or signal.SIGINT
    if stop.number is not None:
        saved = "Stopped and saved." if stop.heeded else "Stopped within an update, so the last checkpoint stays."
        how = f"Go on with: python -m pgtorch.train --resume {quoted(out)}"
        tell(f"{saved} {how}" if settings.record == "full" else "Stopped.")
        return 128 + stop.number
    say(report.closing(runs, world, out))
    return 0

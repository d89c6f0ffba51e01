"""Starting and resuming runs from the command line."""

import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

from pgtorch.cli import progress_bar, quoted, say, tell
from pgtorch.commands import report
from pgtorch.commands.stopping import stop_requests
from pgtorch.envs.readers.sources import World, is_file, open_world
from pgtorch.errors import InputError
from pgtorch.experiments.parts import steps_env
from pgtorch.experiments.running import best_value, dry_run, train
from pgtorch.experiments.saved import same_world, world_of
from pgtorch.records import folder
from pgtorch.records.settings import EXTERNAL, Settings


def start(settings: Settings, out: Path | None, seeds: int | None, config: Path | None) -> int:
    """Begin new runs. If they repeat a run's `config`, a map or arrays come from that run's own copy."""
    if out is not None:
        folder.check_unused(out)
    if config and is_file(settings.env) and config.name == folder.CONFIG and (config.parent / folder.METRICS).exists():
        stored = folder.read_world(config.parent)
    else:
        stored = None
    world = World.of(stored, settings.env_kwargs) if stored else open_world(settings.env, settings.env_kwargs)
    settings = dry_run(settings, world, seeds or 1)
    best = best_value(settings, world)
    try:
        out = out or folder.fresh_folder(f"{Path(settings.env).stem}-{settings.metric}-{settings.gradient}")
        own = range(settings.seed, settings.seed + (seeds or 0))
        runs = {out / f"seed-{seed}": replace(settings, seed=seed) for seed in own} or {out: settings}
        for path, each in runs.items():
            folder.create(path, each, world)
    except OSError as error:
        raise InputError(f"cannot start a run in {out or 'runs'}: {error.strerror}.") from None
    return _follow(runs, world, best, out)


def resume(out: Path, updates: int | None) -> int:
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
    with stop_requests() as stop, progress_bar(total, "updates") as show:
        try:
            for progress in train(runs, world, best, stop):
                show(progress.done, partial(report.status, progress.rows))
        except KeyboardInterrupt:
            stop.number = stop.number or signal.SIGINT
    if stop.number is not None:
        saved = "Stopped and saved." if stop.heeded else "Stopped within an update, so the last checkpoint stays."
        how = f"Go on with: python -m pgtorch.train --resume {quoted(out)}"
        tell(f"{saved} {how}" if settings.record == "full" else "Stopped.")
        return 128 + stop.number
    say(report.closing(runs, world, out))
    return 0

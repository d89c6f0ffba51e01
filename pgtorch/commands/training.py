"""Starting and resuming runs from the command line."""

import shlex
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pgtorch.cli import progress_bar, say, tell
from pgtorch.commands import report
from pgtorch.envs.sources import World, is_file, open_world
from pgtorch.errors import InputError
from pgtorch.records import folder
from pgtorch.records.assembly import steps_env
from pgtorch.records.saved import same_world, world_of
from pgtorch.records.settings import Settings
from pgtorch.records.training import Stop, best_value, rehearse, train


def start(settings: Settings, out: Path | None, seeds: int | None, config: Path | None) -> int:
    """Begin new runs. If they repeat a run's `config`, a map or arrays come from that run's own copy."""
    if out is not None:
        folder.check_unused(out)
    if config and is_file(settings.env) and config.name == folder.CONFIG and (config.parent / folder.METRICS).exists():
        stored = folder.read_world(config.parent)
    else:
        stored = None
    world = World.of(stored, settings.env_kwargs) if stored else open_world(settings.env, settings.env_kwargs)
    settings = rehearse(settings, world)
    best = best_value(settings, world)
    if (seeds or 1) > 1 and settings.seedless:
        warnings.warn("exact gradients from --init-scale 0 make every seed the same run.", stacklevel=1)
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
    if settings.record == "minimal":
        raise InputError(
            f"{first} was recorded minimally and has no checkpoint; --config on its {folder.CONFIG} repeats it."
        )
    world = world_of(first, settings, real=settings.sampler == "env")
    for path in list(runs)[1:]:
        if world.mdp and (own := folder.read_world(path)) and not same_world(own, world.mdp):
            raise InputError(f"{path / folder.WORLD} and {first / folder.WORLD} are not the same world.")
    return _follow(runs, world, best_value(settings, world), out)


@contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Yields a list that Ctrl-C or SIGTERM is added to. A second one interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _follow(runs: dict[Path, Settings], world: World, best: float | None, out: Path) -> int:
    settings = next(iter(runs.values()))
    say(report.heading(settings, world, len(runs), steps_env(settings, world)))
    report.warn_if_blind(settings, world, best)
    try:
        with (
            _deferring_signals() as signals,
            progress_bar(len(runs) * settings.updates, "updates") as show,
            closing(train(runs, world, best)) as updates,
        ):
            for progress in updates:
                show(progress.done, partial(report.status, progress.rows))
                if signals and progress.done < len(runs) * settings.updates:
                    updates.throw(Stop())
    except Stop:
        how = f"Go on with: python -m pgtorch.train --resume {shlex.quote(str(out))}"
        tell(f"Stopped and saved. {how}" if settings.record == "full" else "Stopped.")
        return 128 + signals[0]
    say(report.closing(runs, world, out))
    return 0

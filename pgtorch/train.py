"""`python -m pgtorch.train`."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pgtorch.cli import announcing_compilation, command, given_flags, loading, parse
from pgtorch.errors import InputError, check_count
from pgtorch.records.settings import PART_SETTINGS, Settings, read_settings

MAX_SEEDS = 10_000
_METHOD = ("optimizer", "gradient", "policy", "entropy")  # what the optimiser's defaults depend on


@dataclass(frozen=True)
class Options(Settings):
    """Train a softmax policy by the exact or the sampled policy gradient, and record the run. For example:

    python -m pgtorch.train --env FrozenLake-v1 --gamma 0.99 --gradient reinforce

    python -m pgtorch.train --env-kwargs layout=maze size=21 --metric reward --optimizer adam
    """

    out: Path | None = None
    """The run's folder; by default a new one under runs/. An existing run is never overwritten."""
    config: Path | None = None
    """A TOML file with the settings above, such as a run's config.toml. Flags win."""
    seeds: int | None = None
    """Train this many seeds, from --seed on, side by side, each in seed-K/ under --out."""
    resume: Path | None = None
    """Go on with this run, or this folder of seeds, to more --updates if given."""


@command
def main(arguments: Sequence[str] | None) -> int:
    options, flags = parse(Options, "train", arguments), set(given_flags(arguments))
    if options.resume is not None and (others := sorted(flags - {"resume", "updates"})):
        raise InputError(
            f"--resume keeps the run's settings, so it takes --updates but not --{others[0].replace('_', '-')}."
        )
    if options.seeds is not None:
        check_count("seeds", options.seeds, 1, MAX_SEEDS)
    stored = Settings() if options.config is None else read_settings(options.config)
    settings = _override(stored, options, flags)

    with loading():
        from pgtorch.commands import training

    with announcing_compilation():
        if options.resume is not None:
            return training.resume(options.resume, options.updates if "updates" in flags else None)
        same_world = options.config is not None and not flags & {"env", "env_kwargs"}
        return training.start(settings, options.out, options.seeds, options.config if same_world else None)


def _override(stored: Settings, options: Options, flags: set[str]) -> Settings:
    """Flags win. Arguments add to the file's, unless a flag has replaced what they were arguments of."""
    changes = {name: getattr(options, name) for name in Settings.__dataclass_fields__ if name in flags}
    for owner in ("env", *PART_SETTINGS):
        name = f"{owner}_kwargs"
        kept = changes.get(owner, getattr(stored, owner)) == getattr(stored, owner)
        changes[name] = (getattr(stored, name) if kept else {}) | changes.get(name, {})
    settings = replace(stored, **changes)
    inherited = {"lr": settings.lr} if "lr" not in flags and settings.lr is not None else {}
    inherited |= {k: v for k, v in settings.optimizer_kwargs.items() if k not in options.optimizer_kwargs}
    if inherited and any(getattr(settings, name) != getattr(stored, name) for name in _METHOD):
        values = " ".join(f"{key}={value}" for key, value in inherited.items())
        warnings.warn(f"the flags change the method, but {values} still come from {options.config}.", stacklevel=1)
    return settings


if __name__ == "__main__":
    sys.exit(main())

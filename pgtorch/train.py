"""`python -m pgtorch.train`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgtorch.commands.cli import announcing_compilation, command, given_flags, loading, parse
from pgtorch.errors import InputError, check_count
from pgtorch.experiments.settings import Settings, read_settings

MAX_SEEDS = 10_000
_SWITCHES = {"--compile": "--compile=True", "--no-compile": "--compile=False"}  # the setting also has a third value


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
    arguments = [_SWITCHES.get(word, word) for word in (sys.argv[1:] if arguments is None else arguments)]
    options = parse(Options, "train", arguments)
    flags = set(given_flags(arguments))
    if options.resume is not None and (others := sorted(flags - {"resume", "updates"})):
        raise InputError(
            f"--resume keeps the run's settings, so it takes --updates but not --{others[0].replace('_', '-')}."
        )
    if options.seeds is not None:
        check_count("seeds", options.seeds, 1, MAX_SEEDS)
    changes = {name: getattr(options, name) for name in Settings.__dataclass_fields__ if name in flags}
    stored = Settings() if options.config is None else read_settings(options.config)
    settings = stored.overridden(changes)

    with loading():
        from pgtorch.commands import training

    with announcing_compilation():
        if options.resume is not None:
            return training.resume(options.resume, changes.get("updates"))
        return training.start(settings, changes, options.config, options.out, options.seeds)


if __name__ == "__main__":
    sys.exit(main())

"""`python -m pgtorch.sweep study.toml`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from pgtorch.commands.cli import command, loading, parse


@dataclass(frozen=True)
class Options:
    """Train every combination of a study's settings, with seeds. Run it again to finish what is left.

    A study is a TOML file: train's settings at the top, `seeds = 10`, and under `[grid]` a list for each setting
    that varies, such as `lr = [0.01, 0.1]` or `env_kwargs.seed = { range = 100 }`.
    """

    study: tyro.conf.Positional[Path]
    """The study's TOML file."""
    out: Path | None = None
    """The folder of the runs and of results.csv; by default runs/ and the study's name."""
    workers: int | None = None
    """Local processes, each with its share of the threads; by default one for each core."""
    scheduler: str | None = None
    """Run on Dask instead, through the scheduler at this address, such as tcp://127.0.0.1:8786."""
    record: Literal["full", "minimal"] | None = None
    """minimal keeps thousands of runs light. It overrides the study."""


@command
def main(arguments: Sequence[str] | None) -> int:
    options = parse(Options, "sweep", arguments)

    with loading():
        from pgtorch.commands.sweeping import sweep

    out = options.out or Path("runs", options.study.stem)
    return sweep(options.study, out, options.workers, options.scheduler, options.record)


if __name__ == "__main__":
    sys.exit(main())

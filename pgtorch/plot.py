"""`python -m pgtorch.plot RUNS`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from pgtorch.commands.cli import command, loading, parse


@dataclass(frozen=True)
class Options:
    """Draw a curve for each group of runs that share their settings: the mean over seeds, with its 95% interval."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Runs, or folders that hold runs at any depth."""
    y: str = "gap"
    """Any column of metrics.csv."""
    x: Literal["update", "env_steps"] = "update"
    """Plot against updates, or against sampled environment steps."""
    log_x: tyro.conf.FlagCreatePairsOff[bool] = False
    """A logarithmic horizontal axis."""
    log_y: tyro.conf.FlagCreatePairsOff[bool] = False
    """A logarithmic vertical axis."""
    over: tuple[str, ...] = ()
    """Average over these settings too, such as env_kwargs.seed. The interval is then across their values."""
    relative: tyro.conf.FlagCreatePairsOff[bool] = False
    """Divide each run by the size of its first value."""
    title: str = ""
    """A title above the figure."""
    out: tuple[Path, ...] = (Path("plot.png"),)
    """Where to save the figure: one or more of .png, .pdf and .svg."""


@command
def main(arguments: Sequence[str] | None) -> None:
    options = parse(Options, "plot", arguments)

    with loading():
        from pgtorch.commands.plotting import plot

    plot(**vars(options))


if __name__ == "__main__":
    sys.exit(main())

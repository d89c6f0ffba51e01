"""`python -m pgtorch.evaluate RUN`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from pgtorch.commands.cli import announcing_compilation, command, loading, parse


@dataclass(frozen=True)
class Options:
    """Play a run's policy in the real Gymnasium environment, and set the sampled return beside the exact value."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    episodes: int = 500
    """How many episodes to play."""
    horizon: int | None = None
    """The most steps in an episode; by default as for reinforce, but at most 5,000."""
    seed: int = 0
    """The seed of the environment and of the actions."""
    gif: Path | None = None
    """Also save one episode, of up to 200 steps, as this GIF."""


@command
def main(arguments: Sequence[str] | None) -> None:
    options = parse(Options, "evaluate", arguments)

    with loading():
        from pgtorch.commands.evaluation import evaluate

    with announcing_compilation():
        evaluate(**vars(options))


if __name__ == "__main__":
    sys.exit(main())

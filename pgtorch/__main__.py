"""`pgtorch COMMAND`, the same as `python -m pgtorch.COMMAND`."""

import importlib
import sys

_COMMANDS = {
    "train": "maximise a metric in a world, and record the run",
    "evaluate": "play a run's policy in the real environment",
    "audit": "measure estimators against the exact gradient",
    "sweep": "run a grid of settings and seeds",
    "plot": "turn runs into a figure",
}


def main() -> int:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in _COMMANDS:
        return int(importlib.import_module(f"pgtorch.{name}").main(sys.argv[2:]))
    asked = name in ("-h", "--help")
    lines = [] if asked else [f"error: unknown command {name!r}"]
    lines += ["usage: pgtorch COMMAND [--help]", *(f"  {command:9} {use}" for command, use in _COMMANDS.items())]
    print("\n".join(lines), file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2


if __name__ == "__main__":
    sys.exit(main())

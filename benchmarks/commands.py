"""The time and memory of whole commands, start-up included, once the kernels and the bytecode are cached."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
GARNETS = ROOT / "examples" / "garnets.toml"
RATES = f'gradient = "reinforce"\nupdates = 4000\n[grid]\nlr = {[k / 100 for k in range(1, 17)]}\n'
MAZE = "train --env-kwargs layout=maze size=449 --gamma 0.9999 --optimizer natural --updates 200"
TORCH = "import torch"
CASES = [
    "train --help",
    "train",
    "train --gradient reinforce --updates 500",
    "train --gradient reinforce --updates 500 --seeds 32",
    MAZE,
    "train --env pgtorch/Garnet-v0 --env-kwargs n_states=1000000 --gamma 0.999 --optimizer natural --updates 3",
    "sweep rates.toml --workers 1 --out one",
    "sweep rates.toml --workers 2 --out two",
    "sweep garnets.toml",
    "plot runs/garnets --over env_kwargs.seed --relative --log-y",
]
WARM_UP = ["train", "train --gradient reinforce --updates 10", "train --env pgtorch/Garnet-v0 --init-scale 1 --seeds 4"]


def once(line, folder, checkout):
    """The seconds of a command, on the clock and on the processor, and the gigabytes of its largest process."""
    words = [sys.executable, *(["-c", line] if line == TORCH else f"-m pgtorch.{line}".split())]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(checkout.resolve())}
    start = time.perf_counter()
    child = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, line
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def in_turns(lines, checkouts, scratch):
    """Each line's figures for each checkout. They take turns, so that a noisy machine slows them alike."""
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in checkouts]
    for folder in folders:
        (folder / "rates.toml").write_text(RATES)
        (folder / GARNETS.name).write_bytes(GARNETS.read_bytes())
    return [[once(line, *place) for place in zip(folders, checkouts, strict=True)] for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int, nargs="?", default=3)
    parser.add_argument("--only", default="", help="a regular expression that picks commands")
    parser.add_argument("--against", type=Path, help="a checkout of another version, to give the speed-up over")
    options = parser.parse_args()
    lines = [TORCH, *(line for line in CASES if re.search(options.only, line))]
    checkouts = [ROOT, *filter(None, [options.against])]
    with tempfile.TemporaryDirectory() as scratch:
        in_turns(WARM_UP + [MAZE] * (MAZE in lines), checkouts, scratch)
        figures = np.median([in_turns(lines, checkouts, scratch) for _ in range(options.rounds)], 0)
    print(
        "| `python -m pgtorch.`… | Time | Processor time | Over `import torch` | Memory | Speed-up |\n"
        + "|---" * 6
        + "|"
    )
    for line, ((seconds, processor, memory), *others) in zip(lines, figures, strict=True):
        times = f"{seconds:.3g} s | {processor:.3g} s | {processor / figures[0, 0, 1]:.2f}"
        gain = "".join(f"{other[1] / processor:.2f}×, or {other[0] / seconds:.2f}× by the clock" for other in others)
        print(f"| `{line}` | {times} | {memory:.2f} GB | {gain} |")


if __name__ == "__main__":
    main()

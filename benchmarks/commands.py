"""The wall time and memory of whole commands, start-up included, once the kernels are cached."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GARNETS = Path(__file__).resolve().parents[1] / "examples" / "garnets.toml"
RATES = f'gradient = "reinforce"\nupdates = 4000\n[grid]\nlr = {[k / 100 for k in range(1, 17)]}\n'
MAZE = ["train --env-kwargs layout=maze size=449 --gamma 0.9999 --optimizer natural --updates 200"]
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 3
CASES = [
    ["import torch"],
    ["train --help"],
    ["train"],
    ["train --gradient reinforce --updates 500"],
    ["train --gradient reinforce --updates 500 --seeds 32"],
    MAZE,
    ["train --env pgtorch/Garnet-v0 --env-kwargs n_states=1000000 --gamma 0.999 --optimizer natural --updates 3"],
    ["sweep rates.toml --workers 1"],
    ["sweep rates.toml --workers 2"],
    ["sweep garnets.toml", "plot runs/garnets --over env_kwargs.seed --relative --log-y"],
]


def once(lines):
    """Seconds for these commands in an empty folder, and the gigabytes of their largest process."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rates.toml").write_text(RATES)
        Path(folder, GARNETS.name).write_bytes(GARNETS.read_bytes())
        start, peak = time.perf_counter(), 0
        for line in lines:
            words = [sys.executable, *(["-c", line] if line.startswith("import") else f"-m pgtorch.{line}".split())]
            child = subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0, line
            peak = max(peak, usage.ru_maxrss)
        return time.perf_counter() - start, peak / 1e6


def main():
    once(["train", "train --gradient reinforce --updates 10", *MAZE])
    # In turns, so that a noisy machine slows them alike.
    rounds = [[once(lines) for lines in CASES] for _ in range(ROUNDS)]
    print("| `python -m pgtorch.`… | Time | Largest process |\n|---|---|---|")
    for lines, *results in zip(CASES, *rounds, strict=True):
        seconds, memory = map(statistics.median, zip(*results, strict=True))
        print(f"| `{'`, then `'.join(lines)}` | {seconds:.3g} s | {memory:.2f} GB |")


if __name__ == "__main__":
    main()

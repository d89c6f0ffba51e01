"""Checking a study, handing out its runs, and summing them up. Locally, only the workers load PyTorch."""

import csv
import importlib
import io
import math
import shlex
import statistics
import warnings
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import joblib

from pgtorch.cli import prepare_process, progress_bar, say, table, tell
from pgtorch.commands.intervals import half_width
from pgtorch.disk import replacing
from pgtorch.errors import InputError, RunError, check_count
from pgtorch.records.study import Combination, read_study, spelt

_BATCH, _SHOWN = 64, 40
_RESULTS = ("updates", "env_steps", "objective", "optimum", "gap", "estimate")


def _job(name: str, *arguments: Any) -> Any:
    prepare_process()
    return getattr(importlib.import_module("pgtorch.commands.jobs"), name)(*arguments)


def sweep(study: Path, out: Path, workers: int | None, scheduler: str | None, record: str | None) -> int:
    combinations = read_study(study, record)
    if scheduler is not None and workers is not None:
        raise InputError("--workers sets local processes; with --scheduler, start as many Dask workers as you like.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and a study needs a folder.")
    total = sum(len(combination.seeds) for combination in combinations)
    workers = min(total, joblib.cpu_count() if workers is None else check_count("workers", workers))
    if any(len(c.seeds) > 1 and c.settings.seedless for c in combinations):
        warnings.warn("exact gradients from init_scale = 0 make every seed the same run.", stacklevel=1)
    with ExitStack() as stack:
        if scheduler is not None:
            from pgtorch.commands import cluster

            client = stack.enter_context(cluster.connected(scheduler))
        # joblib gives each process its share of the cores for OpenMP, which PyTorch and the kernels follow.
        local = stack.enter_context(
            joblib.Parallel(1 if scheduler else workers, return_as="generator_unordered", batch_size=1)
        )
        say(f"Checking {len(combinations):,} combinations of {study}")
        try:
            checked = list(local(joblib.delayed(_job)("check", combination, out) for combination in combinations))
        except InputError as error:
            raise InputError(f"{study}: {error}") from None
        for message in {message for *_, messages in checked for message in messages}:
            warnings.warn(message, stacklevel=1)
        outcomes = {path: summary for _, finished, _ in checked for path, summary in finished.items()}
        if scheduler is not None:
            workers = sum(client.nthreads().values())
        say(
            f"{total:,} runs, {len(outcomes):,} of them finished already"
            + ("" if workers else "; waiting for a Dask worker")
        )
        size = min(_BATCH, math.ceil((total - len(outcomes)) / max(workers, 1))) or 1
        lists = [list(left.items()) for left, _, _ in checked]
        batches = [dict(runs[first : first + size]) for runs in lists for first in range(0, len(runs), size)]
        results = (
            cluster.run_batches(client, batches)
            if scheduler
            else local(joblib.delayed(_job)("run", b) for b in batches)
        )
        try:
            with progress_bar(total, "runs") as show:
                for batch in results:
                    outcomes |= batch
                    show(len(outcomes), str)
        except BrokenExecutor:
            raise RunError("a worker was killed, perhaps for lack of memory. Run the sweep again to go on.") from None
    return _sum_up(combinations, outcomes, out)


def _cell(value: Any) -> Any:
    """A spreadsheet must not take text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _sum_up(combinations: list[Combination], outcomes: dict[Path, Any], out: Path) -> int:
    axes, text, rows = list(combinations[0].axes), io.StringIO(), []
    shared = [name for name in _RESULTS if name not in axes]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(_cell, axes), "seed", *shared, "error", "folder"])
    for combination in combinations:
        runs = combination.runs(out)
        values = [spelt(value) if isinstance(value, list | dict) else value for value in combination.axes.values()]
        for path, settings in runs.items():
            summary, error = ({}, outcomes[path]) if isinstance(outcomes[path], str) else (outcomes[path], "")
            place = path.relative_to(out).as_posix()
            writer.writerow(map(_cell, [*values, settings.seed, *map(summary.get, shared), error, place]))
        done = [outcomes[path] for path in runs if isinstance(outcomes[path], dict)]
        rows.append(
            [
                *map(spelt, values),
                f"{len(done)}/{len(runs)}",
                _mean(done, "objective") or _mean(done, "estimate"),
                _mean(done, "gap"),
            ]
        )
    out.mkdir(parents=True, exist_ok=True)
    with replacing(out / "results.csv") as file:
        file.write(text.getvalue().encode())
    say("\n" + table([*axes, "runs", "objective (95% interval)", "gap"], rows[:_SHOWN]))
    if len(rows) > _SHOWN:
        say(f"and {len(rows) - _SHOWN:,} more combinations")
    say(f"\nEvery run is in {out / 'results.csv'}\nFigure: python -m pgtorch.plot {shlex.quote(str(out))}")
    failures = {path: error for path, error in outcomes.items() if isinstance(error, str)}
    for path, error in sorted(failures.items())[:10]:
        tell(f"failed: {path}: {error}")
    if failures:
        raise RunError(f"{len(failures):,} of {len(outcomes):,} runs failed; results.csv gives each cause.")
    return 0


def _mean(summaries: list[dict[str, Any]], key: str) -> str:
    values = [summary[key] for summary in summaries if summary.get(key) is not None]
    return (
        f"{statistics.fmean(values):.6g}" + (f" ± {half_width(values):.2g}" if len(values) > 1 else "")
        if values
        else ""
    )

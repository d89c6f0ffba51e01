"""Checking a study, handing out its runs, and summing them up. Locally, only the workers load PyTorch."""

import csv
import io
import math
import os
import signal
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import psutil

from pgtorch._runtime.disk import as_cell, locked, publish
from pgtorch.commands.cli import prepare_process, progress_bar, quoted, say, table, tell
from pgtorch.commands.intervals import half_width
from pgtorch.commands.stopping import StopRequest, handling_signals, stop_requests
from pgtorch.errors import InputError, RunError, check_count
from pgtorch.experiments.study import Combination, read_study, spelt

_BATCH, _SHOWN = 64, 40
_RESULTS = ("updates", "env_steps", "objective", "optimum", "gap", "estimate")


@dataclass(frozen=True)
class _Switch:
    """How a sweep's workers learn that it has been stopped, or killed: its file or its process is gone."""

    file: Path
    process: int

    def __call__(self) -> bool:
        return not (self.file.exists() and psutil.pid_exists(self.process))


def _job(halted: _Switch, work: str, *arguments: Any) -> Any:
    """The result of `jobs.check` or `jobs.run` in a worker, or the signal that stopped it."""
    prepare_process()
    if halted():
        return signal.SIGTERM
    with stop_requests(halted) as stop, suppress(KeyboardInterrupt):
        from pgtorch.commands import jobs

        result = jobs.check(*arguments) if work == "check" else jobs.run(arguments[0], stop)
    return result if stop.number is None else signal.Signals(stop.number)


def sweep(study: Path, out: Path, workers: int | None, scheduler: str | None, record: str | None) -> int:
    combinations = read_study(study, record)
    if scheduler is not None and workers is not None:
        raise InputError("--workers sets local processes; with --scheduler, start as many Dask workers as you like.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and a study needs a folder.")
    total = sum(len(combination.seeds) for combination in combinations)
    workers = min(total, joblib.cpu_count() if workers is None else check_count("workers", workers))
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    stop = StopRequest()
    try:
        with locked(out), tempfile.TemporaryDirectory() as scratch:
            halted = _Switch(Path(scratch, "running"), os.getpid())
            halted.file.touch()

            def halt(number: int, _: object = None) -> None:
                halted.file.unlink(missing_ok=True)
                stop.receive(number)

            with handling_signals(halt):
                outcomes = _carry_out(study, combinations, out, workers, scheduler, halted, stop)
            if stop.number is None:
                return _sum_up(combinations, outcomes, out)
    except BrokenExecutor:
        if stop.number is None:
            raise RunError("a worker was killed, perhaps for lack of memory. Run the sweep again to go on.") from None
    finally:
        with suppress(OSError):  # only while they are empty
            for folder in made:
                folder.rmdir()
    tell("Stopped. Run the sweep again to go on.")
    return 128 + stop.number


def _carry_out(
    study: Path,
    combinations: list[Combination],
    out: Path,
    workers: int,
    scheduler: str | None,
    halted: _Switch,
    stop: StopRequest,
) -> dict[Path, Any]:
    """Each run's summary, or why it failed."""
    total = sum(len(combination.seeds) for combination in combinations)
    with ExitStack() as stack:
        if scheduler is not None:
            from pgtorch.commands import cluster

            client = stack.enter_context(cluster.connected(scheduler))
        # joblib gives each process its share of the cores for OpenMP, which PyTorch and the kernels follow.
        pool = stack.enter_context(
            joblib.Parallel(1 if scheduler else workers, return_as="generator_unordered", batch_size=1)
        )

        def locally(jobs: list[tuple[Any, ...]]) -> Iterator[Any]:
            for result in pool(joblib.delayed(_job)(halted, *job) for job in jobs if not halted()):
                if isinstance(result, signal.Signals):
                    halted.file.unlink(missing_ok=True)
                    stop.number = stop.number or result
                else:
                    yield result

        say(f"Checking {len(combinations):,} combinations of {study}")
        try:
            checked = list(locally([("check", combination, out) for combination in combinations]))
        except InputError as error:
            raise InputError(f"{study}: {error}") from None
        if halted():
            return {}
        for message in {message for *_, messages in checked for message in messages}:
            warnings.warn(message, stacklevel=1)
        outcomes = {path: summary for _, finished, _ in checked for path, summary in finished.items()}
        if scheduler is not None:
            workers = sum(client.nthreads().values())
        waiting = "" if workers else "; waiting for a Dask worker"
        say(f"{total:,} runs, {len(outcomes):,} of them finished already{waiting}")
        size = min(_BATCH, math.ceil((total - len(outcomes)) / max(workers, 1))) or 1
        lists = [list(left.items()) for left, _, _ in checked]
        batches = [dict(runs[first : first + size]) for runs in lists for first in range(0, len(runs), size)]
        results = cluster.run_batches(client, batches, halted) if scheduler else locally([("run", b) for b in batches])
        with progress_bar(total, "runs") as show:
            for batch in results:
                outcomes |= batch
                show(len(outcomes), str)
    return outcomes


def _sum_up(combinations: list[Combination], outcomes: dict[Path, Any], out: Path) -> int:
    axes = list(combinations[0].axes)
    text = io.StringIO()
    rows = []
    shared = [name for name in _RESULTS if name not in axes]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(as_cell, axes), "seed", *shared, "error", "folder"])
    for combination in combinations:
        runs = combination.runs(out)
        values = [spelt(value) if isinstance(value, list | dict) else value for value in combination.axes.values()]
        for path, settings in runs.items():
            summary, error = ({}, outcomes[path]) if isinstance(outcomes[path], str) else (outcomes[path], "")
            place = path.relative_to(out).as_posix()
            writer.writerow(map(as_cell, [*values, settings.seed, *map(summary.get, shared), error, place]))
        done = [outcomes[path] for path in runs if isinstance(outcomes[path], dict)]
        objective = _mean(done, "objective") or _mean(done, "estimate")
        rows.append([*map(spelt, values), f"{len(done)}/{len(runs)}", objective, _mean(done, "gap")])
    publish(out / "results.csv", text.getvalue().encode())
    say("\n" + table([*axes, "runs", "objective (95% interval)", "gap"], rows[:_SHOWN]))
    if len(rows) > _SHOWN:
        say(f"and {len(rows) - _SHOWN:,} more combinations")
    say(f"\nEvery run is in {out / 'results.csv'}\nFigure: python -m pgtorch.plot {quoted(out)}")
    failures = {path: error for path, error in outcomes.items() if isinstance(error, str)}
    for path, error in sorted(failures.items())[:10]:
        tell(f"failed: {path}: {error}")
    if failures:
        raise RunError(f"{len(failures):,} of {len(outcomes):,} runs failed; results.csv gives each cause.")
    return 0


def _mean(summaries: list[dict[str, Any]], key: str) -> str:
    values = [summary[key] for summary in summaries if summary.get(key) is not None]
    if not values:
        return ""
    return f"{statistics.fmean(values):.6g}" + (f" ± {half_width(values):.2g}" if len(values) > 1 else "")

"""A run's folder: its files, its lock, and the order of writes that lets a killed run resume."""

import csv
import functools
import io
import itertools
import json
import math
import re
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from pgtorch import __version__
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.disk import as_cell, latest, locked, publish, read_text, replacing
from pgtorch.envs.readers.files import read_arrays, write_arrays
from pgtorch.envs.readers.labels import as_json
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError
from pgtorch.experiments.records import checkpoint
from pgtorch.experiments.settings import Settings, read_settings
from pgtorch.model.mdp import TabularMDP

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.csv", "summary.json"
CHECKPOINT, PICTURE, WORLD = "checkpoint.safetensors", "policy.png", "world.npz"
OBSERVATIONS = "observations.json"
#: Lists the seeds of a folder while their own folders are still being made.
PENDING = "pending-seeds.json"


def fresh_folder(label: str) -> Path:
    """Make a new, empty folder under runs/."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', label)[:60]}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def check_unused(folder: Path) -> None:
    """Refuse a folder where a new run would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run needs a folder.")
    if (folder / METRICS).exists() or (folder / SUMMARY).exists() or any(folder.glob(f"seed-*/{CONFIG}")):
        raise InputError(f"{folder} already holds a run. Choose another --out, or go on with --resume {folder}.")
    for name in (CONFIG, CHECKPOINT, PICTURE, WORLD):
        if (folder / name).exists():
            raise InputError(f"{folder} already holds a run, or a file named {name}. Choose another --out.")


def _begin(folder: Path, settings: Settings, world: World) -> None:
    check_unused(folder)
    if settings.record == "full" and world.mdp is not None:
        write_arrays(world.mdp, folder / WORLD)
    if settings.record == "full" and world.observations:
        with replacing(folder / OBSERVATIONS) as file:
            file.write(as_json(world.observations).encode())
    write_config(folder, settings)


def create(folder: Path, settings: Settings, world: World) -> None:
    """Start a run's folder. From the moment it has `config.toml`, it can be resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _begin(folder, settings, world)


@contextmanager
def opened(folder: Path, settings: Settings, world: World) -> Iterator[None]:
    """Be the only writer of a run's folder, and start it unless that has been done."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if not (folder / CONFIG).exists():
            (folder / WORLD).unlink(missing_ok=True)  # from a start that was killed
            _begin(folder, settings, world)
        yield


def read_observations(folder: Path) -> list[Any] | None:
    return list(json.loads((folder / OBSERVATIONS).read_bytes())) if (folder / OBSERVATIONS).exists() else None


def create_seeds(folder: Path, settings: Settings, seeds: range, world: World) -> None:
    """A run's folder for each seed. If that is cut short, `read_pending` says what was meant."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / PENDING) as file:
        file.write(json.dumps({"seeds": len(seeds), "config": config_text(settings).decode()}).encode())
    for seed in seeds:
        with opened(folder / f"seed-{seed}", replace(settings, seed=seed), world):
            pass
    (folder / PENDING).unlink()


def read_pending(folder: Path) -> tuple[Settings, range] | None:
    if not (folder / PENDING).is_file():
        return None
    pending = json.loads((folder / PENDING).read_bytes())
    settings = Settings().changed(tomllib.loads(pending["config"]))
    return settings, range(settings.seed, settings.seed + pending["seeds"])


def config_text(settings: Settings) -> bytes:
    try:
        return tomli_w.dumps(settings.stored()).encode()
    except UnicodeEncodeError as error:
        text = error.object[error.object.rfind("\n", 0, error.start) + 1 :].partition("\n")[0]
        raise InputError(f"{text} is not UTF-8, so it cannot be stored in {CONFIG}. Use another name.") from None
    except TypeError as error:
        raise InputError(f"these settings cannot be stored in {CONFIG}: {error}.") from None


def write_config(folder: Path, settings: Settings) -> None:
    with replacing(folder / CONFIG) as file:
        file.write(config_text(settings))


def read_config(folder: Path) -> Settings:
    if not (folder / CONFIG).is_file():
        inside = next((path.parent for path in sorted(folder.glob(f"*/{CONFIG}"))), None)
        raise InputError(f"{folder} is not a run: it has no {CONFIG}." + (f" Did you mean {inside}?" if inside else ""))
    read_summary(folder)  # a later format is refused as such, not for a key that is unknown here
    return read_settings(folder / CONFIG)


def read_world(folder: Path) -> TabularMDP | None:
    return read_arrays(folder / WORLD) if (folder / WORLD).exists() else None


@functools.cache
def _versions() -> dict[str, str]:
    others = {name: metadata.version(name) for name in ("torch", "gymnasium", "numpy", "scipy", "numba")}
    return {"pgtorch": __version__} | others


def write_summary(folder: Path, results: dict[str, Any]) -> None:
    with replacing(folder / SUMMARY) as file:
        file.write(
            json.dumps({"format": checkpoint.FORMAT, **results, "versions": _versions()}, indent=2).encode() + b"\n"
        )


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The results of a run that has finished."""
    if not (folder / SUMMARY).exists():
        return None
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
        found = summary["format"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged ({error}). Delete it, and --resume writes it again.") from None
    checkpoint.check_format(found, folder / SUMMARY)
    return summary


def next_logged(update: int) -> int:
    """The first logged update from this one on: each is logged up to 100, every tenth up to 1,000, and so on."""
    stride: int = 10 ** max(len(str(update)) - 2, 0)
    return update + -update % stride


class MetricsFile:
    """`metrics.csv`. Rows from `first_update` on are dropped: a killed run may have logged past its checkpoint."""

    def __init__(self, folder: Path, first_update: int) -> None:
        self._path = folder / METRICS
        self.rows = list[dict[str, Any]]()
        if first_update:
            history = read_metrics(folder)
            update = 0
            for row in zip(*(column.tolist() for column in history.values()), strict=True):
                if row[0] != update or update >= first_update:
                    break
                cells = {name: None if math.isnan(cell) else cell for name, cell in zip(history, row, strict=True)}
                self.rows.append(
                    cells | {name: int(cell) for name, cell in zip(("update", "env_steps"), row, strict=False)}
                )
                update = next_logged(update + 1)
            if update < first_update:
                raise InputError(
                    f"{self._path} has lost the row of update {update:,}, so the history would have a gap."
                )

    def flush(self) -> None:
        text = io.StringIO()
        names = list({name: None for row in self.rows for name in row})
        lines = [map(as_cell, names), *(map(row.get, names) for row in self.rows)] if names else []
        csv.writer(text, lineterminator="\n").writerows(lines)
        publish(self._path, text.getvalue().encode())


def another_world(folder: Path) -> InputError:
    return InputError(f"{folder / WORLD} is missing, or is not the world that the run was trained in.")


def history_fits(folder: Path, best: float | None, update: int = -1, objective: Callable[[], float] = float) -> bool:
    """For a run with no fingerprint of its world: whether it logged this optimum, and `objective` at `update`."""
    history = read_metrics(folder)
    if not history or best is None:
        return True
    logged = history["objective"]
    tolerance = 1e-9 * max(abs(best), abs(history["objective"][0]))
    errors = [
        logged[0] + history["gap"][0] - best,
        *(value - objective() for value in logged[history["update"] == update]),
    ]
    return bool(np.abs(errors).max() <= tolerance)


def read_metrics(folder: Path) -> dict[str, Array]:
    """The columns of `metrics.csv`, with NaN for an empty cell."""
    path = latest(folder / METRICS)
    text = read_text(path, 2**30) if path.exists() else ""
    header, *rows = [row for row in csv.reader(text.splitlines()) if row] or [[]]
    if rows and not text.endswith("\n") and (len(rows[-1]) < len(header) or not (folder / SUMMARY).exists()):
        rows.pop()  # half a row
    try:
        table = np.array([[float(cell or "nan") for cell in row] for row in rows]).reshape(len(rows), len(header))
        if header and header[0] != "update":
            raise ValueError("its first column is not `update`")
    except ValueError as error:
        raise InputError(f"{path} is not as pgtorch wrote it ({error}).") from None
    return {name.removeprefix("'"): column for name, column in zip(header, table.T, strict=True)}

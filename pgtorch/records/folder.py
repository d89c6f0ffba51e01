"""A run's folder: its files, its lock, and the order of writes that lets a killed run resume."""

import csv
import functools
import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from filelock import FileLock, Timeout

from pgtorch._runtime.compiled import Array
from pgtorch.disk import append, read_text, replacing
from pgtorch.envs.files import read_arrays, save_mdp
from pgtorch.envs.sources import World
from pgtorch.errors import InputError
from pgtorch.mdp import TabularMDP
from pgtorch.records import checkpoint
from pgtorch.records.settings import Settings, read_settings

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.csv", "summary.json"
CHECKPOINT, PICTURE, WORLD = "checkpoint.safetensors", "policy.png", "world.npz"
_LOCK = ".lock"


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system lets go of the lock even if the process is killed."""
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing to {folder}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def create(folder: Path, settings: Settings, world: World) -> None:
    """Start a run's folder. From the moment it has `config.toml`, it can be resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        check_unused(folder)
        if settings.record == "full" and world.mdp is not None:
            save_mdp(world.mdp, folder / WORLD)
        write_config(folder, settings)


def config_text(settings: Settings) -> str:
    try:
        return tomli_w.dumps(settings.stored())
    except TypeError as error:
        raise InputError(f"these settings cannot be stored in {CONFIG}: {error}.") from None


def write_config(folder: Path, settings: Settings) -> None:
    with replacing(folder / CONFIG) as file:
        file.write(config_text(settings).encode())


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
    return {name: metadata.version(name) for name in ("pgtorch", "torch", "gymnasium", "numpy", "scipy", "numba")}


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


class MetricsFile:
    """`metrics.csv`. Rows from `first_update` on are dropped: a killed run may have logged past its checkpoint."""

    def __init__(self, folder: Path, first_update: int) -> None:
        self._path = folder / METRICS
        lines = read_text(self._path, 2**30).splitlines(True) if first_update and self._path.exists() else []
        earlier = [line for line in lines[1:] if line.endswith("\n") and line.split(",")[0].isdigit()]
        kept = lines[:1] + [line for line in earlier if int(line.split(",")[0]) < first_update]
        if first_update and len(kept) < 2:
            raise InputError(f"{self._path} is missing or has been rewritten, so the run's history would be lost.")
        self._columns = kept[0].strip().split(",") if kept else None
        self._kept: str | None = "".join(kept)
        self._pending = ""

    def add(self, row: dict[str, Any]) -> None:
        if self._columns is None:
            self._columns = list(row)
            self._pending += ",".join(row) + "\n"
        self._pending += ",".join("" if row.get(name) is None else repr(row[name]) for name in self._columns) + "\n"

    def flush(self) -> None:
        if self._kept is None:
            append(self._path, self._pending.encode())
        else:
            with replacing(self._path) as file:
                file.write((self._kept + self._pending).encode())
        self._kept, self._pending = None, ""


def read_metrics(folder: Path) -> dict[str, Array]:
    """The columns of `metrics.csv`, with NaN for an empty cell."""
    path = folder / METRICS
    text = read_text(path, 2**30) if path.exists() else ""
    if (folder / SUMMARY).exists():
        text += "\n"
    whole_lines = text[: text.rfind("\n") + 1].splitlines()
    header, *rows = [row for row in csv.reader(whole_lines) if row] or [[]]
    try:
        table = np.array([[float(cell or "nan") for cell in row] for row in rows]).reshape(len(rows), len(header))
        if header and header[0] != "update":
            raise ValueError("its first column is not `update`")
    except ValueError as error:
        raise InputError(f"{path} is not as pgtorch wrote it ({error}).") from None
    return dict(zip(header, table.T, strict=True))

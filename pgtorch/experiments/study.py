"""A study file, and the combinations of settings that it asks for."""

import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgtorch.errors import InputError, check_count
from pgtorch.experiments.settings import Settings, check_key, read_toml

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Combination:
    """One point of the grid."""

    axes: dict[str, Any]
    settings: Settings
    seeds: tuple[int, ...]
    asked: frozenset[str]  # the settings that the study gives

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={spelt(value)}" for key, value in self.axes.items()) or "the study"

    def runs(self, out: Path) -> dict[Path, Settings]:
        """Each seed's folder and settings. A name that had to be changed gets a hash, so that no two collide."""
        name = ",".join(f"{key}={spelt(value)}" for key, value in self.axes.items())
        safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", name)[:120]
        if safe != name or name != name.lower():
            safe += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        return {out / safe / f"seed-{seed}": replace(self.settings, seed=seed) for seed in self.seeds}


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))


def read_study(path: Path, record: str | None) -> list[Combination]:
    study = read_toml(path)
    try:
        return _combinations(study | ({"record": record} if record else {}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _combinations(study: dict[str, Any]) -> list[Combination]:
    for key, value in study.items():
        check_key(key.partition(".")[0].replace("-", "_"), [*Settings.__dataclass_fields__, "seeds", "grid"])
        if isinstance(value, list) and "." not in key and key != "seeds":
            raise InputError(f"{key} is a list. A setting that varies goes under [grid], with at least one value.")
    count = check_count("seeds", study.pop("seeds", 1))
    grid = study.pop("grid", {})
    if not isinstance(grid, dict):
        raise InputError(f"grid must be a table, not {grid!r}.")
    axes = _axes(grid, "")
    base = Settings().changed(study)
    if (total := count * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"seeds and grid ask for {total:,} runs, and the limit is {MAX_RUNS:,}.")
    if "seed" in axes and count > 1:
        raise InputError("give either seeds or grid.seed, not both.")
    seeds = tuple(base.changed({"seed": seed}).seed for seed in axes.pop("seed", range(base.seed, base.seed + count)))
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    asked = frozenset(key.replace("-", "_") for key in (*study, *axes))
    return [Combination(point, base.changed(point), seeds, asked) for point in points]


def _axes(grid: dict[str, Any], prefix: str) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for key, values in grid.items():
        name = prefix + key.replace("-", "_")
        if isinstance(values, dict) and set(values) == {"range"} and not isinstance(values["range"], list):
            axes[name] = range(check_count(f"grid.{name}.range", values["range"], 1, MAX_RUNS))
        elif isinstance(values, dict) and values:
            axes |= _axes(values, f"{name}.")
        elif not isinstance(values, list) or not values:
            raise InputError(f"grid.{name} must be a list of at least one value, not {values!r}.")
        elif len({value if isinstance(value, int | float) else spelt(value) for value in values}) < len(values):
            raise InputError(f"grid.{name} lists a value twice.")
        else:
            axes[name] = values
    return axes

"""Everything that one run writes as it goes."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pgtorch._runtime.disk import publish
from pgtorch.envs.readers.sources import World
from pgtorch.experiments.plugins import code_digest
from pgtorch.experiments.records import checkpoint, folder
from pgtorch.experiments.settings import Settings
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.protocol import Objective, knows, returns_of


def is_pictured(update: int) -> bool:
    """Updates 0, 10, 100, 1,000, and so on."""
    return update == 0 or (update >= 10 and str(update).rstrip("0") == "1")


def fingerprint(world: World) -> str | None:
    return None if world.mdp is None else world.mdp.derived(TabularMDP.fingerprint)


class RunWriter:
    """Takes a locked folder up at `first_update`. It changes nothing there before `begin`."""

    def __init__(self, path: Path, settings: Settings, world: World, first_update: int = 0) -> None:
        self.path, self.settings, self.world = path, settings, world
        self._identity = {"world": fingerprint(world), "code": code_digest(settings)}
        self.metrics = folder.MetricsFile(path, first_update)
        self.dashboard = None
        if settings.record == "full":
            from pgtorch.experiments.records.dashboard import Dashboard  # light runs need not import TensorBoard

            self.dashboard = Dashboard(path, settings, first_update, world.note)

    def begin(self) -> None:
        (self.path / folder.SUMMARY).unlink(missing_ok=True)
        if folder.read_config(self.path) != self.settings:
            folder.write_config(self.path, self.settings)

    def log(self, update: int, env_steps: int, values: dict[str, Any]) -> None:
        row = {"update": update, "env_steps": env_steps} | values
        self.metrics.rows.append(row)
        if self.dashboard:
            self.dashboard.add_row(row)

    def draw(self, update: int, pi: Tensor, final: bool = False) -> None:
        if not self.dashboard:
            return
        import matplotlib.style

        from pgtorch.experiments.records.dashboard import png
        from pgtorch.figures.policy import pixels, plot_policy

        with matplotlib.style.context("default"):  # the panels are cut at fixed places, whatever a matplotlibrc says
            picture = pixels(plot_policy(self.world.mdp, pi, self.settings.gamma, time_limit=self.settings.time_limit))
        self.dashboard.add_picture(update, picture, 1 if self.world.mdp is None or pi.ndim > 2 else 3)
        if final:
            publish(self.path / folder.PICTURE, png(picture))

    def flush(self) -> None:
        self.metrics.flush()
        if self.dashboard:
            self.dashboard.flush()

    def save(self, updates: int, state: dict[str, Any]) -> None:
        """The logs go first, so that they always reach at least as far as the checkpoint."""
        self.flush()
        if self.dashboard:
            about = {"updates": updates, "settings": self.settings.stored()} | self._identity
            publish(self.path / folder.CHECKPOINT, checkpoint.encode(about | state))

    def finish(self, pi: Tensor, best: float | None, metric: Objective) -> None:
        """End the run at the row last logged, which is about `pi`."""
        row = self.metrics.rows[-1]
        self.draw(row["update"], pi, final=True)
        if self.dashboard:
            self.dashboard.finish(row["update"])
        self.flush()
        results = {"updates": row["update"], "env_steps": row["env_steps"], "objective": row["objective"]}
        results |= {"optimum": best, "gap": row["gap"]}
        extras = {"estimate": row.get("estimate"), "note": self.world.note or None} | self._identity
        if self.world.mdp is not None and knows(metric, "returns"):
            extras["route"] = str(returns_of(metric).route(self.world.mdp))
        folder.write_summary(self.path, results | {key: value for key, value in extras.items() if value is not None})

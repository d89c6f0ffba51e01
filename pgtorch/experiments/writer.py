"""Everything that one seed writes as it trains."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pgtorch.agents.team import Learner
from pgtorch.disk import publish
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError
from pgtorch.experiments.parts import metric_of
from pgtorch.mdp import TabularMDP
from pgtorch.records import checkpoint, folder
from pgtorch.records.settings import Settings


class RunWriter:
    """Takes a locked folder up where its checkpoint left it. It changes nothing there before the first `save`."""

    def __init__(self, path: Path, settings: Settings, world: World, learner: Learner, best: float | None) -> None:
        self.path, self.settings, self.world, self.learner = path, settings, world, learner
        self.update, self.env_steps, self.dashboard = 0, 0, None
        self.fingerprint = None if world.mdp is None else world.mdp.derived(TabularMDP.fingerprint)
        full = settings.record == "full"
        if full and (
            (path / folder.CHECKPOINT).exists() or (path / folder.SUMMARY).exists() or folder.read_metrics(path)
        ):
            state = checkpoint.load(path / folder.CHECKPOINT)
            self.update, self.env_steps = state["updates"], state["env_steps"]
            then, now = state["settings"], settings.stored()
            if changed := [key for key in then | now if key != "updates" and then.get(key) != now.get(key)]:
                raise InputError(f"{changed[0]} in {path / folder.CONFIG} is no longer what the run was trained with.")
            if state.get("world", self.fingerprint) != self.fingerprint:
                raise folder.another_world(path)
            try:
                learner.load_state_dict(state)
            except RuntimeError:  # the policy has another shape
                raise folder.another_world(path) from None
            if "world" not in state and not folder.history_fits(path, best, self.update, self._objective):
                raise folder.another_world(path)
            for name, part in ((settings.gradient, learner.estimator), (settings.optimizer, learner.update)):
                if self.update and ":" in name and not isinstance(part, partial) and not hasattr(part, "state_dict"):
                    warnings.warn(f"{name} has no state_dict, so any state of its own starts afresh.", stacklevel=1)
        if self.update > settings.updates:
            raise InputError(f"{path} has already made {self.update:,} updates, more than {settings.updates:,}.")
        self.metrics = folder.MetricsFile(path, self.update)
        if full:
            from pgtorch.records.dashboard import Dashboard  # light runs need not import TensorBoard

            self.dashboard = Dashboard(path, settings, self.update, world.note)

    def _objective(self) -> float:
        assert self.world.mdp is not None
        return metric_of(self.settings)(self.world.mdp, self.learner.policy()).item()

    def begin(self) -> None:
        (self.path / folder.SUMMARY).unlink(missing_ok=True)
        if folder.read_config(self.path) != self.settings:
            folder.write_config(self.path, self.settings)
        if self.dashboard:
            self.save()

    def log(self, row: dict[str, Any]) -> None:
        self.metrics.add(row)
        if self.dashboard:
            self.dashboard.add_row(row)

    def draw(self, pi: Tensor, final: bool = False) -> None:
        if not self.dashboard:
            return
        import matplotlib.style

        from pgtorch.figures.policy import pixels, plot_policy
        from pgtorch.records.dashboard import png

        with matplotlib.style.context("default"):  # the panels are cut at fixed places, whatever a matplotlibrc says
            picture = pixels(plot_policy(self.world.mdp, pi, self.settings.gamma))
        self.dashboard.add_picture(self.update, picture, 1 if self.world.mdp is None else 3)
        if final:
            publish(self.path / folder.PICTURE, png(picture))

    def flush(self) -> None:
        self.metrics.flush()
        if self.dashboard:
            self.dashboard.flush()

    def save(self) -> None:
        """The logs go first, so that they always reach at least as far as the checkpoint."""
        self.flush()
        if self.dashboard:
            progress = {"updates": self.update, "env_steps": self.env_steps, "settings": self.settings.stored()}
            checkpoint.save(
                self.path / folder.CHECKPOINT, progress | {"world": self.fingerprint} | self.learner.state_dict()
            )

    def finish(self, pi: Tensor, row: dict[str, Any], best: float | None) -> None:
        self.log(row)
        self.draw(pi, final=True)
        if self.dashboard:
            self.dashboard.finish(self.update)
        self.flush()
        results = {"updates": self.update, "env_steps": self.env_steps, "objective": row["objective"]}
        extras = {"estimate": row.get("estimate"), "note": self.world.note or None, "world": self.fingerprint}
        folder.write_summary(
            self.path,
            results | {"optimum": best, "gap": row["gap"]} | {k: v for k, v in extras.items() if v is not None},
        )

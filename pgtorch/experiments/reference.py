"""The reference policy of a run's KL penalty. It is written into the settings, so the run needs no other folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError
from pgtorch.experiments import plugins
from pgtorch.experiments.parts import build, part_of, seeded
from pgtorch.experiments.saved import trained_policy
from pgtorch.experiments.settings import Settings


def with_reference(settings: Settings, world: World, seeds: Sequence[int]) -> Settings:
    """The settings with the reference's probabilities among the metric's arguments, unless it is uniform."""
    if "reference" in settings.metric_kwargs:
        return settings
    if settings.reference is not None:
        if not settings.kl:
            raise InputError("reference is the policy that a KL penalty keeps near, so it needs kl above 0.")
        table = _of_run(Path(settings.reference), world)
    elif not settings.kl or not _takes_reference(settings):
        return settings
    else:
        table, *others = (_first_policy(settings, world, seed) for seed in seeds[:2])
        if any(not np.array_equal(table, other) for other in others):
            raise InputError(
                "each seed starts from another policy, so with kl each would have another objective. Choose one "
                "reference with --reference RUN, or start from the uniform policy."
            )
        allowed = np.ones(world.shape) if world.mdp is None else world.mdp.mask
        if np.allclose(table, allowed / allowed.sum(-1, keepdims=True), rtol=1e-15, atol=0):
            return settings
    if table.ndim > 2:
        raise InputError("the reference of a KL penalty is one table, so it cannot be a timed policy.")
    return settings.changed({"metric_kwargs.reference": table.tolist()})


def _takes_reference(settings: Settings) -> bool:
    is_own = part_of(settings, "metric").is_own
    return not is_own or bool(plugins.accepted(plugins.load(settings.metric), reference=None))


def _first_policy(settings: Settings, world: World, seed: int) -> Array:
    return np.asarray(build(replace(settings, seed=seed), "policy", world, seeded(seed))().detach().double())


def _of_run(folder: Path, world: World) -> Array:
    pi = trained_policy(folder)[1]
    if pi.shape[-2:] != world.shape:
        raise InputError(f"the policy of {folder} has shape {list(pi.shape)}, and this world's {list(world.shape)}.")
    return pi.numpy()

"""The numbers that a run logs, and when."""

from typing import Any

import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.agents.loop import Record, joined, trainable
from pgtorch.agents.team import Team
from pgtorch.errors import InputError
from pgtorch.estimators.reinforce import log_or_zero
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageReward, AverageValue, Metric
from pgtorch.records.settings import Settings
from pgtorch.scale import norm


def is_pictured(update: int) -> bool:
    """Updates 0, 10, 100, 1,000, and so on."""
    return update == 0 or (update >= 10 and str(update).rstrip("0") == "1")


def _or_none(metric: Metric, mdp: TabularMDP, pi: Tensor) -> list[Any]:
    """A metric that is not trained may be undefined, at γ = 1."""
    try:
        return metric(mdp, pi).tolist()
    except InputError:
        return [None] if len(pi) == 1 else [_or_none(metric, mdp, one[None])[0] for one in pi]


def rows_of(
    team: Team, record: Record, shares: list[Record], settings: Settings, best: float | None, env_steps: list[int]
) -> list[dict[str, Any]]:
    """A row for each learner, about the policy in `record`, which the team must still have."""
    mdp, sampled, nothing = record.mdp, settings.gradient != "exact", [None] * len(shares)
    columns: dict[str, list[Any]] = {"update": [record.update] * len(shares), "env_steps": env_steps}
    columns |= {"objective": nothing, "gap": nothing}
    if mdp is not None:
        truth = record.metric(mdp, team()) if sampled else record.objective
        objectives = truth.tolist()
        columns |= {"objective": objectives, "gap": [best - objective for objective in objectives]}
        weights = settings.weights if settings.gamma < 1 or settings.weights != "stationary" else "initial"
        for name, metric in (("value", AverageValue(settings.gamma, weights)), ("reward", AverageReward())):
            known = name == settings.metric and not settings.entropy
            columns[f"average_{name}"] = objectives if known else _or_none(metric, mdp, record.pi)
    gradients = [share.gradient.numpy().ravel() for share in shares]
    columns["entropy"] = [float(-(pi * log_or_zero(pi)).sum()) / len(pi) + 0.0 for pi in record.pi.numpy()]
    columns["gradient_norm"] = norms = list(map(_norm, gradients))
    if sampled:
        columns["estimate"] = record.objective.tolist()
        columns["cut_share"] = nothing if record.tally is None else record.tally.cut.tolist()
    if sampled and mdp is not None:
        parts = iter(torch.autograd.grad(truth.sum(), trainable(team)))
        truths = [joined([next(parts) for _ in own]).numpy().ravel() for own in team.own_parameters]
        cases = list(zip(gradients, norms, truths, map(_norm, truths), strict=True))
        columns["gradient_cosine"] = [float((g / a * t / b).sum()) if a and b else 0.0 for g, a, t, b in cases]
        columns["gradient_error"] = [_norm(g - t) / b if b else None for g, _, t, b in cases]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _norm(vector: Array) -> float:
    return float(norm(vector))

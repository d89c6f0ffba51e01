"""The numbers that a run logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat, TypeAlias

import torch
from torch import Tensor

from pgtorch._runtime.autograd import grad_or_zeros
from pgtorch._runtime.compiled import Array
from pgtorch.agents.learner import Learner
from pgtorch.agents.record import Record
from pgtorch.errors import InputError
from pgtorch.experiments.settings import Settings
from pgtorch.model.entropy import entropies
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import joined, trainable
from pgtorch.model.scale import norm
from pgtorch.objectives.metrics import AverageReward, AverageValue
from pgtorch.objectives.protocol import Objective, returns_of
from pgtorch.solver.routes import is_long_run_cheap

Row: TypeAlias = dict[str, Any]
Logged: TypeAlias = SupportsFloat | Callable[[], SupportsFloat]
#: The exact objective and its gradient, against which an estimate is judged.
Truth: TypeAlias = tuple[float, Array]
_ROUNDING = 1e-14  # of an exact value, relative to its size
_OUR_COLUMNS = {"update", "env_steps", "objective", "gap", "average_value", "average_reward", "entropy", "estimate"}
_OUR_COLUMNS |= {"gradient_norm", "gradient_cosine", "gradient_error"}


def _or_none(metric: Objective, mdp: TabularMDP, pis: Tensor) -> list[Any]:
    """A metric that is not trained may be undefined, at γ = 1."""
    if returns_of(metric).long_run and not is_long_run_cheap(mdp):
        return [None] * len(pis)
    try:
        return metric(mdp, pis).tolist()
    except InputError:
        return [None] if len(pis) == 1 else [_or_none(metric, mdp, pi[None])[0] for pi in pis]


def _gap(best: float, value: float) -> float:
    return 0.0 if math.isclose(best, value, rel_tol=_ROUNDING) else best - value


def policy_columns(
    mdp: TabularMDP | None,
    pis: Tensor,
    objectives: Sequence[Any],
    settings: Settings,
    trained: Objective,
    best: float | None,
) -> list[Row]:
    """What any run can log of policies [B, S, A], given their exact objectives."""
    columns = {"objective": objectives, "gap": [None if best is None else _gap(best, value) for value in objectives]}
    if mdp is not None and pis.ndim == 3:  # a timed policy has no value without its time limit
        weights = settings.weights if settings.gamma < 1 or settings.weights != "stationary" else "initial"
        for name, metric in (("value", AverageValue(settings.gamma, weights)), ("reward", AverageReward())):
            known = type(metric) is type(trained) and repr(metric) == repr(trained)
            columns[f"average_{name}"] = objectives if known else _or_none(metric, mdp, pis)
    columns["entropy"] = (entropies(pis).flatten(1).numpy().mean(1) + 0.0).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def truth_of(mdp: TabularMDP, learner: Learner) -> Truth:
    """At the learner's policy as it stands."""
    objective = learner.metric(mdp, learner.policy()).sum()
    gradient = grad_or_zeros(objective, trainable(learner.policy))
    return objective.item(), joined(gradient).numpy()


def rows_of(
    records: Sequence[Record], truths: Sequence[Truth | None], settings: Settings, best: float | None
) -> list[Row]:
    """A row for each record, given the truth at its policy if its gradient is sampled and there is a model."""
    first = records[0]
    found = [(record.objective.sum() if record.objective.ndim else record.objective).item() for record in records]
    flat = torch.stack([record.gradient for record in records]).numpy().reshape(len(records), -1)
    sizes = norm(flat.T, 0).tolist()  # NumPy adds up each gradient in the same order, however many there are
    objectives = found if first.is_exact else [truth and truth[0] for truth in truths]
    pis = torch.stack([record.pi for record in records])
    rows = policy_columns(first.mdp, pis, objectives, settings, first.metric, best)
    for index, (row, record, truth) in enumerate(zip(rows, records, truths, strict=True)):
        row["gradient_norm"] = size = sizes[index]
        if not record.is_exact:
            row |= {"estimate": found[index], "cut_share": None}
        if truth is not None:
            gradient, true = flat[index], truth[1].ravel()
            true_size = norm(true)
            row["gradient_cosine"] = float((gradient / size * true / true_size).sum()) if size and true_size else 0.0
            row["gradient_error"] = float(norm(gradient - true) / true_size) if true_size else None
    return rows


def own_columns(logged: Mapping[str, Logged]) -> Row:
    """The values that a method logs, as numbers."""
    for name in logged:
        if not isinstance(name, str) or not name.isprintable() or not name or name in _OUR_COLUMNS:
            raise InputError(f"a logged value cannot be named {name!r}. Use plain text that is no column of the run's.")
    return {name: _number(name, value() if callable(value) else value) for name, value in logged.items()}


def _number(name: str, value: SupportsFloat) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the logged value {name} must be one number, not {value!r:.80}.") from None
    return None if math.isnan(number) else number

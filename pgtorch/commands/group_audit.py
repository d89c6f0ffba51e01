"""The audit of group estimators: what RLOO, Dr. GRPO and GRPO estimate, side by side."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from pgtorch.agents.estimators.grpo import GRPO, RLOO
from pgtorch.analysis.bias import angle_and_scale, logit_gradient, rounding_in
from pgtorch.commands.cli import say, table
from pgtorch.errors import InputError, printable
from pgtorch.figures.style import PALETTE, save_figure
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import norm
from pgtorch.objectives.protocol import Objective, returns_of

_RULES = {
    "RLOO": RLOO,
    "Dr. GRPO": {"standardize": False, "divide": None},
    "GRPO, no divisor": {"divide": None},
    "GRPO, by episode length": {"divide": "episode"},
    "GRPO, by batch length": {"divide": "batch"},
}
_KL_TERMS = {"KL in the reward": "reward", "k2 in the loss": "k2", "k3 in the loss": "k3"}
_KEY = """\
Every figure is exact, for one update of {groups:,} groups of {size:,} episodes.
angle     between the estimator's mean and the gradient: above 0, it climbs something else
scale     the mean's projection on the gradient, over the gradient: another learning rate undoes it
bias      the norm of the mean error, over the gradient's norm
variance  over the squared norm of the estimator's own mean, so that scale makes no difference"""


class Finding(NamedTuple):
    name: str
    angle: float
    scale: float
    bias: float
    variance: float


def audit_groups(
    mdp: TabularMDP,
    pi: Tensor,
    plain: Objective,
    penalised: Objective,
    own: GRPO,
    trained: Objective | None,
    title: str,
    out: Path,
) -> None:
    """`own` gives the sizes of every variant. With the objective that a run `trained`, it gets a row of its own."""
    sizes = GRPO(own.group_size, own.groups, horizon=own.horizon)
    kl = returns_of(penalised).penalty.weight
    parts = {
        "Baselines and divisors, with no KL penalty": [
            (name, replace(sizes, **options), plain) for name, options in _RULES.items()
        ],
        f"RLOO with a KL penalty of {kl:g}": [
            (name, replace(sizes, **RLOO, kl_term=term), penalised) for name, term in _KL_TERMS.items()
        ],
    }
    if trained:
        parts["The run"] = [("its own estimator", own, trained)]
    lines, findings, reasons = [f"{title}; gradients by tabular logits"], [], {}
    for heading, variants in parts.items():
        rows = []
        for name, estimator, metric in variants:
            try:
                findings.append(found := _examine(name, estimator, mdp, pi, metric))
            except InputError as error:
                reasons[name] = str(error)
                rows.append([name, *"----"])
            else:
                rows.append(
                    [name, f"{found.angle:.2f}°", f"{found.scale:.4g}", f"{found.bias:.2%}", f"{found.variance:.3g}"]
                )
        lines += ["", heading, table(["", "angle", "scale", "bias", "variance"], rows)]
    if not findings:
        raise InputError(f"{next(iter(reasons.values()))} A short --horizon with --gamma 1 makes few returns.")
    lines += ["", _KEY.format(groups=own.groups, size=own.group_size)]
    say("\n".join([*lines, *(f"No figures for {name}: {reason}" for name, reason in reasons.items())]))
    save_figure(_figure(findings, title), out)
    say(f"\nSaved {out}")


def _examine(name: str, estimator: GRPO, mdp: TabularMDP, pi: Tensor, metric: Objective) -> Finding:
    truth = logit_gradient(lambda pi: metric(mdp, pi), pi)
    if norm(truth) <= max(1e3 * rounding_in(lambda pi: metric(mdp, pi), pi, truth), 1e-100):
        raise InputError("the true gradient is 0 at this policy, to within rounding, so no error can be measured.")
    moments = estimator.moments(mdp, pi, metric)
    mean = moments.mean.numpy()
    variance = float(moments.total_variance) / float(norm(mean)) ** 2 if mean.any() else math.inf
    return Finding(name, *angle_and_scale(mean, truth), float(norm(mean - truth) / norm(truth)), variance)


def _figure(findings: list[Finding], title: str) -> Figure:
    figure = Figure(figsize=(11, 1.3 + 0.32 * len(findings)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    names, angles, scales, _, variances = zip(*findings, strict=True)
    angles = tuple(round(angle, 2) for angle in angles)
    panels = {"Angle to ∇J (degrees)": angles, "Scale along ∇J": scales, "Variance / ‖mean‖²": variances}
    for axes, (label, values), colour in zip(figure.subplots(1, 3, sharey=True), panels.items(), PALETTE, strict=False):
        bars = axes.barh(names, np.nan_to_num(values, posinf=0), color=colour, height=0.6)
        axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=3)
        axes.margins(x=0.15)
        axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    return figure

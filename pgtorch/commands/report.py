"""What `train` says before, during and after a run."""

import statistics
import warnings
from pathlib import Path

import numpy as np
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.agents.replay import OwnCode
from pgtorch.commands.cli import quoted, table
from pgtorch.envs.readers.sources import World
from pgtorch.experiments import plugins
from pgtorch.experiments.parts import build, part_of
from pgtorch.experiments.records import checkpoint
from pgtorch.experiments.records.folder import CHECKPOINT, PICTURE, read_metrics, read_summary
from pgtorch.experiments.running import Progress
from pgtorch.experiments.saved import stored_policy
from pgtorch.experiments.settings import Settings, as_words
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.protocol import knows, returns_of
from pgtorch.solver.graph import reach
from pgtorch.solver.improvement import prune, transitions_of

_ARROWS = {(-1, 0): "↑", (0, 1): "→", (1, 0): "↓", (0, -1): "←", (0, 0): "○"}
_MAX_ROWS, _MAX_COLUMNS, _LINE = 32, 40, 110


def metric_name(settings: Settings) -> str:
    if describe := part_of(settings, "metric").describe:
        weights = {"entropy": settings.entropy, "KL penalty": settings.kl}
        terms = " and ".join(f"{name} {weight:g}" for name, weight in weights.items() if weight)
        return describe(settings) + (f" with {terms}" if terms else "")
    takes_gamma = plugins.accepted(plugins.load(settings.metric), gamma=settings.gamma)
    if takes_gamma and settings.metric_kwargs.get("gamma", settings.gamma) == settings.gamma:
        return f"objective {settings.metric} (gamma {settings.gamma:.12g})"
    return f"objective {settings.metric}"


def heading(settings: Settings, world: World, seeds: int, steps_env: bool) -> str:
    how = f"{settings.gradient} gradient{' through env.step' if steps_env else ''}, {settings.optimizer}"
    how = f"the exact mean of the {how}" if settings.expected and not part_of(settings, "gradient").is_exact else how
    lines = [
        f"{settings.env}: {world.shape[0]:,} states, {world.shape[1]} actions",
        f"Maximising the {metric_name(settings)}: {how}" + (f", {seeds} seeds" if seeds > 1 else ""),
    ]
    if settings.loss:
        lines.append(f"Loss: {settings.loss} {as_words(settings.loss_kwargs)}".rstrip())
    if settings.behavior:
        lines.append(f"Behaviour: {as_words(settings.behavior)}")
    if world.note:
        lines.append(world.note + ("" if world.mdp else " So there is no exact objective, optimum or gap."))
    return "\n".join(lines)


def which_loop(reason: Exception | None) -> str:
    if reason is None:
        return "Loop: replayed in a kernel"
    return f"Loop: eager PyTorch, because {reason}" + (" with --compile" if isinstance(reason, OwnCode) else "")


def warn_if_blind(settings: Settings, world: World, best: float | None) -> None:
    """Warn if a policy can be optimal without ever doing anything useful."""
    mdp = world.mdp
    metric = build(settings, "metric")
    if mdp is None or best is None or not knows(metric, "returns") or (returns := returns_of(metric)).entropy:
        return
    initial = mdp.table.initial
    onward = ~mdp.terminated
    rewards = mdp.mean_rewards
    if not returns.long_run and np.ptp(rewards[(initial > 0)[:, None] & mdp.mask]):
        return
    alive = reach(mdp.n_states, mdp.state[onward], mdp.next_state[onward], np.flatnonzero(initial)) >= 0
    if np.ptp(rewards[alive[:, None] & mdp.mask]) == 0 and (returns.long_run or not rewards.any() or onward.all()):
        warnings.warn("every step pays the same, so this metric cannot tell policies apart.", stacklevel=1)
    elif returns.long_run and mdp.terminated[alive[mdp.state]].any():
        # Look for a way to earn the best rate at every step, from the start, and never finish.
        idle = (rewards >= best / returns.scale - 1e-12 * mdp.expected(np.abs(mdp.table.reward))) & (
            mdp.expected(mdp.terminated) == 0
        )
        idle &= mdp.mask
        prune(transitions_of(mdp), idle)
        if idle[initial > 0].any(-1).all():
            warnings.warn(
                "in this world, standing still or wandering without ever finishing is optimal in the long run, so "
                "this metric cannot tell useful policies apart. Use --metric value with fixed weights.",
                stacklevel=1,
            )


def _digits(value: float) -> str:
    return "z.6f" if 1e-3 <= abs(value) < 1e9 else "z.6g"


def _advice(settings: Settings, gaps: Array, best: float) -> list[str]:
    """What is known to close a gap that is left: by the run's own history, or by theory."""
    if len(gaps) < 2 or gaps[-1] <= 1e-6 * max(gaps[0], abs(best)) or not part_of(settings, "gradient").is_exact:
        return []
    advice = []
    if gaps[-1] < 0.99 * gaps[-2]:
        advice.append("The gap was still falling, so more --updates would narrow it.")
    has_advantages = knows(build(settings, "metric"), "advantages")
    if has_advantages and part_of(settings, "policy").is_tabular and part_of(settings, "optimizer").can_stall:
        advice.append("With exact gradients and a table, --optimizer natural converges to the optimum.")
    return advice


def status(progress: Progress) -> str:
    rows = progress.rows()
    objective = rows[0]["objective"]
    formats = {"estimate": ".6g"} if objective is None else {"objective": _digits(objective), "gap": ".3g"}
    shown = {name: form for name, form in formats.items() if rows[0][name] is not None}
    return "  ".join(f"{name} {statistics.fmean(row[name] for row in rows):{form}}" for name, form in shown.items())


def closing(runs: dict[Path, Settings], world: World, out: Path) -> str:
    first, settings = next(iter(runs.items()))
    lines = [""]
    summaries = [read_summary(path) or {} for path in runs]
    if len(runs) == 1 and settings.record == "full" and world.mdp is not None:
        pi = stored_policy(checkpoint.load(first / CHECKPOINT), settings)().detach().double()
        lines += _policy_lines(world.mdp, pi, settings.gamma, settings.time_limit)

    def result(key: str, form: str, remark: str = "") -> str:
        values = [summary.get(key, 0.0) for summary in summaries]
        spread = f"  (mean of {len(values)} seeds, from {min(values):{form}} to {max(values):{form}})"
        spread = spread if len(runs) > 1 and key != "optimum" else ""
        return f"{key:10} {statistics.fmean(values):{form}}{spread}{remark}"

    if world.mdp is None:
        lines.append(result("estimate", ".6g", "  (sampled: there is no model to give the exact value)"))
    elif summaries[0]["optimum"] is None:
        lines.append(result("objective", _digits(summaries[0]["objective"]), "  (it knows no optimum)"))
    else:
        digits = _digits(summaries[0]["optimum"])
        lines.append(result("objective", digits))
        lines.append(result("optimum", digits, "  (regularised)" if settings.entropy or settings.kl else ""))
        if settings.time_limit and not part_of(settings, "policy").is_timed:
            lines.append(result("gap", ".3g", "  (a bound: the optimum is that of a policy that knows the step)"))
        else:
            is_tabular = part_of(settings, "policy").is_tabular
            lines.append(result("gap", ".3g", "" if is_tabular else "  (to the tabular optimum)"))
            lines += _advice(settings, read_metrics(first)["gap"], summaries[0]["optimum"])
    lines += ["", f"Saved in {out}"]
    if settings.record == "full":
        root = "runs" if out.parts[:1] == ("runs",) else str(out)
        lines.append(f"Dashboard: tensorboard --logdir {quoted(root)}")
    return "\n".join(lines)


def _policy_lines(mdp: TabularMDP, pi: Tensor, gamma: float, time_limit: int | None) -> list[str]:
    """The likeliest action and the value of each state; on a grid, side by side if they fit."""
    from pgtorch.figures.policy import brief, values_or_nan

    terms = f"gamma {gamma:.12g}" + (f", within {time_limit:,} steps" if time_limit else "")
    if pi.ndim > 2:
        return [f"The policy is drawn at a few steps in {PICTURE}.", ""]
    if mdp.grid is None and mdp.n_states <= _MAX_ROWS:
        states = mdp.state_names or range(mdp.n_states)
        actions = mdp.action_names or range(mdp.n_actions)
        values = values_or_nan(mdp, pi, gamma, time_limit)
        acting = np.flatnonzero(~mdp.terminal_states())
        rows = [
            [str(states[s]), str(actions[pi[s].argmax()]), f"{pi[s].max():.0%}", f"{values[s]:z.6g}"] for s in acting
        ]
        header = [mdp.captions[0], f"likeliest {mdp.captions[1]}", "chance", f"value ({terms})"]
        return [table(header, rows), ""]
    if mdp.grid is None or len(mdp.grid.rows) > _MAX_ROWS or len(mdp.grid.rows[0]) > _MAX_COLUMNS:
        return [f"The policy and its values are drawn in {PICTURE}.", ""]
    cells = mdp.grid.cells()
    values = values_or_nan(mdp, pi, gamma, time_limit)
    arrows = cells.copy()
    numbers = cells.astype(object)
    arrows[cells != "#"] = [_ARROWS.get(mdp.grid.moves[action], "?") for action in pi.argmax(-1)]
    numbers[cells != "#"] = [brief(value, np.abs(values).max()) for value in values]
    width = max(map(len, numbers.ravel()))
    left = ["Policy", *(" ".join(row) for row in np.where(np.isin(cells, ["G", "H"]), cells, arrows))]
    right = [f"Values ({terms})", *(" ".join(cell.rjust(width) for cell in row) for row in numbers)]
    if len(left[1]) + len(right[1]) + 4 <= _LINE:
        return [f"{a:{max(6, len(left[1]))}}    {b}" for a, b in zip(left, right, strict=True)] + [""]
    return [*left, "", *(right if len(right[1]) <= _LINE else [f"The values are drawn in {PICTURE}."]), ""]

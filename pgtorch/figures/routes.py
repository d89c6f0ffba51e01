"""A policy on a grid too large for arrows, drawn as the rivers that its likeliest actions make."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from pgtorch._runtime.compiled import Array
from pgtorch.envs.grid import neighbours
from pgtorch.figures.style import PALETTE
from pgtorch.model.mdp import Grid

_MOST_LINES = 25_000


def _drained(following: Array) -> Array:
    """How many states' routes pass through each, counting only the way into a cycle."""
    onward = following.tolist()
    counts = [1] * len(following)
    waiting = np.bincount(following, minlength=len(following)).tolist()
    ready = [state for state, count in enumerate(waiting) if not count]
    for state in ready:
        counts[onward[state]] += counts[state]
        waiting[onward[state]] -= 1
        if not waiting[onward[state]]:
            ready.append(onward[state])
    return np.array(counts)


def draw_routes(axes: Axes, grid: Grid, pi: Array, acting: Array, start: int) -> list[Any]:
    """Lines that widen as routes join, and the route from `start`. Returns what the legend should show."""
    states, places = np.arange(len(pi)), np.argwhere(grid.cells() != "#")[:, ::-1]
    target = neighbours(grid)[states, pi.argmax(-1)]
    following = np.where(acting & (target >= 0) & (np.ptp(pi, axis=-1) >= 0.01), target, states)
    counts = _drained(following) * (following != states)
    shown = np.argsort(counts)[-_MOST_LINES:]
    shown = shown[counts[shown] > 0]
    widths = 0.3 + 1.4 * np.log(counts[shown]) / np.log(len(pi))
    lines = np.stack([places[shown], places[following[shown]]], 1)
    axes.add_collection(LineCollection(lines, colors=PALETTE[0], linewidths=widths, capstyle="round"))  # type: ignore[arg-type]
    route = {start: None}
    while (start := int(following[start])) not in route:
        route[start] = None
    (path,) = axes.plot(*places[list(route)].T, color=PALETTE[5], linewidth=2, label="route from the start")
    axes.plot(*places[start], "o", color=PALETTE[5], clip_on=False)
    return [Line2D([], [], color=PALETTE[0], label="likeliest moves, wider as they join"), path]

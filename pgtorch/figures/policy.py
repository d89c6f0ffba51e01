"""A policy, its values and where it spends its time, as one Matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm, Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.checks import as_tensor, one_policy
from pgtorch.envs.tabular import COLOURS, paint
from pgtorch.errors import InputError, check_number
from pgtorch.figures.style import PALETTE, shorten_ticks
from pgtorch.mdp import Grid, TabularMDP
from pgtorch.values import state_values, stationary_distribution

_WALLS_UP_TO, _ARROWS_UP_TO, _NUMBERS_UP_TO = 130, 41, 8  # cells along the longer side
_STRIPES_UP_TO = 150  # states or actions of a chart, at two pixels each
_ARROW = np.array([(0, -0.07), (0.6, -0.07), (0.55, -0.24), (1, 0), (0.55, 0.24), (0.6, 0.07), (0, 0.07)])
_DISC = 0.4 * np.stack([np.cos(angles := np.linspace(0, 2 * np.pi, 16)), np.sin(angles)], -1)
_MOVES = {(-1, 0): "up", (0, 1): "right", (1, 0): "down", (0, -1): "left", (0, 0): "stay"}


def values_or_nan(mdp: TabularMDP, pi: Tensor, gamma: float) -> Array:
    """v_π, or NaN if γ = 1 leaves some state without one."""
    try:
        return state_values(mdp, pi, gamma).numpy()
    except InputError:
        return np.full(mdp.n_states, np.nan)


def plot_policy(mdp: TabularMDP | None, pi: Tensor, gamma: float = 0.9) -> Figure:
    """The action probabilities, v_π at `gamma`, and d_π: on the grid if the world is one, otherwise as charts.

    With no MDP it shows the probabilities alone.
    """
    gamma, grid = check_number("gamma", gamma, 0, 1), None if mdp is None else mdp.grid
    pi = as_tensor(pi).detach().cpu() if mdp is None else one_policy(mdp, pi)
    shape = (1, 1) if grid is None else (len(grid.rows), len(grid.rows[0]))
    panels, side = 1 if mdp is None else 3, 4.0 if max(shape) <= 25 else 7.0
    height = side * 0.8 * float(np.clip(shape[0] / shape[1], 0.3, 1)) + 1.3
    figure = Figure(figsize=(side * panels, height), dpi=100)
    FigureCanvasAgg(figure)

    def panel(index: int, title: str) -> tuple[Axes, tuple[float, float, float, float]]:
        """A third of the figure, and the place for its colour bar. A fixed layout draws three times faster."""
        left, width = (index + (0.14 if grid else 0.17)) / panels, 0.76 / panels
        bottom = (0.75 if grid else 1.1 if index == 0 else 0.6) / height
        axes = figure.add_axes((left, bottom, width, 1 - bottom - 0.45 / height))
        axes.set_title(title, y=1.01)
        return axes, (left, 0.4 / height, width, 0.12 / height)

    def colour_bar(image: Any, place: tuple[float, float, float, float]) -> None:
        bar = figure.colorbar(image, figure.add_axes(place), orientation="horizontal")
        bar.minorticks_off()
        if not isinstance(image.norm, LogNorm):
            bar.locator = MaxNLocator(4)

    axes, place = panel(0, "Policy π(a|s)")
    if grid is None:
        extent = -0.5, len(pi) - 0.5, pi.shape[1] - 0.5, -0.5
        options = {"aspect": "auto", "cmap": "Blues", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
        image = axes.imshow(_within_pixels(pi.numpy().T), extent=extent, **options)  # type: ignore[arg-type]
        _label(axes, "action").yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_title(axes.get_title() + ", smoothed" * (max(pi.shape) > _STRIPES_UP_TO), y=1.01)
        colour_bar(image, place)
    else:
        _draw_policy(axes, grid, pi.numpy())
    if mdp is None:
        return figure
    values, shares = values_or_nan(mdp, pi, gamma), stationary_distribution(mdp, pi).numpy()
    titles = f"Value v(s), γ = {gamma:.12g}", "Share of time d(s)"
    for index, (title, numbers) in enumerate(zip(titles, (values, shares), strict=True), 1):
        axes, place = panel(index, title + (": undefined" if np.isnan(numbers).all() else ""))
        if grid is None:
            edges = np.arange(len(numbers) + 1) - 0.5
            axes.stairs(numbers, edges, fill=True, color=PALETTE[0], linewidth=0.5, edgecolor=PALETTE[0])
            _label(axes, "")
        else:
            colour_bar(_draw_numbers(axes, grid, numbers, shares=index == 2), place)
    return figure


def _within_pixels(table: Array) -> Array:
    """Average neighbouring entries where there are too many to draw. Picking one for each pixel invents patterns."""
    width, height = (side if side <= _STRIPES_UP_TO else _STRIPES_UP_TO // 2 for side in table.shape[::-1])
    return np.asarray(Image.fromarray(table.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))


def _label(axes: Axes, vertical: str) -> Axes:
    axes.set(xlabel="state", ylabel=vertical)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    shorten_ticks(axes.xaxis)
    return axes


def _frame(axes: Axes, cells: Array) -> None:
    axes.set(xticks=[], yticks=[])
    if max(cells.shape) <= _ARROWS_UP_TO:
        rows, columns = (np.arange(side + 1) - 0.5 for side in cells.shape)
        axes.hlines(rows, columns[0], columns[-1], "0.75", linewidth=0.5)
        axes.vlines(columns, rows[0], rows[-1], "0.75", linewidth=0.5)


def _without_walls(field: Array, cells: Array) -> Array:
    """Walls a pixel wide would drown the colours, so each takes that of the nearest state."""
    rows, columns = distance_transform_edt(cells == "#", return_distances=False, return_indices=True)
    return np.asarray(field[rows, columns])


def _draw_policy(axes: Axes, grid: Grid, pi: Array) -> None:
    """An arrow for each action, as long as it is likely. A large grid gets the colour of the likeliest."""
    cells = grid.cells()
    picture, (rows, columns) = paint(cells), np.nonzero(cells != "#")
    if max(cells.shape) <= _ARROWS_UP_TO:
        shapes, acting = [], ~np.isin(cells[rows, columns], ["G", "H"])
        for (down, right), chances in zip(grid.moves, pi.T, strict=True):
            shape = _ARROW @ [[right, down], [-down, right]] if down or right else _DISC
            shown = acting & (chances > 0.01)
            centres = np.stack([columns, rows], -1)[shown, None]
            shapes += list(centres + 0.46 * np.sqrt(chances[shown, None, None]) * shape)
        axes.add_collection(PolyCollection(shapes, facecolors="black", linewidths=0))
        kinds = {"target": "T", "goal": "G", "forbidden": "X", "hole": "H", "wall": "#"}
        key = {name: np.divide(COLOURS[cell], 255) for name, cell in kinds.items() if cell in cells}
    else:
        colours = to_rgba_array(np.resize(PALETTE[:5], len(grid.moves)))[:, :3]
        picture[rows, columns] = 255 * np.where(np.ptp(pi, axis=-1)[:, None] < 0.01, 0.9, colours[pi.argmax(-1)])
        key = {_MOVES.get(move, str(move)): colour for move, colour in zip(grid.moves, colours, strict=True)}
        key["undecided"] = np.full(3, 0.9)
        picture = _without_walls(picture, cells) if max(cells.shape) > _WALLS_UP_TO else picture
    axes.imshow(picture)
    _frame(axes, cells)
    handles = [Patch(color=tuple(colour), label=name) for name, colour in key.items()]
    axes.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.02), ncols=3, frameon=False, columnspacing=1
    )


def _draw_numbers(axes: Axes, grid: Grid, numbers: Array, shares: bool) -> Any:
    cells = grid.cells()
    field, small = np.full(cells.shape, np.nan), max(cells.shape) <= _ARROWS_UP_TO
    scale: Normalize = Normalize(0 if shares else None)
    if shares and not small:  # on a large grid, nearly all of d_π lies on a few cells
        scale = LogNorm(numbers.max() * 1e-8, numbers.max())
        numbers = numbers.clip(min=numbers.max() * 1e-8)
    field[cells != "#"] = numbers
    field = _without_walls(field, cells) if max(cells.shape) > _WALLS_UP_TO else field
    colours = colormaps["Purples" if shares else "viridis"].with_extremes(bad=tuple(np.divide(COLOURS["#"], 255)))
    image = axes.imshow(field, cmap=colours, norm=scale)
    _frame(axes, cells)
    if shares and not small:
        row, column = np.argwhere(cells != "#")[numbers.argmax()]
        axes.autoscale(False)
        axes.plot(column, row, "o", markersize=14, color=PALETTE[5], fillstyle="none", clip_on=False)
        axes.set_title(axes.get_title() + ", with its peak circled", y=1.01)
    if max(cells.shape) <= _NUMBERS_UP_TO:
        for (row, column), number in np.ndenumerate(field):
            if not np.isnan(number):
                dark = np.dot(colours(scale(number))[:3], (0.3, 0.6, 0.1)) < 0.5
                text = f"{number:.2f}" if shares else brief(number, np.abs(numbers).max())
                size = min(10, 56 / max(cells.shape))
                axes.text(column, row, text, ha="center", va="center", size=size, color="white" if dark else "black")
    return image


def brief(number: float, largest: float) -> str:
    """A table's entry, with the decimals that suit its largest one."""
    if not 0.01 <= largest < 1e5:
        return f"{number:z.2g}"
    return f"{number:z.{2 if largest < 2 else 1 if largest < 100 else 0}f}"


def pixels(figure: Figure) -> Array:
    """The figure as RGB, [height, width, 3]."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]

"""A policy, its values and where it spends its time, as one Matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import IdentityTransform
from PIL import Image
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.envs.tabular import COLOURS, paint
from pgtorch.errors import InputError, check_number, printable
from pgtorch.figures.routes import draw_routes
from pgtorch.figures.style import PALETTE, ShownFigure, shorten_ticks
from pgtorch.model.checks import as_tensor, one_policy
from pgtorch.model.mdp import Grid, TabularMDP
from pgtorch.objectives.finite_horizon import TimeLimited
from pgtorch.objectives.values import state_values, stationary_distribution
from pgtorch.solver.routes import is_long_run_cheap

_WALLS_UP_TO, _ARROWS_UP_TO, _NUMBERS_UP_TO = 130, 41, 8  # cells along the longer side
_STRIPES_UP_TO = 150  # states or actions of a chart, at two pixels each
_ARROW = np.array([(0, -0.07), (0.6, -0.07), (0.55, -0.24), (1, 0), (0.55, 0.24), (0.6, 0.07), (0, 0.07)])
_DISC = 0.4 * np.stack([np.cos(angles := np.linspace(0, 2 * np.pi, 16)), np.sin(angles)], -1)


def values_or_nan(mdp: TabularMDP, pi: Tensor, gamma: float, time_limit: int | None = None) -> Array:
    """v_π, or NaN if γ = 1 leaves some state without one. As a batch, it needs no more kernels than an optimum."""
    if time_limit:
        return TimeLimited(time_limit, gamma).first_values(mdp, pi[None, None], np.zeros(mdp.n_states))[0].numpy()
    try:
        return state_values(mdp, pi[None], gamma)[0].numpy()
    except InputError:
        return np.full(mdp.n_states, np.nan)


class _Panels:
    """Panels side by side, each with a place for its colour bar. A fixed layout draws three times faster."""

    def __init__(self, count: int, grid: Grid | None) -> None:
        shape = (1, 1) if grid is None else (len(grid.rows), len(grid.rows[0]))
        side = 4.0 if max(shape) <= 25 else 7.0
        self.count = count
        self.on_grid = grid is not None
        self.height = side * 0.8 * float(np.clip(shape[0] / shape[1], 0.3, 1)) + 1.3
        self.figure = ShownFigure(figsize=(side * count, self.height), dpi=100)

    def add(self, index: int, title: str, has_bar: bool = True) -> Axes:
        self._left = (index + (0.14 if self.on_grid else 0.17)) / self.count
        self._width = 0.76 / self.count
        bottom = (0.75 if self.on_grid else 1.1 if has_bar else 0.6) / self.height
        axes = self.figure.add_axes((self._left, bottom, self._width, 1 - bottom - 0.45 / self.height))
        axes.set_title(title, y=1.01)
        return axes

    def colour_bar(self, image: Any) -> None:
        """Under the latest panel."""
        place = self.figure.add_axes((self._left, 0.4 / self.height, self._width, 0.12 / self.height))
        bar = self.figure.colorbar(image, place, orientation="horizontal")
        bar.minorticks_off()
        if not isinstance(image.norm, LogNorm):
            bar.locator = MaxNLocator(4)


def plot_policy(mdp: TabularMDP | None, pi: Tensor, gamma: float = 0.9, *, time_limit: int | None = None) -> Figure:
    """Draw a policy's action probabilities, its values and its stationary distribution, on the grid if there is one.

    Args:
        mdp: The environment's model, or None to draw the probabilities alone.
        pi: One policy's probabilities, [S, A]. A timed policy [T, S, A] is drawn at a few of its steps.
        gamma: The discount of the values.
        time_limit: Count only this many steps in the values.

    Returns:
        A Matplotlib figure.

    Example:
        >>> figure = pg.plot_policy(pg.make_mdp("pgtorch/GridWorld-v0"), pg.SoftmaxPolicy(25, 5)())
        >>> figure.savefig("policy.png")
    """
    gamma = check_number("gamma", gamma, 0, 1)
    grid = mdp.grid if mdp else None
    pi = as_tensor(pi).detach().cpu()
    tables = {"Policy π(a|s)": pi}
    if pi.ndim == 3:  # at first most states cannot have been reached, and a policy changes most at the end
        steps = sorted({len(pi) // 4, len(pi) - 1 - len(pi) // 8, len(pi) - 1})
        tables = {f"Policy at step {t} of {len(pi)}": pi[t] for t in steps}
    alone = mdp is None or pi.ndim == 3
    panels = _Panels(len(tables) if alone else 3, grid)
    for index, (title, table) in enumerate(tables.items()):
        axes = panels.add(index, title)
        chances = (table if mdp is None else one_policy(mdp, table)).numpy()
        if grid is None:
            panels.colour_bar(_chart_policy(axes, mdp, chances))
        else:
            _draw_policy(axes, grid, chances, mdp.table.initial)  # type: ignore[union-attr]
    if mdp is None or alone:
        return panels.figure
    pi = one_policy(mdp, pi)
    values = values_or_nan(mdp, pi, gamma, time_limit)
    shares = np.full(mdp.n_states, np.nan)
    if is_long_run_cheap(mdp):
        shares = stationary_distribution(mdp, pi[None])[0].numpy()
    for index, title, numbers, excuse in (
        (1, f"Value v(s), γ = {gamma:.12g}" + (f", {time_limit:,} steps" if time_limit else ""), values, "undefined"),
        (2, "Share of time d(s)", shares, "too costly"),
    ):
        axes = panels.add(index, f"{title}: {excuse}" if np.isnan(numbers).all() else title, has_bar=False)
        if grid is None:
            bins = np.unique(np.linspace(0, len(numbers), 2001).astype(int))  # each drawn from its least to its most
            low, high = (side.reduceat(numbers, bins[:-1]) for side in (np.minimum, np.maximum))
            style: dict[str, Any] = {"color": PALETTE[0], "linewidth": 0.5, "edgecolor": PALETTE[0]}
            axes.stairs(np.fmax(high, 0), bins - 0.5, baseline=np.fmin(low, 0), fill=True, **style)
            axes.set_xlim(-0.5, len(numbers) - 0.5)
            _name_ticks(_label(axes, mdp.captions[0], "").xaxis, mdp.state_names)
        else:
            image = _draw_numbers(axes, grid, numbers, shares=index == 2)
            if max(grid.cells().shape) > _NUMBERS_UP_TO:  # otherwise each cell shows its number
                panels.colour_bar(image)
    return panels.figure


def _chart_policy(axes: Axes, mdp: TabularMDP | None, pi: Array) -> Any:
    """States across and actions upwards, with grey where an action is never taken."""
    shown = _within_pixels(pi.T)
    remarks = ", smoothed" if max(pi.shape) > _STRIPES_UP_TO else ""
    if mdp is not None and not (acting := mdp.mask & ~mdp.terminal_states()[:, None]).all():
        shown = np.where(_within_pixels(acting.T) > 0, shown, np.nan)
        remarks += "\n(grey: terminal, or not allowed)"
    colours = colormaps["Blues"].with_extremes(bad="0.8")
    extent = (-0.5, len(pi) - 0.5, -0.5, pi.shape[1] - 0.5)
    image = axes.imshow(
        shown, colours, Normalize(0, 1), aspect="auto", interpolation="nearest", origin="lower", extent=extent
    )
    _label(axes, *(mdp.captions if mdp else ("state", "action"))).yaxis.set_major_locator(MaxNLocator(integer=True))
    if mdp is not None:
        _name_ticks(axes.xaxis, mdp.state_names)
        _name_ticks(axes.yaxis, mdp.action_names)
    axes.set_title(axes.get_title() + remarks, y=1.0, size=10 if remarks else None)
    return image


def _within_pixels(table: Array) -> Array:
    """Average neighbouring entries where there are too many to draw. Picking one for each pixel invents patterns."""
    width, height = (side if side <= _STRIPES_UP_TO else _STRIPES_UP_TO // 2 for side in table.shape[::-1])
    return np.asarray(Image.fromarray(table.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))


def _label(axes: Axes, across: str, upwards: str) -> Axes:
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(upwards, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    shorten_ticks(axes.xaxis)
    return axes


def _name_ticks(axis: Any, names: tuple[str, ...] | None) -> None:
    """As many names as fit, cut short where they must be."""
    if names is not None:
        across = axis.axis_name == "x"
        places = range(0, len(names), -(-len(names) // (6 if across else 20)))
        room = 48 // len(places) if across else 8
        labels = [
            printable(name if len(name) <= room else name[: room - 1] + "…") for name in (names[k] for k in places)
        ]
        axis.set_ticks(places, labels, parse_math=False, size=8)
        axis.set_label_text(axis.get_label_text() * across)


def _frame(axes: Axes, cells: Array) -> None:
    axes.set(xticks=[], yticks=[])
    if max(cells.shape) <= _ARROWS_UP_TO:
        rows, columns = (np.arange(side + 1) - 0.5 for side in cells.shape)
        axes.hlines(rows, columns[0], columns[-1], "0.75", linewidth=0.5)
        axes.vlines(columns, rows[0], rows[-1], "0.75", linewidth=0.5)


def _without_walls(field: Array, cells: Array) -> Array:
    """Walls a pixel wide would drown the colours, so each takes that of the nearest state."""
    from scipy.ndimage import distance_transform_edt  # slow to load, and only large grids need it

    rows, columns = distance_transform_edt(cells == "#", return_distances=False, return_indices=True)
    return np.asarray(field[rows, columns])


def _draw_policy(axes: Axes, grid: Grid, pi: Array, initial: Array) -> None:
    """An arrow for each action, as long as it is likely. A large grid gets the routes of the likeliest actions."""
    cells = grid.cells()
    picture, (rows, columns) = paint(cells), np.nonzero(cells != "#")
    acting = ~np.isin(cells[rows, columns], ["G", "H"])
    handles = list[Any]()
    if max(cells.shape) <= _ARROWS_UP_TO:
        shapes = []
        for (down, right), chances in zip(grid.moves, pi.T, strict=True):
            shape = _ARROW @ [[right, down], [-down, right]] if down or right else _DISC
            shown = acting & (chances > 0.01)
            centres = np.stack([columns, rows], -1)[shown, None]
            shapes += list(centres + 0.46 * np.sqrt(chances[shown, None, None]) * shape)
        axes.add_collection(PolyCollection(shapes, facecolors="black", linewidths=0))
    else:
        picture[cells == "#"] = 245 if max(cells.shape) > _WALLS_UP_TO else 205
        handles += draw_routes(axes, grid, pi, acting, int(initial.argmax()))
    axes.imshow(picture)
    _frame(axes, cells)
    kinds = {"target": "T", "goal": "G", "forbidden": "X", "hole": "H", "wall": "#"}
    handles += [
        Patch(color=picture[cells == cell][0] / 255, label=name)
        for name, cell in kinds.items()
        if cell in cells and picture[cells == cell][0, 0] != 245
    ]
    if (starts := np.flatnonzero(initial)).size < acting.sum():
        side = max(8, 0.62 * axes.get_position().width * axes.figure.get_figwidth() * 72 / max(cells.shape))  # type: ignore[union-attr]
        style = dict[str, Any](marker="s", linestyle="", color=PALETTE[3], fillstyle="none", markeredgewidth=2)
        axes.plot(
            columns[starts], rows[starts], markersize=min(side, 30), clip_on=False, scalex=False, scaley=False, **style
        )
        handles.append(Line2D([], [], markersize=8, label="start", **style))
    if handles:
        axes.legend(
            handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.02), ncols=3, frameon=False, columnspacing=1
        )


def _draw_numbers(axes: Axes, grid: Grid, numbers: Array, shares: bool) -> Any:
    cells = grid.cells()
    field = np.full(cells.shape, np.nan)
    small = max(cells.shape) <= _ARROWS_UP_TO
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
        places = np.argwhere(cells != "#")[known := ~np.isnan(numbers), ::-1]
        texts = [f"{number:.2f}" if shares else brief(number, np.abs(numbers).max()) for number in numbers[known]]
        is_dark = image.to_rgba(numbers[known])[:, :3] @ (0.3, 0.6, 0.1) < 0.5
        _write(axes, places, texts, min(10, 56 / max(cells.shape)), np.where(is_dark, "white", "black"))
    return image


def _write(axes: Axes, places: Array, texts: list[str], size: float, colours: Array) -> None:
    """Centred texts, as one collection of their outlines. That is drawn several times as fast as a `Text` for each."""
    outlines = {}
    for text in set(texts):
        path = TextPath((0, 0), text, size)
        points = np.asarray(path.vertices)
        outlines[text] = Path(points - (points.min(0) + points.max(0)) / 2, path.codes)
    style = dict[str, Any](facecolors=colours, linewidths=0, transform=IdentityTransform(), zorder=3)
    written = PathCollection(
        [outlines[text] for text in texts], [1], offsets=places, offset_transform=axes.transData, **style
    )
    axes.add_collection(written, autolim=False)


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

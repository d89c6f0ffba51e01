"""What all figures share: their colours, and how they are saved."""

import io
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pgtorch._runtime.disk import replacing
from pgtorch.errors import InputError

#: Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
#: A context or decorator in which text is no LaTeX, whatever a matplotlibrc says.
plain_text = partial(matplotlib.rc_context, {"text.usetex": False})


def shorten_ticks(axis: Axis) -> None:
    """Write counts as 120k and 3M, which do not run into each other."""
    axis.set_major_formatter(lambda count, _: EngFormatter(sep="")(count) if abs(count) >= 1000 else f"{count:g}")


def check_figure_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"a figure is saved as .png, .pdf or .svg, but the name given is {path}.")


def save_figure(figure: Figure, path: Path) -> None:
    """Save with TrueType fonts, as journals ask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}), replacing(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:], dpi=200, bbox_inches="tight")


class ShownFigure(Figure):
    """A figure that a notebook shows, whether or not pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

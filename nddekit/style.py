"""The one look of the course: colours by role, from the colour-blind-safe set of Okabe and Ito."""

import re
import unicodedata
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nddekit.checks import require_known

COLOURS = {
    "data": "#222222",
    "truth": "#0072B2",
    "estimate": "#E69F00",
    "start": "#8C8C8C",
    "history": "#56B4E9",
    "adjoint": "#CC79A7",
    "delay": "#009E73",
    "warning": "#D55E00",
}
CYCLE = [COLOURS[name] for name in ("truth", "estimate", "delay", "adjoint", "history", "warning")]
_STROKES: dict[str, dict[str, Any]] = {
    "data": {"linestyle": "none", "marker": "o", "markersize": 3, "alpha": 0.75, "zorder": 3},
    "start": {"linestyle": "--", "linewidth": 1.3},
}
STYLE: dict[Any, Any] = {
    "figure.figsize": (7.0, 3.2),
    "figure.dpi": 100,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#555555",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": mpl.rcsetup.cycler(color=CYCLE),
    "grid.color": "#EBEBEB",
    "lines.linewidth": 2.0,
    "legend.edgecolor": "none",
    "legend.fontsize": 9,
    "image.cmap": "viridis",
}


def use() -> None:
    """Give every later matplotlib figure this look. Importing the package changes nothing."""
    mpl.rcParams.update(STYLE)


def role(name: str, /, **changes: Any) -> dict[str, Any]:
    """Keywords for ``ax.plot`` that draw a curve in one of the roles of `COLOURS`.

    >>> role("estimate", label="after training")
    {'color': '#E69F00', 'label': 'after training'}
    """
    require_known(name, COLOURS, "role")
    changes = mpl.cbook.normalize_kwargs(changes, mpl.lines.Line2D)
    return {"color": COLOURS[name], "label": name} | _STROKES.get(name, {}) | changes


def subplots(
    nrows: int = 1, ncols: int = 1, *, live: bool = False, **options: Any
) -> tuple[Figure, Any]:
    """``pyplot.subplots`` in this look. With `live`, pyplot never sees the figure: for widgets."""
    size = options.pop("figsize", (7.0 if ncols == 1 else 9.0, 0.4 + 2.8 * nrows))
    make: Any = Figure
    if not live:
        from matplotlib import pyplot

        make = pyplot.figure
    # Outside the context, which would undo the settings that a notebook's backend starts with.
    figure = make(figsize=size, dpi=STYLE["figure.dpi"], layout="constrained")
    with mpl.rc_context(STYLE):
        return figure, figure.subplots(nrows, ncols, **options)


def axes(ax: Axes | None = None) -> Axes:
    """`ax` itself, or the Axes of a new figure."""
    return subplots()[1] if ax is None else ax


def text(words: object) -> str:
    r"""A user's words, made safe for a label: no mathematics, and not hidden from legends.

    >>> print(text("cost in $ or $"))
    cost in \$ or \$
    """
    safe = str(words).replace("$", r"\$")
    return "\u200b" + safe if safe.startswith("_") else safe


def symbol(name: str) -> str:
    """A parameter's name in plain text, as a Greek letter where it spells one.

    >>> symbol("tau"), symbol("lambda_"), symbol("tau2"), symbol("rate")
    ('τ', 'λ', 'τ₂', 'rate')
    """
    name = re.sub(r"^delays\[?(\d*)\]?$", r"tau\1", name)  # an nk.DDE's
    stem = name.rstrip("0123456789")
    index = name[len(stem) :].translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"))
    letter = stem.rstrip("_").replace("lambda", "lamda")  # Unicode's spelling
    try:
        case = "SMALL" if letter.islower() else "CAPITAL"
        return unicodedata.lookup(f"GREEK {case} LETTER {letter}") + index
    except KeyError:
        return stem + index


def array(values: Any) -> np.ndarray:
    """Numbers that matplotlib accepts, also from a tensor that has a gradient or is on a GPU."""
    return values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)

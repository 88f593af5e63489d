"""Characteristic roots, stability charts and bifurcation diagrams."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, TwoSlopeNorm

from nddekit.style import COLOURS, axes, symbol, text

if TYPE_CHECKING:
    from nddekit.stability import Chart, Diagram


def roots(values: np.ndarray, ax: Axes | None = None) -> Axes:
    """Roots from `nk.stability.roots` in the complex plane, with the unstable half shaded."""
    ax, values = axes(ax), np.asarray(values)
    ax.scatter(values.real, values.imag, color=COLOURS["truth"], zorder=3)
    ax.axvline(0, color=COLOURS["warning"], linewidth=1)
    low, high = ax.get_xlim()
    high = max(high, -0.2 * low)
    ax.axvspan(0, high, color=COLOURS["warning"], alpha=0.1, linewidth=0)
    ax.set(xlim=(low, high), xlabel="real part: growth rate", ylabel="imaginary part: frequency")
    return ax


def chart(result: "Chart", ax: Axes | None = None) -> Axes:
    """The growth rate from `nk.stability.chart`, and the edge of the stable region."""
    ax, rate = axes(ax), result.root.real
    labels, values = [text(symbol(name)) for name in result.axes], list(result.axes.values())
    if rate.ndim == 1:
        ax.plot(values[0], rate, color=COLOURS["truth"])
        ax.axhline(0, color=COLOURS["warning"], linewidth=1)
        ax.set(xlabel=labels[0], ylabel="growth rate")
        return ax
    known = rate[np.isfinite(rate)]
    low, high = known.min(initial=0), known.max(initial=0)
    ends = np.array([low or -high or -1, high or -low or 1])
    # No white in the middle, so that barely stable and barely unstable look different.
    colours = ListedColormap(colormaps["RdBu_r"](np.r_[0.05:0.4:128j, 0.6:0.95:128j]))
    norm = TwoSlopeNorm(0, *ends)
    mesh = ax.pcolormesh(*values, rate.T, cmap=colours, norm=norm, rasterized=True)
    if low < 0 < high and min(rate.shape) > 1:
        ax.contour(*values, rate.T, [0], colors=COLOURS["data"], linewidths=1.2)
    ticks = [0, *ends, *ends / 2]
    ax.figure.colorbar(mesh, ax=ax, ticks=ticks, format="%.2g", label="growth rate (blue: stable)")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    ax.grid(False)
    return ax


def bifurcation(result: "Diagram", ax: Axes | None = None) -> Axes:
    """The peaks and troughs from `nk.stability.bifurcation`."""
    ax = axes(ax)
    ax.plot(result.values, result.extrema, ".", c=COLOURS["truth"], ms=2, mew=0, rasterized=True)
    ax.set_xlabel(text(symbol(result.name)))
    ax.set_ylabel(f"peaks and troughs of {text(symbol(result.state))}")
    return ax

"""Characteristic roots, stability charts and bifurcation diagrams."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, TwoSlopeNorm
from matplotlib.patches import Patch

from nddekit.style import COLOURS, axes, symbol, text

if TYPE_CHECKING:
    from nddekit.stability import Chart, Diagram

GAP = "#CCCCCC"  # the colour of the points of a chart that have no verdict


def roots(values: np.ndarray, ax: Axes | None = None) -> Axes:
    """Roots from `nk.stability.roots` in the complex plane, with the unstable half shaded."""
    ax = axes(ax)
    values = np.asarray(values)
    ax.scatter(values.real, values.imag, color=COLOURS["truth"], zorder=3)
    ax.axvline(0, color=COLOURS["warning"], linewidth=1)
    low, high = ax.get_xlim()
    high = max(high, -0.2 * low)  # so that some of the unstable half always shows
    ax.axvspan(0, high, color=COLOURS["warning"], alpha=0.1, linewidth=0)
    ax.set(xlim=(low, high), xlabel="real part: growth rate", ylabel="imaginary part: frequency")
    return ax


def chart(result: "Chart", ax: Axes | None = None) -> Axes:
    """The growth rate from `nk.stability.chart`, the edge of the stable region, and any gaps."""
    ax = axes(ax)
    labels = [text(symbol(name)) for name in result.axes]
    failures = "\n".join(result.failures())
    if result.root.ndim == 1:
        (values,) = result.axes.values()
        ax.plot(values, result.root.real, color=COLOURS["truth"])
        ax.axhline(0, color=COLOURS["warning"], linewidth=1)
        _mark(ax, values[result.failed], failures)
        ax.set(xlabel=labels[0], ylabel="growth rate")
        return ax
    _shade(ax, result)
    if failures:
        ax.set_facecolor(GAP)
        key = Patch(facecolor=GAP, edgecolor=COLOURS["data"], label=failures)
        ax.legend(handles=[key], loc="upper right")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    ax.grid(False)
    return ax


def bifurcation(result: "Diagram", ax: Axes | None = None) -> Axes:
    """The peaks and troughs from `nk.stability.bifurcation`, and where its solves failed."""
    ax = axes(ax)
    ax.plot(result.values, result.extrema, ".", c=COLOURS["truth"], ms=2, mew=0, rasterized=True)
    total = len(np.unique(result.values)) + len(result.failed)
    _mark(ax, result.failed, f"{len(result.failed)} of {total} solves failed")
    _mark(ax, result.unsettled, f"{len(result.unsettled)} of {total} had not settled", "start", "^")
    ax.set_xlabel(text(symbol(result.name)))
    ax.set_ylabel(f"peaks and troughs of {text(symbol(result.state))}")
    return ax


def _shade(ax: Axes, result: "Chart") -> None:
    """Blue where a chart over two parameters is stable and red where not, with a line between."""
    rate = result.root.real
    known = rate[np.isfinite(rate)]
    fastest_decay = -known.min(initial=0)
    fastest_growth = known.max(initial=0)
    ends = np.array([-(fastest_decay or fastest_growth or 1), fastest_growth or fastest_decay or 1])
    # On a line of equilibria the rate is 0 where it is stable. Such points are drawn as just below.
    rate = np.where(result.stable, np.minimum(rate, 1e-6 * ends[0]), rate)
    # No white in the middle, so that barely stable and barely unstable look different.
    colours = ListedColormap(colormaps["RdBu_r"](np.r_[0.05:0.4:128j, 0.6:0.95:128j]))
    grid = result.axes.values()
    mesh = ax.pcolormesh(*grid, rate.T, cmap=colours, norm=TwoSlopeNorm(0, *ends), rasterized=True)
    if result.stable.any() and fastest_growth and min(rate.shape) > 1:
        ax.contour(*grid, rate.T, [0], colors=COLOURS["data"], linewidths=1.2)
    ticks = [0, *ends, *ends / 2]
    ax.figure.colorbar(mesh, ax=ax, ticks=ticks, format="%.2g", label="growth rate (blue: stable)")


def _mark(
    ax: Axes, values: np.ndarray, label: str, colour: str = "warning", marker: str = "x"
) -> None:
    """Mark any values along the bottom of the plot, and explain them in its legend."""
    if len(values):
        heights = np.full(len(values), 0.03)  # of the plot's own height
        place = ax.get_xaxis_transform()
        ax.plot(values, heights, marker, c=COLOURS[colour], ms=4, transform=place, label=label)
        ax.legend(loc="upper left")
